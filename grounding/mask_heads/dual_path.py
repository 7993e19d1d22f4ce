"""MaX-DeepLab's head (Wang et al., 2021): a dual-path transformer, whose masks compete for each pixel in a softmax."""

from collections.abc import Sequence
from typing import ClassVar, Literal, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from grounding.heads.layers import Attention, HeadFeedForward, mlp
from grounding.heads.query_head import Decoded
from grounding.losses import without_autocast
from grounding.mask_heads.base import MaskHead, MaskInputs, PyramidSettings
from grounding.mask_heads.pixel_decoder import PixelDecoder
from grounding.settings import DetrSettings, JointEncoderSettings

_LARGEST_LOG_PROBABILITY = -1e-6


class DualPathMaskSettings(PyramidSettings):
    """Dual-path blocks after the decoder, and mask embeddings over a pixel decoder."""

    unused_loss_keys: ClassVar[tuple[str, ...]] = ("bce", "focal", "points", "mask_vector")

    kind: Literal["dual_path"] = "dual_path"
    width: PositiveInt = 128
    """Of the pixel decoder, and of the embeddings."""
    layers: PositiveInt = 3
    """The number of dual-path blocks, which have the decoder's sizes."""

    @property
    def has_boxes(self) -> bool:
        return False

    def build(self, decoder: JointEncoderSettings, channels: Sequence[int]) -> MaskHead:
        return DualPathMaskHead(self, cast(DetrSettings, decoder), channels)


class DualPathBlock(nn.Module):
    """Pixel-to-memory attention on one path. On the other, memory-to-pixel and memory self-attention in one softmax."""

    def __init__(self, settings: JointEncoderSettings) -> None:
        super().__init__()
        self.pixels_attend, self.pixels_mlp = Attention(settings), HeadFeedForward(settings)
        self.memory_attend, self.memory_mlp = Attention(settings), HeadFeedForward(settings)

    def forward(
        self, pixels: Tensor, memory: Tensor, positions: Tensor, in_image: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Updates (B, N, width) `pixels` and (B, Q, width) `memory`. The (B, N) `in_image` is false for padding."""
        with_pos = pixels + positions
        both = torch.cat([with_pos, memory], 1)
        attention_mask = None if in_image is None else pad(in_image, (0, memory.shape[1]), value=True)[:, None]
        return (
            self.pixels_mlp(self.pixels_attend(pixels, with_pos, memory, memory)),
            self.memory_mlp(self.memory_attend(memory, memory, both, both, attention_mask)),
        )


class DualPathMaskHead(MaskHead):
    """The object queries are the paper's memory, and the encoder's cells its pixels. `pq_losses` trains it."""

    def __init__(self, settings: DualPathMaskSettings, decoder: DetrSettings, channels: Sequence[int]) -> None:
        super().__init__()
        self.memory = nn.Embedding(decoder.queries, decoder.width)
        self.blocks = nn.ModuleList(DualPathBlock(decoder) for _ in range(settings.layers))
        self.pixel_decoder = PixelDecoder(decoder.width, channels, settings.width)
        self.project = nn.Conv2d(settings.width, settings.width, 1)
        self.mlp = mlp(decoder.width, decoder.width, settings.width)

    def updated(self, decoded: Decoded) -> Decoded:
        """With the last block's output as its only layer."""
        encoded, (queries, boxes) = decoded.memory, decoded.object_queries()
        pixels, memory = encoded.image, queries[-1] + self.memory.weight.to(queries.dtype)
        for block in self.blocks:
            pixels, memory = block(pixels, memory, encoded.positions, encoded.padding.mask if encoded.padding else None)
        return decoded._replace(memory=encoded._replace(image=pixels), features=memory[None], boxes=boxes[-1:])

    def features(self, inputs: MaskInputs) -> list[Tensor]:
        """The (B, C, h, w) pixel embeddings, and the (B, 1, h, w) log of the softmax's denominator."""
        pixels = self.project(self.pixel_decoder(inputs)).float()
        products = _products(self.mlp(inputs.queries), pixels)
        # One more logit, of 0, is for the pixels that no query takes.
        return [pixels, softplus(products.logsumexp(1, keepdim=True))]

    def embed(self, queries: Tensor, boxes: Tensor) -> Tensor:
        return self.mlp(queries)

    def log_probabilities(self, features: list[Tensor], vectors: Tensor) -> Tensor:
        """(B, N, h, w) fp32: the share of each pixel that the softmax over all queries gives these (B, N, C)."""
        pixels, denominator = features
        return _products(vectors, pixels) - denominator

    def forward(self, features: list[Tensor], vectors: Tensor, xyxy: Tensor) -> Tensor:
        """The log-odds, whose sigmoid is that share."""
        shares = self.log_probabilities(features, vectors).clamp(max=_LARGEST_LOG_PROBABILITY)
        return shares - (-shares.expm1()).log()


@without_autocast
def _products(vectors: Tensor, pixels: Tensor) -> Tensor:
    return (vectors.float() @ pixels.flatten(2)).unflatten(2, pixels.shape[2:])
