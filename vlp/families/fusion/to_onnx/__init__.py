"""Exports a fusion model's heads to ONNX, and checks each in onnxruntime."""

from pathlib import Path

from data_pipelines.extras import require_extra
from vlp.families.fusion.encoder.settings import RegionSettings
from vlp.families.fusion.model import FusionModel
from vlp.families.fusion.settings import FUSION_OBJECTIVES
from vlp.hub.export_check import Exported, refusal

_EXPORTED_HEADS = {"matching", "words", "answer", "pair", "captions"}


def write(module: FusionModel, folder: Path, repository: str | None) -> Exported:
    require_extra("onnx", "Exporting to ONNX")
    from vlp.families.fusion.to_onnx import checking, example, writing

    heads = set(module.settings.predicts)
    if not heads & _EXPORTED_HEADS:
        raise refusal("ONNX", "it has no head to run. Train it with loss.itm, mlm, vqa, nlvr2 or captioning")
    writing.write_files(module, folder)
    checking.check_files(module, folder)
    notes = []
    if left_out := [name for name, one in FUSION_OBJECTIVES.items() if one.head in heads - _EXPORTED_HEADS]:
        notes.append(f"The heads that only pretraining uses are left out: those of {', '.join(left_out)}.")
    if isinstance(module.settings.image, RegionSettings):
        notes.append("The detector is left out: the files take its region features, not images.")
    return Exported(notes=notes, example=example.program(module, repository))
