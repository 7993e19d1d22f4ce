"""Embeds text, patches, feature maps and regions as the input tokens of a fusion model."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from data_pipelines.transforms.preprocess import Preprocess
from vlp.encoders.attention import working_dtype
from vlp.encoders.image_towers import map_tower
from vlp.encoders.settings import BlockSettings
from vlp.encoders.tower import Normalise
from vlp.encoders.vision.sincos import sincos, sincos_2d
from vlp.families.fusion.encoder.arrangement import Integers, all_to_device_of, concatenated_ranges, select_rows, starts
from vlp.families.fusion.encoder.settings import AnyMapSettings, PatchSettings, RegionSettings
from vlp.families.fusion.image_inputs import VisualInputs

_BOX_FREQUENCIES = 16
_BOX_WIDTHS = {"xyxy": 4, "sized": 7, "sincos": 8 * _BOX_FREQUENCIES}


class WordTokens(nn.Module):
    """BERT's text embedding: word, position and segment."""

    def __init__(self, blocks: BlockSettings, vocabulary: int, length: int) -> None:
        super().__init__()
        self.words, self.positions, self.segments = (nn.Embedding(n, blocks.width) for n in (vocabulary, length, 2))
        self.norm = nn.LayerNorm(blocks.width, blocks.norm_eps)
        for table in (self.words, self.positions, self.segments):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        """(3, T) ids, positions and segments to (T, width)."""
        return self.norm(self.words(text[0]) + self.positions(text[1]) + self.segments(text[2]))


class ImageEmbedding(nn.Module):
    """The base of the image embeddings, with the mask token of masked image objectives.

    `forward(images, sources, masked)` gives (len(sources), width), for an `Arrangement`'s `image_sources` and `masked`.
    `of_one_image` gives one image's tokens with no index from the host, so that it can be traced.
    """

    def __init__(self, width: int, masks: bool) -> None:
        super().__init__()
        self.mask_token = nn.Parameter(torch.zeros(width)) if masks else None

    def lengths(self, images: VisualInputs) -> list[int]:
        """The number of tokens that each image becomes."""
        return images.lengths

    def _with_mask_token(self, x: Tensor, masked: Tensor) -> Tensor:
        if self.mask_token is None:
            return x
        return x.index_copy(0, masked, self.mask_token.to(x.dtype).expand(len(masked), -1))


class PatchTokens(ImageEmbedding):
    """ViT's embedding, for images of any shape. The class token comes after each image's patches."""

    def __init__(self, settings: PatchSettings, preprocess: Preprocess, width: int, masks: bool) -> None:
        super().__init__(width, masks)
        assert preprocess.patch_size
        self.side = settings.grid or preprocess.size // preprocess.patch_size
        self.normalise = Normalise(preprocess)
        self.project = nn.Linear(3 * preprocess.patch_size**2, width)
        self.class_token = nn.Parameter(torch.zeros(width))
        self.positions = nn.Parameter(torch.cat([torch.zeros(1, width), sincos_2d(self.side, width)]))

    def lengths(self, images: VisualInputs) -> list[int]:
        return [length + 1 for length in images.lengths]

    def forward(self, images: VisualInputs, sources: Integers, masked: Integers) -> Tensor:
        dtype = working_dtype(self.positions)
        lengths = np.array(images.lengths)
        patches = self.project(self.normalise(images.values).to(dtype).flatten(1))
        contents = torch.cat([self.class_token.to(dtype)[None], patches])
        grids = list(dict.fromkeys(images.grids))
        table = self.positions.float()
        resized = [self._resized_positions(table, grid) for grid in grids]
        grid_starts = starts(np.prod(grids, 1))[[grids.index(grid) for grid in images.grids]]
        # Row 0 of both tables is the class token's.
        content_indices = np.insert(1 + concatenated_ranges(starts(lengths), lengths), lengths.cumsum(), 0)[sources]
        position_indices = np.insert(1 + concatenated_ranges(grid_starts, lengths), lengths.cumsum(), 0)[sources]
        content_rows, position_rows, masked_rows = all_to_device_of(
            [content_indices, position_indices, masked], contents
        )
        x = self._with_mask_token(contents.index_select(0, content_rows), masked_rows)
        return (x + torch.cat([table[:1], *resized]).index_select(0, position_rows)).to(dtype)

    def of_one_image(self, patches: Tensor) -> Tensor:
        """(rows, columns, P * P, 3) uint8 to (rows * columns + 1, width)."""
        x = self.project(self.normalise(patches).flatten(2)).flatten(0, 1)
        x = x + self._resized_positions(self.positions, (patches.shape[0], patches.shape[1]))
        return torch.cat([x, self.class_token + self.positions[:1]])

    def _resized_positions(self, table: Tensor, grid: tuple[int, int]) -> Tensor:
        plane = table[1:].T.reshape(1, -1, self.side, self.side)
        return interpolate(plane, grid, mode="bilinear", align_corners=True)[0].flatten(1).T


class FeatureMapTokens(ImageEmbedding):
    """Embeds each cell of a backbone's feature map, as SimVLM does (Wang et al., 2022)."""

    def __init__(self, settings: AnyMapSettings, preprocess: Preprocess, blocks: BlockSettings, fresh: bool) -> None:
        super().__init__(blocks.width, masks=False)
        self.side = preprocess.size // settings.stride
        self.maps = map_tower(settings, preprocess, fresh, [settings.stride])
        self.project = nn.Linear(self.maps.channels[0], blocks.width)
        self.norm = nn.LayerNorm(blocks.width, blocks.norm_eps)
        self.positions = nn.Parameter(sincos_2d(self.side, blocks.width))

    def lengths(self, images: VisualInputs) -> list[int]:
        return [self.side**2] * len(images.lengths)

    def forward(self, images: VisualInputs, sources: Integers, masked: Integers) -> Tensor:
        return select_rows(self._embedded(images.values), sources)

    def of_one_image(self, pixels: Tensor) -> Tensor:
        """(H, H, 3) uint8 to (cells, width)."""
        return self._embedded(pixels[None])

    def _embedded(self, pixels: Tensor) -> Tensor:
        (feature_map,) = self.maps(pixels)
        return (self.norm(self.project(feature_map.flatten(1, 2))) + self.positions).flatten(0, 1)


class RegionTokens(ImageEmbedding):
    """Embeds a detector's regions: each is its projected features plus an embedding of its box (`place`)."""

    def __init__(self, settings: RegionSettings, blocks: BlockSettings, masks: bool) -> None:
        super().__init__(blocks.width, masks)
        self.boxes = settings.boxes
        norm_each = settings.norm != "sum"
        has_boxes = settings.boxes != "none"

        def norm(wanted: bool) -> nn.Module:
            return nn.LayerNorm(blocks.width, blocks.norm_eps) if wanted else nn.Identity()

        self.project, self.feature_norm = nn.Linear(settings.features, blocks.width), norm(norm_each)
        self.place = (
            nn.Sequential(nn.Linear(_BOX_WIDTHS[self.boxes], blocks.width), norm(norm_each)) if has_boxes else None
        )
        self.norm = norm(settings.norm != "each")
        self.scale = 0.5 if has_boxes and settings.norm == "each" else 1.0  # LXMERT averages the two.

    def forward(self, images: VisualInputs, sources: Integers, masked: Integers) -> Tensor:
        dtype = working_dtype(self.project.bias)
        rows, masked_rows = all_to_device_of([sources, masked], images.values)
        x = self._with_mask_token(
            self.feature_norm(self.project(images.values.to(dtype))).index_select(0, rows), masked_rows
        )
        if self.place is not None:
            x = x + self.place(self._box_features(images.notes["boxes"].float()).to(dtype)).index_select(0, rows)
        return self.norm(x * self.scale)

    def of_one_image(self, features: Tensor, boxes: Tensor) -> Tensor:
        """(N, D) and (N, 4) to (N, width)."""
        x = self.feature_norm(self.project(features))
        if self.place is not None:
            x = x + self.place(self._box_features(boxes))
        return self.norm(x * self.scale)

    def _box_features(self, xyxy: Tensor) -> Tensor:
        if self.boxes == "sincos":
            return sincos(xyxy, _BOX_FREQUENCIES).flatten(1)
        sides = xyxy[:, 2:] - xyxy[:, :2]
        return xyxy if self.boxes == "xyxy" else torch.cat([xyxy, sides, sides.prod(1, keepdim=True)], 1)
