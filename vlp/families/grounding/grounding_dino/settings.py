"""The `model` and `loss` sections of a Grounding DINO recipe. The defaults are those of the published Swin-T model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from data_pipelines.transforms.preprocess import Preprocess
from grounding.settings import JointEncoderSettings
from vlp.encoders.settings import TokenizerSettings, TransformersSettings
from vlp.families.grounding.settings import GroundingLoss, GroundingSettings

NORM_GROUPS = 32


class GroundingDinoHeadSettings(JointEncoderSettings):
    """The feature enhancer and the decoder. The text and fusion layers have half of `heads` and of `hidden`."""

    kind: Literal["grounding-dino"] = "grounding-dino"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    strides: list[PositiveInt] = Field([8, 16, 32, 64], min_length=1)
    """Each is twice the one before. Those past the backbone's last stage come from strided convolutions."""
    queries: PositiveInt = 900
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Stochastic depth in the fusion layers."""
    temperature: PositiveInt = 20
    """Of the image's sincos position embeddings."""
    shared_box_head: bool = True
    """All decoder layers use one box head. In MM-Grounding-DINO each has its own."""
    scaled_logits: bool = False
    """MM-Grounding-DINO's logits: divided by the square root of `width`, and with a learned bias."""

    @model_validator(mode="after")
    def _halves_divide(self) -> Self:
        if self.width % NORM_GROUPS or self.heads % 2 or self.hidden % self.heads:
            raise ValueError(f"width must be a multiple of {NORM_GROUPS}, heads of 2, and hidden of heads")
        if self.text_norm_eps != JointEncoderSettings().text_norm_eps:
            raise ValueError("text_norm_eps does not apply to Grounding DINO")
        if self.strides != [self.strides[0] << level for level in range(len(self.strides))]:
            raise ValueError("each of strides must be twice the one before")
        return self


class GroundingDinoSettings(GroundingSettings):
    """All that a saved Grounding DINO needs to be built again."""

    family: str = "grounding-dino"
    image: TransformersSettings = TransformersSettings(config={"model_type": "swin"})
    text: TransformersSettings = TransformersSettings()
    head: GroundingDinoHeadSettings = GroundingDinoHeadSettings()  # type: ignore[assignment]
    preprocess: Preprocess = Preprocess(
        size=800,
        resize="keep_ratio",
        interpolation="bilinear",
        like="transformers",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    tokenizer: TokenizerSettings = TokenizerSettings(name="google-bert/bert-base-uncased", length=256)
    phrases: PositiveInt = 128
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.25
    """That of transformers' `post_process_grounded_object_detection`."""

    @model_validator(mode="after")
    def _swin_and_bert(self) -> Self:
        for key, tower, model_type in (("image", self.image, "swin"), ("text", self.text, "bert")):
            if not tower.pretrained and tower.config.get("model_type") != model_type:
                raise ValueError(f"Grounding DINO needs {key}.config.model_type to be {model_type}")
        if self.tokenizer.clean or self.tokenizer.end != "keep" or self.tokenizer.length < 4:
            raise ValueError("Grounding DINO takes no tokenizer.clean or tokenizer.end, and a length of at least 4")
        return self


class GroundingDinoLoss(GroundingLoss):
    """The weights of the losses, as transformers has them. Matching takes half of `token`."""

    token: NonNegativeFloat = 2.0
