"""The `model` and `loss` sections of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from data_pipelines.preprocess import Preprocess
from data_pipelines.settings import Settings
from vlp.encoders.settings import (
    ImageTowerSettings,
    OpenClipSettings,
    TextSettings,
    TextTowerSettings,
    TokenizerSettings,
    VitSettings,
)


class DualSettings(Settings):
    """All that a saved dual encoder needs to be built again."""

    method: Literal["dual"] = "dual"
    embed_dim: PositiveInt = 512
    image: ImageTowerSettings = VitSettings()
    text: TextTowerSettings = TextSettings()
    preprocess: Preprocess = Preprocess()
    tokenizer: TokenizerSettings = TokenizerSettings()
    score: Literal["softmax", "sigmoid"] = "softmax"
    """The loss that the model is trained with, and so what its scores mean."""
    scale: PositiveFloat = 1 / 0.07
    """The learned inverse temperature starts here."""
    max_scale: PositiveFloat | None = 100.0
    bias: float = -10.0
    """The sigmoid's learned bias starts here."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_scale is not None and self.scale > self.max_scale:
            raise ValueError(f"scale {self.scale} is above max_scale {self.max_scale}")
        if isinstance(self.image, VitSettings) and self.image.patch_size > self.preprocess.size:
            raise ValueError(
                f"image.patch_size {self.image.patch_size} is above preprocess.size {self.preprocess.size}"
            )
        if self.preprocess.resize == "patches" and not (
            isinstance(self.image, VitSettings)
            and (self.image.pool, self.image.patch_size) == ("attention", self.preprocess.patch_size)
        ):
            raise ValueError("`preprocess.resize: patches` needs a vit with attention pooling and the same patch_size")
        if isinstance(self.text, OpenClipSettings) and not self.tokenizer.pad:
            raise ValueError("an open_clip text tower needs tokenizer.pad")
        return self


class LossSettings(Settings):
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    repeats_as_positives: bool = True
    """Pairs in a batch that share their image file or their caption count as matches."""
