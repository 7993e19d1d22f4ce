"""The recipe's description of each kind of tower and tokenizer. Light to import: no tower is built here."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from data_pipelines.settings import Settings


class TowerSettings(Settings):
    projection: Literal["linear", "affine", "mlp", "none"] = "linear"
    """From the pooled vector to the shared space: without a bias, with one, through two layers, or not at all."""


class BlockSettings(Settings):
    width: PositiveInt = 768
    layers: PositiveInt = 12
    heads: PositiveInt = 12
    mlp_ratio: PositiveFloat = 4.0
    activation: Literal["gelu", "quick_gelu", "gelu_tanh"] = "gelu"
    norm_eps: PositiveFloat = 1e-5
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        return self


class VitSettings(BlockSettings, TowerSettings):
    kind: Literal["vit"] = "vit"
    patch_size: PositiveInt = 16
    pool: Literal["class", "attention"] = "class"
    """`class` is CLIP's layout: a class token and a norm before the blocks. `attention` is SigLIP's."""


class TextSettings(BlockSettings, TowerSettings):
    kind: Literal["transformer"] = "transformer"
    causal: bool = True
    vocabulary: PositiveInt | None = None
    """By default, the tokenizer's."""


class TimmNetwork(Settings):
    kind: Literal["timm"] = "timm"
    name: str
    pretrained: bool = False
    frozen_statistics: bool = False
    """BatchNorm keeps the statistics that it starts with, so the result does not depend on the batch."""


class TimmSettings(TimmNetwork, TowerSettings):
    pass


class TransformersSettings(TowerSettings):
    kind: Literal["transformers"] = "transformers"
    config: dict[str, Any] = Field(default_factory=lambda: {"model_type": "bert"})
    """Arguments of a transformers configuration, `model_type` among them."""
    pool: Literal["first", "mean", "pooler"] = "first"
    """`pooler` is the model's own pooled output, which an image tower always takes."""
    pretrained: str | None = None
    """A Hub name or folder whose configuration and weights a fresh tower starts from. `config` changes the former."""


class OpenClipSettings(TowerSettings):
    """One of open_clip's own towers, which ends in its projection."""

    kind: Literal["open_clip"] = "open_clip"
    projection: Literal["none"] = "none"
    config: dict[str, Any]
    """Its `vision_cfg` or `text_cfg`."""
    quick_gelu: bool = False


ImageTowerSettings = Annotated[
    VitSettings | TimmSettings | TransformersSettings | OpenClipSettings, Field(discriminator="kind")
]
TextTowerSettings = Annotated[TextSettings | TransformersSettings | OpenClipSettings, Field(discriminator="kind")]


class TokenizerSettings(Settings):
    name: str = "clip"
    """`clip`, `scenes` for the words of the built-in data, or a Hub name or folder with a tokenizer of transformers."""
    length: Annotated[int, Field(ge=3)] = 77
    """The most tokens in a text, special ones included. Longer texts are cut."""
    pad: bool = False
    """Pad every text to `length` with tokens that the model attends to, as SigLIP does."""
    clean: Literal["whitespace", "lower", "canonicalize"] | None = None
    """One of open_clip's ways to clean a text first. The `clip` tokenizer has its own."""
    end: Literal["keep", "first", "blank"] = "keep"
    """`first` stops at the first end token, where transformers' CLIP pools. `blank` pads over it, as CLIPA does."""
