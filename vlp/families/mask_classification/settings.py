"""The `model` section of a mask classifier: transformers' configuration, its classes and its resize rule."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from PIL import Image
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from data_pipelines.settings import Settings
from data_pipelines.transforms.preprocess import Preprocess
from vlp.config.model import ModelSettings

_BACKBONES = ("swin", "maskformer-swin", "resnet", "timm_backbone")


class DivisiblePreprocess(Preprocess):
    """As MaskFormer's image processor: `keep_ratio` rounds both sides up to a multiple of `size_divisor`."""

    size_divisor: PositiveInt = 1

    def __call__(self, image: Image.Image) -> Tensor:
        if self.resize != "keep_ratio":
            return super().__call__(image)
        return self.on_canvas(self.with_ratio_kept(image), self._rounded(self.longest))

    def resized_size(self, width: int, height: int) -> tuple[int, int]:
        across, down = super().resized_size(width, height)
        return (self._rounded(across), self._rounded(down)) if self.resize == "keep_ratio" else (across, down)

    def for_training(self) -> Self:
        """Square crops at the same scale. MaskFormer does not mask padding, which would tie an image to its batch."""
        if self.resize != "keep_ratio":
            return self
        return self.model_copy(update={"resize": "crop", "size": self._rounded(self.size), "max_size": None})

    def _rounded(self, side: int) -> int:
        return -(-side // self.size_divisor) * self.size_divisor


class BackboneConfigSettings(Settings):
    """A backbone that transformers builds from its `backbone_config`."""

    kind: Literal["backbone_config"] = "backbone_config"
    config: dict[str, Any] = {"model_type": "swin"}

    @model_validator(mode="after")
    def _is_built_offline(self) -> Self:
        if (model_type := self.config.get("model_type")) not in _BACKBONES:
            raise ValueError(f"the backbone is a {model_type}, and must be one of {', '.join(_BACKBONES)}")
        if ":" in str(self.config.get("backbone", "")):
            raise ValueError("the backbone must be one of timm's own architectures, such as resnet50")
        return self


class MaskClassifierSettings(ModelSettings):
    """All that a saved mask classifier needs to be built again."""

    takes_boxes: ClassVar[bool] = True

    family: str = "mask_classification"
    image: BackboneConfigSettings = BackboneConfigSettings()
    config: dict[str, Any] = {"model_type": "maskformer"}
    """transformers' configuration, without its backbone and its labels. It also holds the weights of the losses."""
    preprocess: DivisiblePreprocess = DivisiblePreprocess(size=512, resize="squash")
    classes: list[str] = []
    """The run fills them in."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    """That of transformers' post-processing."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.config.get("model_type") not in ("maskformer", "detr"):
            raise ValueError("config.model_type must be maskformer or detr")
        if self.preprocess.resize not in ("squash", "keep_ratio") or self.preprocess.resize_to:
            raise ValueError("preprocess.resize must be squash or keep_ratio, with no resize_to")
        # An attention implementation can name code on the Hub, and loading a model never runs code from it.
        refused = [key for key in _keys(self.config) if "backbone" in key or "_implementation" in key]
        if refused := refused + [key for key in _keys(self.image.config) if "_implementation" in key]:
            raise ValueError(f"the configuration may not have the key {refused[0]}")
        return self

    def transformers_config(self) -> Any:
        from transformers import AutoConfig

        parts = {"backbone_config": AutoConfig.for_model(**self.image.config)}
        if decoder := self.config.get("decoder_config"):
            parts["decoder_config"] = AutoConfig.for_model(**decoder)
        return AutoConfig.for_model(**self.config | parts | {"num_labels": max(1, len(self.classes))})


def _keys(tree: dict[Any, Any]) -> Iterator[str]:
    for key, value in tree.items():
        yield str(key)
        if isinstance(value, dict):
            yield from _keys(value)
