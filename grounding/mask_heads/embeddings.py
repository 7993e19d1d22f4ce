"""MaskFormer's head (Cheng et al., 2021): a mask is the product of a query's embedding with every pixel's."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from grounding.heads.layers import mlp, sincos_embedding
from grounding.mask_heads.base import MaskHead, MaskInputs, PyramidSettings
from grounding.mask_heads.losses import embedding_costs
from grounding.mask_heads.pixel_decoder import PixelDecoder
from grounding.mask_heads.targets import MaskLossWeights, MaskTargets
from grounding.settings import JointEncoderSettings

_BOX_TEMPERATURE = 20


class EmbeddingMaskSettings(PyramidSettings):
    """Mask embeddings over a pixel decoder."""

    kind: Literal["embeddings"] = "embeddings"
    width: PositiveInt = 256
    """Of the pixel decoder, and of the embeddings."""
    boxes: bool = True
    """Train boxes too, as Mask DINO does. MaskFormer has none."""

    @property
    def has_boxes(self) -> bool:
        return self.boxes

    def build(self, decoder: JointEncoderSettings, channels: Sequence[int]) -> MaskHead:
        return EmbeddingMaskHead(self, decoder.width, channels)


class EmbeddingMaskHead(MaskHead):
    """Mask embeddings and pixel embeddings. The masks take part in matching."""

    def __init__(self, settings: EmbeddingMaskSettings, width: int, channels: Sequence[int]) -> None:
        super().__init__()
        self.width = width
        self.pixel_decoder = PixelDecoder(width, channels, settings.width)
        self.project = nn.Conv2d(settings.width, settings.width, 1)
        self.mlp = mlp(width, width, width, settings.width)
        self.locate = nn.Linear(2 * width, width) if settings.boxes else None

    def features(self, inputs: MaskInputs) -> list[Tensor]:
        return [self.project(self.pixel_decoder(inputs))]

    def embed(self, queries: Tensor, boxes: Tensor) -> Tensor:
        if self.locate is not None:  # With anchors, a query's position is in its box and not in its features.
            queries = queries + self.locate(sincos_embedding(boxes, self.width, _BOX_TEMPERATURE).to(queries.dtype))
        return self.mlp(queries)

    def forward(self, features: list[Tensor], vectors: Tensor, xyxy: Tensor) -> Tensor:
        (pixels,) = features
        return (vectors @ pixels.flatten(2)).unflatten(2, pixels.shape[2:])

    def cost(self, features: list[Tensor], vectors: Tensor, targets: MaskTargets, weights: MaskLossWeights) -> Tensor:
        return embedding_costs(vectors, features[0], targets, weights)
