"""The contrastive family, and its formats in other libraries."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vlp.config.model import LossSettings, ModelSettings
from vlp.config.schema import Recipe
from vlp.families.contrastive import export_obstacles, from_transformers, to_onnx, to_transformers
from vlp.families.contrastive.model import DualEncoder
from vlp.families.contrastive.open_clip import reading, writing
from vlp.families.contrastive.settings import ContrastiveLoss, ContrastiveSettings
from vlp.modeling.contrastive_predictor import ContrastivePredictor
from vlp.modeling.family import ExportObstacle, Family, register_family
from vlp.modeling.module import TrainingModule
from vlp.modeling.predictor import Predictor


@register_family("contrastive")
class ContrastiveFamily(Family):
    """A dual encoder that is trained with the InfoNCE or the sigmoid loss."""

    description = "A dual encoder of images and texts"
    settings: type[ModelSettings] = ContrastiveSettings
    loss_settings: type[LossSettings] = ContrastiveLoss
    module: type[TrainingModule] = DualEncoder
    predictor: type[Predictor] = ContrastivePredictor
    exporters: Mapping[str, Callable[..., Any]] = {
        "transformers": to_transformers.write,
        "open_clip": writing.write,
        "onnx": to_onnx.write,
    }
    transformers_readers = dict.fromkeys(from_transformers.MODEL_TYPES, from_transformers.read)
    open_clip_readers = {"clip": reading.read}

    def export_obstacles(self, module: Any, format: str) -> list[ExportObstacle]:
        finders = {"transformers": export_obstacles.in_transformers, "open_clip": export_obstacles.in_open_clip}
        return list(finders[format](module)) if format in finders else []

    def after_loading(self, module: Any, config_file: Path, trained: bool) -> None:
        from_transformers.mend_stored_siglip2(module, config_file, trained)

    def chance_loss(self, recipe: Recipe) -> tuple[float, str] | None:
        model, loss, size = recipe.model, recipe.loss, recipe.train.batch_size
        if type(loss) is not ContrastiveLoss or loss.contrastive != 1 or loss.teacher:
            return None
        if getattr(model, "score", None) == "softmax":
            return math.log(size), "the logarithm of the batch size"
        chance = math.log(size) + (size - 1) * math.log(size / (size - 1))
        return chance, "about one more than the logarithm of the batch size"
