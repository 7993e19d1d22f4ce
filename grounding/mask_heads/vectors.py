"""Compressed mask vectors: a query regresses the coefficients of its box's mask in a fixed linear basis.

SOLQ (Dong et al., 2021) takes the lowest frequencies of a DCT, and ISTR (Hu et al., 2021) principal components.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import ClassVar, Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor
from torch.nn.functional import normalize

from grounding.heads.base import Losses
from grounding.heads.layers import mlp
from grounding.losses import without_autocast
from grounding.mask_heads.base import MaskHead, MaskHeadSettings
from grounding.mask_heads.losses import dice_loss
from grounding.mask_heads.sampling import OUTSIDE_LOGIT, masks_in_boxes
from grounding.mask_heads.targets import MaskLossWeights, MaskTargets
from grounding.settings import JointEncoderSettings


class _VectorSettings(MaskHeadSettings):
    size: PositiveInt
    """The side of the square that a box's mask is resized to."""
    coefficients: PositiveInt

    @model_validator(mode="after")
    def _compresses(self) -> Self:
        if self.coefficients > self.size**2:
            raise ValueError(f"a mask of size {self.size} has at most {self.size**2} coefficients")
        return self


class DctMaskSettings(_VectorSettings):
    """SOLQ's mask vectors."""

    unused_loss_keys: ClassVar[tuple[str, ...]] = ("bce", "focal", "dice", "points", "mask_id")

    kind: Literal["dct"]
    size: PositiveInt = 128
    coefficients: PositiveInt = 256

    def build(self, decoder: JointEncoderSettings, channels: Sequence[int]) -> MaskHead:
        return DctMaskHead(self, decoder.width)


class PcaMaskSettings(_VectorSettings):
    """ISTR's mask vectors."""

    unused_loss_keys: ClassVar[tuple[str, ...]] = ("bce", "focal", "points", "mask_id")

    kind: Literal["pca"]
    size: PositiveInt = 28
    coefficients: PositiveInt = 60

    def build(self, decoder: JointEncoderSettings, channels: Sequence[int]) -> MaskHead:
        return PcaMaskHead(self, decoder.width)


class _VectorHead(MaskHead):
    in_box = True
    mean: Tensor
    """(size * size,)"""
    basis: Tensor
    """(coefficients, size * size), with orthonormal rows."""

    def __init__(self, settings: _VectorSettings, width: int) -> None:
        super().__init__()
        self.size = settings.size
        self.mlp = mlp(width, 4 * width, 4 * width, settings.coefficients)
        self.register_buffer("mean", torch.zeros(self.size**2))
        self.register_buffer("basis", dct_basis(self.size, settings.coefficients))

    def embed(self, queries: Tensor, boxes: Tensor) -> Tensor:
        return self.mlp(queries).float()

    def forward(self, features: list[Tensor], vectors: Tensor, xyxy: Tensor) -> Tensor:
        return ((1 - 2 * self.decompressed(vectors)) * OUTSIDE_LOGIT).unflatten(-1, (self.size, self.size))

    def crops(self, targets: MaskTargets) -> Tensor:
        """(B, M, size * size), each true mask in its true box."""
        return masks_in_boxes(targets.masks, targets.xyxy[None], self.size)[0].flatten(2)

    @without_autocast
    def compressed(self, crops: Tensor) -> Tensor:
        return (crops - self.mean.float()) @ self.basis.float().T

    @without_autocast
    def decompressed(self, vectors: Tensor) -> Tensor:
        return vectors @ self.basis.float() + self.mean.float()


class DctMaskHead(_VectorHead):
    """Regresses DCT coefficients, with an L1 loss. The masks play no part in matching."""

    def losses(
        self, features: list[Tensor], vectors: Tensor, xyxy: Tensor, targets: MaskTargets, weights: MaskLossWeights
    ) -> Losses:
        return {"mask_vector": weights.mask_vector * (vectors - self.compressed(self.crops(targets))).abs().mean(-1)}


class PcaMaskHead(_VectorHead):
    """Regresses principal components, with L2 and dice losses, and matches by their cosine similarity."""

    def fit(self, crops: Tensor) -> None:
        """Takes the mean and the principal components of (N, size * size) `crops`."""
        centred = (crops - crops.mean(0)).double()
        self.mean.copy_(crops.mean(0))
        self.basis.copy_(torch.linalg.eigh(centred.T @ centred).eigenvectors.T.flip(0)[: len(self.basis)])

    @without_autocast
    @torch.no_grad()
    def cost(self, features: list[Tensor], vectors: Tensor, targets: MaskTargets, weights: MaskLossWeights) -> Tensor:
        similarity = normalize(vectors, dim=-1) @ normalize(self.compressed(self.crops(targets)), dim=-1).mT
        return -weights.mask_vector * (similarity + 1) / 2

    def losses(
        self, features: list[Tensor], vectors: Tensor, xyxy: Tensor, targets: MaskTargets, weights: MaskLossWeights
    ) -> Losses:
        crops = self.crops(targets)
        return {
            "mask_vector": weights.mask_vector * (vectors - self.compressed(crops)).square().mean(-1),
            "dice": weights.dice * dice_loss(self.decompressed(vectors).clamp(0, 1), crops),
        }


def dct_basis(size: int, count: int) -> Tensor:
    """(count, size * size): the first images of the orthonormal 2D DCT-II, in JPEG's zigzag order."""
    steps = torch.arange(size)
    cosines = normalize((math.pi / size * steps[:, None] * (steps + 0.5)).cos(), dim=1)
    zigzag = sorted(product(range(size), repeat=2), key=lambda pair: (sum(pair), pair[1 - sum(pair) % 2]))
    rows, columns = torch.tensor(zigzag[:count]).T
    return (cosines[rows, :, None] * cosines[columns, None]).flatten(1)
