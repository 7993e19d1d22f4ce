"""A published image encoder of transformers or timm on its own, such as DINOv2."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.sample import Dataset
from vlp.config.model import ModelSettings
from vlp.config.schema import Recipe
from vlp.config.validation import checked
from vlp.hub.encoders.image import read_image_encoder
from vlp.hub.starting_weights import fresh_module
from vlp.modeling.family import Family, register_family
from vlp.modeling.image_module import ImageModule, ImageSettings
from vlp.modeling.module import TrainingModule
from vlp.modeling.predictor import ImageEmbedder


class ImageEncoderSettings(ImageSettings):
    """An image tower with no head."""

    family: str = "image_encoder"


def _read(folder: Path | None, name: str) -> TrainingModule:
    encoder = read_image_encoder(str(folder or name))
    if encoder.problem:
        raise InputError(
            f"Cannot tell how {name} prepares its images: {encoder.problem}. Save its image processor beside it, or "
            f"train with model.image={name} and your own model.preprocess."
        )
    module = fresh_module(checked(ImageEncoderSettings, {"image": encoder.tower, "preprocess": encoder.preprocess}))
    if folder:  # Not the path of the Hub's cache.
        image = module.settings.image.model_copy(update={"pretrained": name})
        module.settings = module.settings.model_copy(update={"image": image})
    return module


@register_family("image_encoder")
class ImageEncoderFamily(Family):
    """An image tower with no head and no loss. It embeds images, and starts other models."""

    description = "An image encoder"
    settings = ImageEncoderSettings
    module = ImageModule
    predictor = ImageEmbedder
    needs_annotations = False
    panels = ()
    image_encoder_reader = staticmethod(_read)

    def method_name(self, settings: Any) -> str:
        return "image embedding with no loss"

    def fit_to_data(self, recipe: Recipe, settings: Any, datasets: Callable[[], Sequence[Dataset]]) -> ModelSettings:
        raise InputError("An image encoder alone has no loss to train with. Name it as another recipe's init_image.")
