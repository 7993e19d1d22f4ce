"""The family of grounding models with a mask head: MaskFormer, MDETR's masks, SOLQ, ISTR, QueryInst and MaX-DeepLab."""

from collections.abc import Callable, Mapping
from typing import Any

from vlp.families.grounding import GroundingFamily
from vlp.families.grounding.masks.detector import start_from_detector
from vlp.families.grounding.masks.model import MaskGroundingModel
from vlp.families.grounding.masks.predictor import MaskGroundingPredictor
from vlp.families.grounding.masks.settings import MaskGroundingLoss, MaskGroundingSettings
from vlp.modeling.family import register_family


@register_family("grounding-masks")
class MaskGroundingFamily(GroundingFamily):
    """A model that is trained on masks with the phrases or class names that name them."""

    description = "A model that finds the masks and boxes that phrases name"
    settings = MaskGroundingSettings
    loss_settings = MaskGroundingLoss
    module = MaskGroundingModel  # type: ignore[assignment]
    predictor = MaskGroundingPredictor  # type: ignore[assignment]
    placeholder_data = "scenes:masks:64"
    exporters: Mapping[str, Callable[..., Any]] = {}  # type: ignore[assignment]
    """None of the other formats would carry the masks."""
    transformers_readers: dict[str, Any] = {}
    checkpoint_readers = ()

    def load_pretrained_parts(self, module: Any) -> None:
        if module.settings.detector:
            start_from_detector(module, module.settings.detector)
        else:
            super().load_pretrained_parts(module)
