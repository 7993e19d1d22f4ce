"""The `model` section of the methods that read no text, and their part of `loss`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from data_pipelines.preprocess import Preprocess
from data_pipelines.settings import Settings
from vlp.encoders.settings import BackboneSettings, BlockSettings, Fraction, VitSettings

MaskedShare = Annotated[float, Field(gt=0, lt=1)]


class DecoderSettings(BlockSettings):
    width: PositiveInt = 512
    layers: PositiveInt = 8
    heads: PositiveInt = 16
    norm_eps: PositiveFloat = 1e-6


class MaeSettings(Settings):
    kind: Literal["mae"] = "mae"
    masked_share: MaskedShare = 0.75
    decoder: DecoderSettings = DecoderSettings()
    normalised_pixels: bool = True
    """Each patch is predicted after its own mean and variance are taken out."""


class BeitSettings(Settings):
    kind: Literal["beit"] = "beit"
    masked_share: MaskedShare = 0.4
    codes: Annotated[int, Field(ge=2)] = 8192
    codebook: str | None = None
    """A safetensors file with one (codes, width) tensor. By default, the run fits one to its data."""
    feature_model: str | None = None
    """A model whose patch vectors the codes stand for. By default they stand for pixels."""
    code_width: PositiveInt | None = None
    """The run fills it in."""


class SitSettings(Settings):
    kind: Literal["sit"] = "sit"
    masked_share: MaskedShare = 0.5
    hidden: PositiveInt = 4096
    embed_dim: PositiveInt = 256
    temperature: PositiveFloat = 0.2


class MocoSettings(Settings):
    kind: Literal["moco"] = "moco"
    hidden: PositiveInt = 4096
    embed_dim: PositiveInt = 256
    temperature: PositiveFloat = 0.2
    queue: NonNegativeInt = 0
    """So many earlier keys are the negatives, in the place of the rest of the batch."""


class DinoSettings(Settings):
    kind: Literal["dino"] = "dino"
    hidden: PositiveInt = 2048
    embed_dim: PositiveInt = 256
    prototypes: Annotated[int, Field(ge=2)] = 65536
    temperature: PositiveFloat = 0.1
    teacher_temperature: PositiveFloat = 0.04
    local_views: NonNegativeInt = 0
    local_size: PositiveInt = 96
    regions: bool = False
    """EsViT's second loss, between the cells of the two feature maps."""


class Data2vecSettings(Settings):
    kind: Literal["data2vec"] = "data2vec"
    masked_share: MaskedShare = 0.6
    top_layers: PositiveInt = 6


class ImageSettings(Settings):
    image: BackboneSettings = VitSettings()
    preprocess: Preprocess = Preprocess()

    @model_validator(mode="after")
    def _tower_fits(self) -> Self:
        if self.image.projection != "linear":
            raise ValueError("image.projection is for dual encoders")
        if self.preprocess.patch_size:
            raise ValueError("preprocess.resize must be crop, squash or pad")
        if isinstance(self.image, VitSettings) and self.image.patch_size > self.preprocess.size:
            raise ValueError(
                f"image.patch_size {self.image.patch_size} is above preprocess.size {self.preprocess.size}"
            )
        if (objective := getattr(self, "objective", None)) is not None and hasattr(objective, "masked_share"):
            self._require_maskable(objective.kind, objective.masked_share)
        return self

    def _require_maskable(self, kind: str, share: float) -> None:
        image = self.image
        if not isinstance(image, VitSettings):
            raise ValueError(
                f"{kind} hides single patches, which a `{image.kind}` tower cannot do. Use a tower of kind vit, or "
                "the objective moco or dino, which take any tower"
            )
        if kind == "mae" and image.grid_keys:
            raise ValueError(f"mae leaves patches out, but image.{image.grid_keys[0]} needs them all. beit keeps them")
        if kind != "sit" and image.pool not in ("class", "mean"):
            raise ValueError(f"{kind} trains no pooling layer, so image.pool must be class or mean")
        if (patches := (self.preprocess.size // image.patch_size) ** 2) * (1 - share) < 1:
            raise ValueError(f"objective.masked_share {share} would hide all of the image's {patches} patches")


class SupervisedSettings(ImageSettings):
    method: Literal["supervised"] = "supervised"
    classes: list[str] = []
    """The run fills them in."""


class MaskedSettings(ImageSettings):
    method: Literal["masked"] = "masked"
    objective: Annotated[MaeSettings | BeitSettings | SitSettings, Field(discriminator="kind")] = MaeSettings()


class TeacherSettings(ImageSettings):
    method: Literal["teacher"] = "teacher"
    objective: Annotated[MocoSettings | DinoSettings | Data2vecSettings, Field(discriminator="kind")] = DinoSettings()
    momentum: Fraction = 0.996
    """The share of itself that the teacher keeps in a step."""
    rising_momentum: bool = True
    """To 1 at the last step, along a cosine."""

    @model_validator(mode="after")
    def _has_the_layers(self) -> Self:
        top, layers = getattr(self.objective, "top_layers", 0), getattr(self.image, "layers", 0)
        if top > layers:
            raise ValueError(f"objective.top_layers is {top}, but the tower has {layers}")
        return self


class SupervisedLoss(Settings):
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    """The alpha of each one's beta distribution. With both, each sample gets one of them."""
    patch_cosine: NonNegativeFloat = 0.0
    patch_contrast: NonNegativeFloat = 0.0
    patch_mixing: NonNegativeFloat = 0.0
