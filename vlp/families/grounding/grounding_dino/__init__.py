"""The family of Grounding DINO and MM-Grounding-DINO, which reuses the grounding collator, predictor and panels."""

from typing import Any

from vlp.families.grounding import GroundingFamily
from vlp.families.grounding.grounding_dino import layout, transformers_folder
from vlp.families.grounding.grounding_dino.model import GroundingDino
from vlp.families.grounding.grounding_dino.settings import GroundingDinoLoss, GroundingDinoSettings
from vlp.modeling.family import ExportObstacle, register_family


@register_family("grounding-dino")
class GroundingDinoFamily(GroundingFamily):
    """An open-vocabulary detector that fuses the image and the prompt in its encoder and its decoder."""

    description = "A Grounding DINO, which finds the boxes that phrases name"
    settings = GroundingDinoSettings
    loss_settings = GroundingDinoLoss
    module = GroundingDino  # type: ignore[assignment]
    exporters = {**GroundingFamily.exporters, "transformers": transformers_folder.write}  # type: ignore[dict-item]
    transformers_readers = dict.fromkeys(layout.MODEL_TYPES, transformers_folder.read)
    checkpoint_readers = ()

    def export_obstacles(self, module: Any, format: str) -> list[ExportObstacle]:
        if format == "transformers":
            return transformers_folder.obstacles(module)
        return super().export_obstacles(module, format)
