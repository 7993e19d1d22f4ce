"""The writer of each format of pre-labels."""

from data_pipelines.prelabels.coco import CocoWriter
from data_pipelines.prelabels.label_studio import LabelStudioWriter
from data_pipelines.prelabels.png import LabelMapWriter
from data_pipelines.prelabels.writer import PrelabelWriter
from data_pipelines.prelabels.yolo import YoloWriter

WRITERS: dict[str, type[PrelabelWriter]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "png": LabelMapWriter,
    "label-studio": LabelStudioWriter,
}
