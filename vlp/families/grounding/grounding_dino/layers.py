"""The layers of Grounding DINO's feature enhancer and cross-modality decoder."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, scaled_dot_product_attention

from grounding.heads.base import HeadLayer
from grounding.heads.deformable import DeformableAttention, Padding
from grounding.heads.layers import Attention, HeadFeedForward, xavier_linear
from vlp.families.grounding.grounding_dino.settings import GroundingDinoHeadSettings

_LAYER_SCALE = 1e-4


class CellLayout(NamedTuple):
    """Where the N cells of all the feature maps lie, for B images that may be padded below and on the right."""

    shapes: Sequence[tuple[int, int]]
    """The (height, width) of each map."""
    centres: Tensor
    """(B, N, 2) fp32 (x, y), as fractions of the image."""
    padding: Padding | None


class PromptLayout(NamedTuple):
    """How the L tokens of B prompts are grouped into phrases."""

    token_mask: Tensor
    """(B, L) bool, false for padding."""
    attention_mask: Tensor
    """(B, L, L) bool, true within a phrase."""
    positions: Tensor
    """(B, L), each token's place in its phrase."""


class _FusionSide(nn.Module):
    """One modality's weights in `BiAttention`. Its keys also serve as its queries."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.key, self.value = xavier_linear(width, hidden), xavier_linear(width, hidden)
        self.out = xavier_linear(hidden, width)


class BiAttention(nn.Module):
    """GLIP's fusion (Li et al., 2022): the image and the text attend to each other, by one matrix of scores."""

    def __init__(self, settings: GroundingDinoHeadSettings) -> None:
        super().__init__()
        self.heads, self.drop_path = settings.heads // 2, settings.drop_path
        self.image, self.text = (_FusionSide(settings.width, settings.hidden // 2) for _ in range(2))
        self.image_scale, self.text_scale = (nn.Parameter(torch.full([settings.width], _LAYER_SCALE)) for _ in range(2))

    def forward(
        self, image: Tensor, text: Tensor, image_mask: Tensor | None, token_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(B, N, width) and (B, L, width), with their masks. The residuals start after the norms."""
        image, text = self.image.norm(image), self.text.norm(text)
        image_keys, text_keys = self._split(self.image.key(image)), self._split(self.text.key(text))
        from_text = self._attend(image_keys, text_keys, self.text.value(text), token_mask)
        from_image = self._attend(text_keys, image_keys, self.image.value(image), image_mask)
        return (
            image + self._dropped(self.image_scale * self.image.out(from_text)),
            text + self._dropped(self.text_scale * self.text.out(from_image)),
        )

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        mask = None if mask is None else mask[:, None, None]
        return scaled_dot_product_attention(queries, keys, self._split(values), mask).transpose(1, 2).flatten(2)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _dropped(self, x: Tensor) -> Tensor:
        return x * dropout(torch.ones_like(x[:, :1, :1]), self.drop_path) if self.training and self.drop_path else x


class EnhancerLayer(HeadLayer):
    """A layer of the feature enhancer: fusion, then self-attention within phrases and deformable among the cells."""

    def __init__(self, settings: GroundingDinoHeadSettings) -> None:
        super().__init__()
        halved = settings.model_copy(update={"heads": settings.heads // 2, "hidden": settings.hidden // 2})
        self.fuse = BiAttention(settings)
        self.words_attend, self.words_mlp = Attention(halved), HeadFeedForward(halved)
        self.sample, self.mlp = DeformableAttention(settings), HeadFeedForward(settings)

    def forward(
        self,
        image: Tensor,
        text: Tensor,
        image_positions: Tensor,
        text_positions: Tensor,
        cells: CellLayout,
        prompt: PromptLayout,
    ) -> tuple[Tensor, Tensor]:
        image, text = self.fuse(image, text, cells.padding.mask if cells.padding else None, prompt.token_mask)
        with_positions = text + text_positions
        text = self.words_mlp(self.words_attend(text, with_positions, with_positions, text, prompt.attention_mask))
        image = self.sample(image, image + image_positions, cells.centres, image, cells.shapes, cells.padding)
        return self.mlp(image), text


class CrossModalityLayer(HeadLayer):
    """A decoder layer: the queries attend to each other, to the text, and to points around their anchor boxes."""

    def __init__(self, settings: GroundingDinoHeadSettings) -> None:
        super().__init__()
        self.attend, self.read_words = Attention(settings), Attention(settings)
        self.sample, self.mlp = DeformableAttention(settings), HeadFeedForward(settings)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        anchors: Tensor,
        image: Tensor,
        text: Tensor,
        cells: CellLayout,
        token_mask: Tensor,
    ) -> Tensor:
        with_positions = x + positions
        x = self.attend(x, with_positions, with_positions, x)
        x = self.read_words(x, x + positions, text, text, token_mask[:, None])
        return self.mlp(self.sample(x, x + positions, anchors, image, cells.shapes, cells.padding))
