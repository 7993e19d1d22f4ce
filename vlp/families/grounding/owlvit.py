"""Reads and writes transformers' OWL-ViT and OWLv2."""

import json
from pathlib import Path
from typing import Any

from data_pipelines.transforms.preprocess import Preprocess
from grounding.prompts import Prompt
from grounding.settings import OwlSettings
from vlp.config.validation import checked
from vlp.encoders.settings import TextSettings
from vlp.families.grounding.model import GroundingModel
from vlp.families.grounding.settings import GroundingSettings
from vlp.hub.export_check import TEXTS, Exported, probe_image, refusal, require_same, resizing_like
from vlp.hub.transformers.authors_preprocessing import EXPORTED_PAD_VALUE
from vlp.hub.transformers.detector_settings import stored_detector_settings
from vlp.hub.transformers.export_inputs import as_levels, cleaning_notes
from vlp.hub.transformers.reading import clip_towers, read_two_towers
from vlp.hub.transformers.writing import pipeline_example, their_inputs, write_two_towers
from vlp.modeling.module import TrainingModule
from vlp.notes import note

_LIBRARY = "transformers"

_OWLVIT_GREY = 128


def read(folder: Path, name: str, config: Any) -> TrainingModule:
    from transformers import AutoModelForZeroShotObjectDetection

    def to_settings(preprocess: Preprocess) -> GroundingSettings:
        preprocess = _authors_preprocess(preprocess, folder, name)
        defaults = {"preprocess": preprocess, "head": OwlSettings(), "phrases": 128, "threshold": 0.1}
        return checked(GroundingSettings, defaults | clip_towers(config) | stored_detector_settings(config))

    return read_two_towers(folder, name, config, AutoModelForZeroShotObjectDetection, to_settings)


def write(module: GroundingModel, folder: Path, repository: str | None) -> Exported:
    from transformers import AutoModelForZeroShotObjectDetection as AutoDetector

    kind = _model_type(module)
    width = len(module.get_parameter("head.embed_text.weight"))
    class_name = write_two_towers(module, folder, kind, AutoDetector, module.state_dict(), width)
    preprocess, notes = resizing_like(module.preprocess, "transformers")
    inputs = their_inputs(module, folder)
    theirs = AutoDetector.from_pretrained(folder)(**inputs)
    # OWLv2's processor keeps fractions of a level, which we round.
    pixels, rounded = as_levels(inputs["pixel_values"], preprocess), preprocess(probe_image())[None].float()
    require_same(_LIBRARY, "pixels", pixels.clamp(rounded - 0.5, rounded + 0.5), pixels)
    tokens, phrases = module.encode([Prompt.of(TEXTS)])
    boxes, scores = module.candidates(module.image(pixels), tokens, phrases)
    uncut = phrases[0].any(1)
    require_same(_LIBRARY, "boxes", boxes, theirs.pred_boxes)
    require_same(_LIBRARY, "scores", scores[..., uncut], theirs.logits.sigmoid()[..., uncut])
    notes += cleaning_notes(module)
    if kind == "owlv2":
        notes.append("Its objectness scores are all 0.5: vlp does not keep that head.")
    return Exported([class_name], notes, pipeline_example("zero-shot-object-detection", repository))


def _model_type(module: GroundingModel) -> str:
    settings = module.settings
    if settings.head.kind != "owl" or not (isinstance(settings.text, TextSettings) and settings.text.causal):
        raise refusal(_LIBRARY, "of our grounding models it has only OWL-ViT, with CLIP's towers")
    return "owlv2" if settings.preprocess.resize == "pad" and not settings.preprocess.pad_value else "owlvit"


def _authors_preprocess(preprocess: Preprocess, folder: Path, name: str) -> Preprocess:
    """scenic trained OWL-ViT on images padded with grey. transformers squashes them, which costs a fifth of the AP.

    A model that transformers has saved may have been fine-tuned on squashed images, so it keeps its processor's rule.
    """
    file = folder / "preprocessor_config.json"
    stored = json.loads(file.read_bytes()) if file.exists() else {}
    if EXPORTED_PAD_VALUE in stored:
        return checked(Preprocess, preprocess.model_dump() | {"pad_value": stored[EXPORTED_PAD_VALUE]})
    if preprocess.resize == "pad":
        return preprocess
    as_published = "feature_extractor_type" in stored and "image_processor_type" not in stored
    if as_published or (name.startswith("google/owlvit-") and not Path(name).exists()):
        return preprocess.model_copy(update={"resize": "pad", "pad_value": _OWLVIT_GREY, "interpolation": "bilinear"})
    note(
        f"{name} gets squashed images, as its processor says. If it is an unchanged OWL-ViT, load google/owlvit-NAME, "
        "which gets the padding that it was trained with, and scores higher."
    )
    return preprocess
