"""Mask classification with fixed classes, in transformers' layouts: MaskFormer and DETR-panoptic."""

from collections.abc import Callable, Sequence
from typing import Any

from data_pipelines.dataset.opening import require_field, spot_checks
from data_pipelines.errors import InputError
from data_pipelines.sample import Dataset, Sample
from vlp.config.model import ModelSettings
from vlp.config.schema import Recipe
from vlp.encoders.tokenizer import Tokenizer
from vlp.families.mask_classification import layout
from vlp.families.mask_classification.detr import PanopticDetr
from vlp.families.mask_classification.maskformer import MaskFormer
from vlp.families.mask_classification.predictor import MaskClassifierPredictor
from vlp.families.mask_classification.settings import MaskClassifierSettings
from vlp.modeling.family import Family, has_box_classes, register_family
from vlp.modeling.module import TrainingModule
from vlp.notes import note


@register_family("mask_classification")
class MaskClassificationFamily(Family):
    """A model that gives a set of masks with a class for each, and so does all three kinds of segmentation."""

    description = "A segmentation model with fixed classes"
    settings = MaskClassifierSettings
    module = MaskFormer
    predictor = MaskClassifierPredictor
    placeholder_data = "scenes:panoptic:64"
    fitted_keys = {"classes": True}
    panels = ()
    transformers_readers = dict.fromkeys(layout.CLASSES, layout.read)

    def build(self, settings: Any, tokenizer: Tokenizer | None, fresh: bool) -> TrainingModule:
        return PanopticDetr(settings) if _is_detr(settings) else MaskFormer(settings)

    def fit_to_data(self, recipe: Recipe, settings: Any, datasets: Callable[[], Sequence[Dataset]]) -> ModelSettings:
        """The classes are those of all the sources, by name."""
        if _is_detr(settings):
            raise InputError(
                "vlp runs transformers' DETR-panoptic, and does not train it. Start from a MaskFormer, or from "
                "`vlp train demo-masks`."
            )
        names = (name.strip() for dataset in datasets() for name in _classes_of(dataset))
        return settings.model_copy(update={"classes": list(dict.fromkeys(names))})

    def adapt(self, start: Any, settings: Any) -> TrainingModule:
        """A class that the model knows keeps its weights, as does "no object". The others start at random."""
        if settings.classes == start.settings.classes:
            return start
        module, weights, columns = MaskFormer(settings), start.state_dict(), start.columns
        known = {row: columns[name] for row, name in enumerate(settings.classes) if name in columns}
        for name, rows in module.state_dict().items():
            if name.startswith(module.data_ordered_weights):
                rows[[*known, -1]] = weights[name][[*known.values(), -1]]
                weights[name] = rows
        module.load_state_dict(weights)
        note(f"The model has weights for {len(known):,} of the data's {len(settings.classes):,} classes.")
        return module

    def delivered_settings(self, module: Any, recipe: Recipe, datasets: Sequence[Dataset]) -> ModelSettings:
        """Its classes are the rows of its classifier, which `fit_to_data` has set."""
        return module.settings

    def threshold_tasks(self, settings: Any) -> Sequence[str]:
        """None: the tasks that pick a threshold score boxes, and its held-out images are scored on masks."""
        return ()

    def held_out_task(self, settings: Any, dataset: Dataset) -> str:
        samples = [entry for _, entry in spot_checks(dataset) if isinstance(entry, Sample)]
        if not all(sample.labels_every_pixel for sample in samples):
            return "instance-segmentation"
        has_things = any(not box.stuff for sample in samples for box in sample.boxes or ())
        return "panoptic-segmentation" if has_things else "semantic-segmentation"


def _is_detr(settings: MaskClassifierSettings) -> bool:
    return settings.config["model_type"] == "detr"


def _classes_of(dataset: Dataset) -> Sequence[str]:
    require_field(dataset, "masks", "MaskFormer")
    if not has_box_classes(dataset):
        raise InputError(
            f"The masks of {dataset.name} have no classes, which this MaskFormer needs. For masks that phrases name, "
            "start from `vlp train demo-masks`."
        )
    return dataset.classes
