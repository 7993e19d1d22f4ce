"""All of Grounding DINO after its backbones: the neck, the feature enhancer, query selection and the decoder."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grounding.heads.deformable import Padding
from grounding.heads.layers import mlp, sincos_embedding
from grounding.losses import Predictions, without_autocast
from vlp.families.grounding.grounding_dino.layers import CellLayout, CrossModalityLayer, EnhancerLayer, PromptLayout
from vlp.families.grounding.grounding_dino.settings import NORM_GROUPS, GroundingDinoHeadSettings

_TEMPERATURE = 10_000
_FINEST_PROPOSAL_SIDE = 0.05
_PROPOSAL_MARGIN = 0.01
_LOGIT_EPS = 1e-5


class TokenSimilarity(nn.Module):
    """The fp32 logit of each query for each token: their dot product, which MM-Grounding-DINO scales and shifts."""

    def __init__(self, scaled: bool) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([-math.log(99)])) if scaled else None

    def forward(self, queries: Tensor, text: Tensor) -> Tensor:
        """(B, Q, width) and (B, L, width) to (B, Q, L)."""
        logits = without_autocast(torch.matmul)(queries.float(), text.float().mT)
        return logits if self.bias is None else logits / text.shape[2] ** 0.5 + self.bias.float()


class GroundingDinoHead(nn.Module):
    """Turns feature maps and text tokens into boxes, each with a logit for every token (Liu et al., 2023)."""

    def __init__(self, settings: GroundingDinoHeadSettings, channels: Sequence[int], text_width: int) -> None:
        super().__init__()
        width, depth = settings.width, settings.decoder_layers
        self.settings, self.recomputes = settings, False
        coarser = [channels[-1], *[width] * len(settings.strides)][: len(settings.strides) - len(channels)]
        convolutions = [nn.Conv2d(count, width, 1) for count in channels]
        convolutions += [nn.Conv2d(count, width, 3, stride=2, padding=1) for count in coarser]
        self.neck = nn.ModuleList(nn.Sequential(layer, nn.GroupNorm(NORM_GROUPS, width)) for layer in convolutions)
        self.level_positions = nn.Parameter(torch.randn(len(settings.strides), width))
        self.project_text = nn.Linear(text_width, width)
        self.encoder = nn.ModuleList(EnhancerLayer(settings) for _ in range(settings.encoder_layers))
        self.proposal_features = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.proposal_logits = TokenSimilarity(settings.scaled_logits)
        self.proposal_box = mlp(width, width, width, 4, start_at_zero=True)
        self.queries = nn.Parameter(torch.randn(settings.queries, width))
        self.anchor_positions = mlp(2 * width, width, width)
        self.decoder = nn.ModuleList(CrossModalityLayer(settings) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.logits = nn.ModuleList(TokenSimilarity(settings.scaled_logits) for _ in range(depth))
        box_heads = 1 if settings.shared_box_head else depth
        self.boxes = nn.ModuleList(mlp(width, width, width, 4, start_at_zero=True) for _ in range(box_heads))

    def forward(
        self,
        maps: Sequence[Tensor],
        tokens: Tensor,
        prompt: PromptLayout,
        image_sizes: Tensor | None = None,
        canvas: Sequence[int] = (),
    ) -> Predictions:
        """The proposals and then each decoder layer's predictions. Logits are for each of the L tokens, padding too.

        `maps` are (B, H, W, channels), and `tokens` (B, L, text width). Images that are padded to the (height, width)
        `canvas` come with their own (B, 2) `image_sizes`, of which the boxes are fractions.
        """
        planes = self._planes(maps)
        cells, corners = _cell_layout(planes, image_sizes, canvas)
        image = torch.cat([plane.flatten(2).mT for plane in planes], 1)
        text, width = self.project_text(tokens), self.settings.width
        levels = _for_each_cell(self.level_positions, cells.shapes)
        image_positions = (sincos_embedding(corners, width, self.settings.temperature) + levels).to(image.dtype)
        places = prompt.positions[..., None].expand(-1, -1, 2)
        text_positions = sincos_embedding(places, 2 * width, _TEMPERATURE)[..., :width].to(text.dtype)
        for layer in self.encoder:
            image, text = self._run(layer, image, text, image_positions, text_positions, cells, prompt)
        boxes, logits = self._proposals(image, text, cells, prompt.token_mask)
        return self._decoded(boxes, logits, image, text, cells, prompt.token_mask)

    def recompute_activations(self) -> None:
        self.recomputes = True

    def _run(self, layer: nn.Module, *inputs: Any) -> Any:
        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)

    def _planes(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """A (B, width, H, W) for each stride. The first past the backbone's comes from its last map, unprojected."""
        sources = [level.permute(0, 3, 1, 2) for level in maps]
        planes: list[Tensor] = []
        for level, project in enumerate(self.neck):
            planes.append(project(planes[-1] if level > len(maps) else sources[min(level, len(maps) - 1)]))
        return planes

    def _proposals(self, image: Tensor, text: Tensor, cells: CellLayout, token_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Language-guided query selection: the (B, Q, 4) boxes and (B, Q, L) logits of the cells most like a token."""
        sides = _FINEST_PROPOSAL_SIDE * 2 ** torch.arange(len(cells.shapes), device=image.device)[:, None]
        priors = torch.cat([cells.centres, _for_each_cell(sides, cells.shapes).expand_as(cells.centres)], 2)
        # The centre of a padding cell lies past 1, so this covers it too.
        is_valid = ((priors > _PROPOSAL_MARGIN) & (priors < 1 - _PROPOSAL_MARGIN)).all(2, keepdim=True)
        features = self.proposal_features(image * is_valid)
        logits = self.proposal_logits(features, text)
        best_logits = logits.detach().masked_fill(~token_mask[:, None], -torch.inf).amax(2)
        chosen = best_logits.topk(min(self.settings.queries, image.shape[1])).indices[..., None]
        prior_logits = priors.logit(_LOGIT_EPS).masked_fill(~is_valid, torch.inf)
        boxes = self.proposal_box(_gathered(features, chosen)).float() + _gathered(prior_logits, chosen)
        return boxes.sigmoid(), _gathered(logits, chosen)

    def _decoded(
        self, proposals: Tensor, logits: Tensor, image: Tensor, text: Tensor, cells: CellLayout, token_mask: Tensor
    ) -> Predictions:
        all_boxes, all_logits = [proposals], [logits]
        x = self.queries[: proposals.shape[1]].repeat(image.shape[0], 1, 1)
        refined = proposals.detach()
        finest_ratios = cells.padding.valid_ratios[:, :1] if cells.padding else 1
        for index, (layer, similarity) in enumerate(zip(self.decoder, self.logits, strict=True)):
            box_head = self.boxes[0 if self.settings.shared_box_head else index]
            anchors = refined.detach()
            centres, sizes = (part * finest_ratios for part in anchors.chunk(2, -1))
            # The published weights take y before x, but width before height.
            waves = sincos_embedding(torch.cat([centres, sizes.flip(-1)], -1), self.settings.width, _TEMPERATURE)
            x = self._run(layer, x, self.anchor_positions(waves.to(x.dtype)), anchors, image, text, cells, token_mask)
            normalised = self.norm(x)
            all_logits.append(similarity(normalised, text))
            # DINO's "look forward twice": a layer's loss also trains the refinement of the layer before.
            all_boxes.append((box_head(normalised).float() + refined.logit(_LOGIT_EPS)).sigmoid())
            if index + 1 < len(self.decoder):
                refined = (box_head(x).float() + anchors.logit(_LOGIT_EPS)).sigmoid()
        return Predictions(torch.stack(all_boxes), torch.stack(all_logits))


def _cell_layout(
    planes: Sequence[Tensor], image_sizes: Tensor | None, canvas: Sequence[int]
) -> tuple[CellLayout, Tensor]:
    """Also gives each cell's (B, N, 2) bottom right corner, as fractions of the image."""
    shapes = [(plane.shape[2], plane.shape[3]) for plane in planes]
    grids = []
    for height, width in shapes:
        x, y = (torch.arange(side, device=planes[0].device) for side in (width, height))
        grids.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1))
    indices, sides = torch.cat(grids), torch.stack([grid[-1] + 1 for grid in grids])
    if image_sizes is None:
        extents, padding = _for_each_cell(sides, shapes).expand(planes[0].shape[0], -1, -1), None
    else:  # A cell counts if it starts in the image.
        spans = (image_sizes.flip(1)[:, None] * sides).unbind(2)
        filled = torch.stack([-(-span // pixels) for span, pixels in zip(spans, canvas[::-1], strict=True)], 2)
        extents = _for_each_cell(filled, shapes)
        padding = Padding((indices < extents).all(2), filled / sides)
    return CellLayout(shapes, (indices + 0.5) / extents, padding), (indices + 1) / extents


def _for_each_cell(values: Tensor, shapes: Sequence[tuple[int, int]]) -> Tensor:
    """(..., maps, K) to (..., N, K)."""
    of_maps = zip(values.split(1, -2), shapes, strict=True)
    return torch.cat([row.expand(*row.shape[:-2], height * width, -1) for row, (height, width) in of_maps], -2)


def _gathered(values: Tensor, chosen: Tensor) -> Tensor:
    """The (B, Q, 1) `chosen` rows of (B, N, K)."""
    return values.gather(1, chosen.expand(-1, -1, values.shape[2]))
