"""Exports a grounding model as one ONNX file, from an image to its boxes, and checks it in onnxruntime."""

from collections.abc import Sequence
from pathlib import Path

from data_pipelines.extras import require_extra
from vlp.families.grounding.model import GroundingModel
from vlp.hub.export_check import Exported


def write(
    module: GroundingModel, folder: Path, repository: str | None, phrases: Sequence[str] | None = None
) -> Exported:
    """The `phrases`, by default the model's own classes, are fixed in the file. With none, it takes open text."""
    require_extra("onnx", "Exporting to ONNX")
    from vlp.families.grounding.to_onnx import checking, example, writing

    classes = list(dict.fromkeys(module.settings.classes if phrases is None else phrases))
    inner = writing.write_files(module, classes, folder)
    checking.check_files(module, classes, folder, inner)
    return Exported(example=example.program(module, bool(classes), repository), fixed_classes=classes)
