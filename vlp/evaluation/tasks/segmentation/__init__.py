"""The tasks that score masks. Each works at the image's own size."""

from vlp.evaluation.task import Task
from vlp.evaluation.tasks.segmentation import instance, panoptic, referring, semantic
from vlp.evaluation.tasks.segmentation.classes import with_classes
from vlp.modeling.abilities import LabelsPixels, Segments
from vlp.registry import TASKS

_TASKS = {
    "referring-segmentation": Task("masks", {Segments: referring.evaluate}),
    "semantic-segmentation": Task(
        "masks",
        {LabelsPixels: semantic.of_label_maps, Segments: semantic.of_scored_masks},
        ("class_names",),
        prepare=with_classes,
        check=semantic.check_model,
    ),
    "instance-segmentation": Task("masks", {Segments: instance.evaluate}, ("class_names",), prepare=with_classes),
    "panoptic-segmentation": Task(
        "masks", {Segments: panoptic.evaluate}, ("class_names", "threshold"), prepare=with_classes
    ),
}
for _name, _task in _TASKS.items():
    TASKS.add(_name, _task, __name__)
