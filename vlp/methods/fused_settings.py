"""The `model` and `loss` sections of a fused or generative recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from data_pipelines.preprocess import Preprocess
from data_pipelines.sample import Field as SampleField
from data_pipelines.settings import Settings
from vlp.encoders.fusion_settings import (
    FusionSettings,
    MapSettings,
    PatchSettings,
    PictureSettings,
    SingleStreamSettings,
)
from vlp.encoders.settings import TokenizerSettings

Head = Literal[
    "words", "captions", "matching", "tags", "patches", "region_classes", "region_features", "answer", "pair"
]
Share = Annotated[float, Field(gt=0, le=1)]

# Each objective's head, and the exercise whose rows it reads.
OBJECTIVES: dict[str, tuple[Head, str]] = {
    "masked_words": ("words", "masked_words"),
    "captions": ("captions", "captions"),
    "matching": ("matching", "matching"),
    "transport": ("matching", "matching"),
    "ranking": ("matching", "ranking"),
    "tag_pollution": ("tags", "tag_pollution"),
    "masked_patches": ("patches", "masked_picture"),
    "region_labels": ("region_classes", "masked_picture"),
    "region_kl": ("region_classes", "masked_picture"),
    "region_features": ("region_features", "masked_picture"),
    "answer": ("answer", "answer"),
    "pair": ("pair", "pair"),
}


def field_of(objective: str) -> SampleField:
    """What a sample needs to take part in an objective, or in its exercise."""
    return "questions" if objective == "answer" else "statements" if objective == "pair" else "captions"


class FusedSettings(Settings):
    """All that a saved fused or generative model needs to be built again."""

    method: Literal["fused", "generative"] = "fused"
    image: PictureSettings = PatchSettings()
    fusion: FusionSettings = SingleStreamSettings()
    decoder_layers: NonNegativeInt = 0
    """Of a generative model. With none, the single stream itself writes."""
    preprocess: Preprocess = Preprocess()
    tokenizer: TokenizerSettings = TokenizerSettings(name="google-bert/bert-base-uncased", length=40)
    predicts: list[Head] = []
    """Its heads, which follow from the loss that it was last trained with."""
    answers: list[str] = []
    """Taken from the training data."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if isinstance(self.image, PatchSettings) != bool(self.preprocess.patch_size):
            raise ValueError(
                "an image of the kind `patches` goes together with preprocess.patch_size. Any other kind needs "
                "model.preprocess={resize: squash, patch_size: null}"
            )
        if isinstance(self.image, MapSettings) and self.preprocess.size % self.image.stride:
            raise ValueError(f"image.stride {self.image.stride} does not divide preprocess.size {self.preprocess.size}")
        if self.tokenizer.name == "clip" or self.tokenizer.pad or self.tokenizer.clean or self.tokenizer.end != "keep":
            raise ValueError("tokenizer.name must be one like BERT's, with no `pad`, `clean` or `end`")
        if self.method == "generative" and self.fusion.kind != "single":
            raise ValueError("writing captions needs a fusion of the kind `single`")
        if self.decoder_layers and self.method != "generative":
            raise ValueError("decoder_layers needs the method `generative`")
        if "answer" in self.predicts and not self.answers:
            raise ValueError("a model that predicts an answer needs its list of answers")
        return self


class FusedLoss(Settings):
    """A weight for each of `OBJECTIVES`, and how their exercises are drawn."""

    masked_words: NonNegativeFloat = 0.0
    captions: NonNegativeFloat = 0.0
    matching: NonNegativeFloat = 0.0
    transport: NonNegativeFloat = 0.0
    ranking: NonNegativeFloat = 0.0
    tag_pollution: NonNegativeFloat = 0.0
    masked_patches: NonNegativeFloat = 0.0
    region_labels: NonNegativeFloat = 0.0
    region_kl: NonNegativeFloat = 0.0
    region_features: NonNegativeFloat = 0.0
    answer: NonNegativeFloat = 0.0
    pair: NonNegativeFloat = 0.0
    word_share: Share = 0.15
    picture_share: Share = 0.15
    matching_share: Share = 1.0
    """Of the samples. Matching is learned sooner than masked words, and costs as much."""
    whole_words: bool = True
    prefix_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The most of a caption that the encoder reads before a decoder goes on with it."""
    negatives: Literal["random", "hard"] = "random"
    rivals: PositiveInt = 7
    """The samples that follow each one in the global batch, and lend it false captions and tags."""
    most_answers: PositiveInt = 3129

    @property
    def objectives(self) -> list[str]:
        return [name for name in OBJECTIVES if getattr(self, name)]
