"""SAM (Kirillov et al., 2023) prompted with boxes. The network is transformers' `SamModel`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from data_pipelines.images.input_batches import chunks
from vlp.encoders.attention import working_dtype
from vlp.modeling.predictions import finite, resized_logits
from vlp.modeling.predictor import Predictor
from vlp.segmenting.sam.attention import BlockwiseAttention

_BOXES_IN_A_PASS = {"cpu": 1, "cuda": 32}
"""The decoder copies the image's embedding for each box. A CPU is fastest while that stays in its caches."""
_MASKS_KEPT = 512  # At 256 KiB each.


class Sam(Predictor):
    """The image encoder and the mask decoder, which work on a square of `side` pixels."""

    def __init__(self, module: Any, processor: Any, name: str, precision: str = "fp32") -> None:
        for layer in module.vision_encoder.layers:
            layer.attn = BlockwiseAttention(layer.attn)
        module.mask_decoder.transformer.register_forward_pre_hook(_channels_last, with_kwargs=True)
        super().__init__(module.eval(), precision)
        self.name, self._processor = name, processor
        self.side: int = module.config.vision_config.image_size

    def preprocess(self, image: Image.Image) -> Tensor:
        """An upright RGB image as (3, h, w), normalised, with `side` as its longer side."""
        thinnest = max(image.size) // self.side + 1
        if min(image.size) < thinnest:  # transformers could shrink that side to nothing.
            image = image.resize((max(image.width, thinnest), max(image.height, thinnest)))
        options = {"size": {"longest_edge": self.side}, "do_resize": True, "do_pad": False, "return_tensors": "pt"}
        return self._processor(image, **options)["pixel_values"][0]

    @torch.no_grad()
    def embed(self, pixels: Tensor) -> Tensor:
        """(3, h, w) to (1, D, side / 16, side / 16)."""
        _, height, width = pixels.shape
        padded = pad(pixels.to(self.device), (0, self.side - width, 0, self.side - height))
        with self.autocast():
            return finite(self.module.get_image_embeddings(padded[None]))

    @torch.no_grad()
    def decode(self, embedding: Tensor, xyxy: Tensor) -> Tensor:
        """(K, 4) boxes in pixels of the square to (K, side / 4, side / 4) mask logits over it."""
        module = self.module
        # In fp32: bf16 would move a box's corners by pixels.
        sparse, dense = module.prompt_encoder(None, None, xyxy.to(self.device)[None], None)
        with self.autocast():
            logits = module.mask_decoder(embedding, self._positions, sparse, dense, multimask_output=False)[0]
        return logits[0, :, 0].float()

    @cached_property
    def _positions(self) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.module.get_image_wide_positional_embeddings()


class ImageMasks:
    """The masks of one image. It is embedded once, and only when the first of them is wanted."""

    def __init__(self, sam: Sam, image: Image.Image) -> None:
        self._sam, self._image = sam, image
        self._kept: dict[tuple[float, ...], Tensor] = {}

    def each(self, boxes: Sequence[tuple[float, ...]]) -> Iterator[Tensor]:
        """(H, W) logits for each xyxy box in turn, resized in two steps as transformers does."""
        sam, (image_width, image_height) = self._sam, self._image.size
        for part in chunks(boxes, _BOXES_IN_A_PASS.get(sam.device.type, 8)):
            embedding, width, height = self._embedded
            if len(self._kept) > _MASKS_KEPT:
                self._kept.clear()
            if new := [box for box in part if box not in self._kept]:
                scale = torch.tensor([width / image_width, height / image_height] * 2)
                self._kept.update(zip(new, sam.decode(embedding, torch.tensor(new) * scale), strict=True))
            for box in part:
                square = resized_logits(self._kept[box][None], (sam.side, sam.side))
                yield resized_logits(square[:, :height, :width], self._image.size)[0]

    @cached_property
    def _embedded(self) -> tuple[Tensor, int, int]:
        """The embedding, and the width and height of the image within its square."""
        pixels = self._sam.preprocess(self._image)
        return self._sam.embed(pixels), pixels.shape[2], pixels.shape[1]


def _channels_last(_module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The decoder reads its two maps as tokens. Left channels-first, each of its layers would transpose them again."""
    maps = {name: kwargs[name] for name in ("image_embeddings", "image_positional_embeddings")}
    tokens = {name: map_.to(working_dtype(map_), memory_format=torch.channels_last) for name, map_ in maps.items()}
    return args, kwargs | tokens
