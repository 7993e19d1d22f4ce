"""DETR with its panoptic head (Carion et al., 2020), for inference. It is transformers' `DetrForSegmentation`."""

from torch import Tensor

from vlp.encoders.tower import Normalise, any_weight
from vlp.families.mask_classification.base import ClassifiedMasks, MaskClassifier, built
from vlp.families.mask_classification.settings import MaskClassifierSettings


class PanopticDetr(MaskClassifier):
    """Each query gives a class and a box, and its attention over the image is upsampled to a mask."""

    def __init__(self, settings: MaskClassifierSettings, tokenizer: None = None, fresh: bool = True) -> None:
        from transformers import DetrForSegmentation

        super().__init__(settings, tokenizer)
        self.normalise, self.network = Normalise(settings.preprocess), built(DetrForSegmentation, settings)

    def their_name(self, name: str) -> str:
        return name.removeprefix("network.")

    def predict(self, images: Tensor) -> ClassifiedMasks:
        outputs = self.network(self.normalise(images).permute(0, 3, 1, 2).to(any_weight(self.network).dtype))
        return ClassifiedMasks(outputs.logits, outputs.pred_masks, outputs.pred_boxes)
