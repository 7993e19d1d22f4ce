"""The `model` section and the `loss` section of a per-pixel recipe."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_serializer, model_validator

from data_pipelines.settings import Fraction, Settings
from data_pipelines.transforms.preprocess import Preprocess
from vlp.config.model import LossSettings, ModelSettings
from vlp.encoders.settings import (
    BackboneSettings,
    BlockSettings,
    TextSettings,
    TokenizerSettings,
    TransformersSettings,
    VitSettings,
    require_a_whole_patch,
)

Strides = Annotated[list[PositiveInt], Field(min_length=1)]
OneStride = Annotated[list[PositiveInt], Field(min_length=1, max_length=1)]


class ConvolutionalHeadSettings(Settings):
    """What the heads with convolutions have in common."""

    width: PositiveInt = 256
    norm: Literal["batch", "group"] = "batch"
    """With `group`, the result does not depend on how a batch is split."""
    dropout: Fraction = 0.0
    """Before the classifier."""


class NaiveSettings(ConvolutionalHeadSettings):
    """SETR's naive decoder."""

    kind: Literal["naive"] = "naive"
    strides: OneStride = [16]


class ProgressiveSettings(ConvolutionalHeadSettings):
    """SETR's progressive upsampling (PUP)."""

    kind: Literal["progressive"] = "progressive"
    strides: OneStride = [16]
    stages: Annotated[int, Field(ge=2, le=6)] = 4
    """The number of convolutions. The resolution doubles between them."""


class MultiLevelSettings(ConvolutionalHeadSettings):
    """SETR's multi-level feature aggregation (MLA)."""

    kind: Literal["multi_level"] = "multi_level"
    strides: Strides = [16, 16, 16, 16]
    """A stride that repeats takes evenly spaced layers."""


class AllMlpSettings(ConvolutionalHeadSettings):
    """SegFormer's all-MLP decoder."""

    kind: Literal["all_mlp"] = "all_mlp"
    strides: Strides = [4, 8, 16, 32]


class CascadedSettings(ConvolutionalHeadSettings):
    """TransUNet's transformer and cascaded upsampler."""

    kind: Literal["cascaded"] = "cascaded"
    strides: Strides = [2, 4, 8, 16]
    """The transformer reads the last map. The others are skip connections."""
    transformer: BlockSettings = BlockSettings()

    @model_validator(mode="after")
    def _fits_sincos(self) -> Self:
        if self.transformer.width % 4:
            raise ValueError(f"transformer.width {self.transformer.width} is not a multiple of 4")
        return self


class MaskTransformerSettings(BlockSettings):
    """Segmenter's mask transformer."""

    kind: Literal["mask_transformer"] = "mask_transformer"
    strides: OneStride = [16]
    layers: PositiveInt = 2


PixelHeadSettings = Annotated[
    NaiveSettings
    | ProgressiveSettings
    | MultiLevelSettings
    | AllMlpSettings
    | CascadedSettings
    | MaskTransformerSettings,
    Field(discriminator="kind"),
]


class PerPixelSettings(ModelSettings):
    """All that a saved per-pixel model needs to be built again."""

    family: str = "per_pixel"
    image: BackboneSettings = VitSettings()
    head: PixelHeadSettings = NaiveSettings()
    text: Annotated[TextSettings | TransformersSettings, Field(discriminator="kind")] | None = None
    """The encoder that makes each class's weights from its name. Without one, they are learned."""
    tokenizer: TokenizerSettings = TokenizerSettings()
    preprocess: Preprocess = Preprocess(size=512, resize="squash")
    classes: list[str] = []
    """The run fills them in."""

    @property
    def tokenizer_settings(self) -> Any:
        return self.tokenizer if self.text else None

    @model_serializer(mode="wrap")
    def _without_an_unused_tokenizer(self, serialise: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """A saved model that has the key must have a tokenizer's files too."""
        return {key: value for key, value in serialise(self).items() if key != "tokenizer" or self.text}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.preprocess.resize != "squash" or self.preprocess.resize_to:
            raise ValueError("preprocess.resize must be squash, with no resize_to: every pixel needs a class")
        if self.head.strides != sorted(self.head.strides):
            raise ValueError(f"head.strides must rise, as in {sorted(self.head.strides)}")
        if not self.text and self.tokenizer != TokenizerSettings():
            raise ValueError("tokenizer does not apply to learned class weights. Set model.text too")
        require_a_whole_patch(self.image, self.preprocess)
        return self


class PerPixelLoss(LossSettings):
    """Cross-entropy over the labelled pixels, with an optional Dice loss."""

    dice: NonNegativeFloat = 0.0
    """The weight of the Dice loss. Cross-entropy's is 1."""
