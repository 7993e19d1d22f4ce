"""Compares a fusion model's files in onnxruntime with its predictor, on shapes that were not traced."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from vlp.families.fusion.batch import InputSequence
from vlp.families.fusion.collator import tag_texts
from vlp.families.fusion.encoder.settings import RegionSettings
from vlp.families.fusion.generative import GenerativeModel
from vlp.families.fusion.image_inputs import VisualInput, VisualInputs
from vlp.families.fusion.model import FusionModel
from vlp.families.fusion.predictor import FusionPredictor
from vlp.families.fusion.to_onnx.writing import DECODER_NAME, ENCODER_NAME, NLVR2_NAME, OUTPUTS, SIDES
from vlp.hub.export_check import TEXTS, require_same
from vlp.hub.onnx.inputs import MODEL_NAME, TOKENIZER_NAME, probe_images, require_same_pixels
from vlp.hub.onnx.tracing import OnnxSession

_LIBRARY = "onnxruntime"
# A padded batch in which one text is truncated, and a single text.
_TEXT_BATCHES = ([*TEXTS, "a red ring " * 200], ["a [MASK]"])
_CAPTION_STEPS = 4


class _Probe(NamedTuple):
    """An image or its regions, as a file's inputs and as the predictor's."""

    theirs: dict[str, Any]
    ours: Any


def check_files(module: FusionModel, folder: Path) -> None:
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_NAME))
    tokenizer.encode_special_tokens = True
    probes = _probes(module, tokenizer)
    if (folder / MODEL_NAME).exists():
        _check_heads(module, folder, tokenizer, probes)
    if (folder / NLVR2_NAME).exists():
        _check_nlvr2(module, folder, tokenizer, probes)
    if (folder / ENCODER_NAME).exists():
        assert isinstance(module, GenerativeModel)
        _check_captioning(module, folder, probes)


def _check_heads(module: FusionModel, folder: Path, tokenizer: Tokenizer, probes: list[_Probe]) -> None:
    session, predictor = _session(module, folder / MODEL_NAME), FusionPredictor(module)
    for probe, texts in zip(probes, _TEXT_BATCHES, strict=True):
        tokens = _tokens(tokenizer, texts)
        outputs = session(probe.theirs | tokens)
        image = _our_input(module, probe, outputs.get("resized"))
        for head, name in OUTPUTS.items():
            if name in outputs:
                rows = [
                    InputSequence(0, ids, output_positions=range(len(ids) if head == "words" else 1))
                    for ids in predictor.token_ids(texts)
                ]
                theirs = outputs[name][tokens["attention_mask"] > 0] if head == "words" else outputs[name]
                require_same(_LIBRARY, name, torch.cat(list(predictor.logits(head, [image], rows))), theirs)


def _check_nlvr2(module: FusionModel, folder: Path, tokenizer: Tokenizer, probes: list[_Probe]) -> None:
    session = _session(module, folder / NLVR2_NAME, SIDES)
    pair = dict(zip(SIDES, probes, strict=True))
    inputs = {side + name: value for side, probe in pair.items() for name, value in probe.theirs.items()}
    for texts in _TEXT_BATCHES:
        outputs = session(inputs | _tokens(tokenizer, texts))
        images = [_our_input(module, probe, outputs.get(f"{side}resized")) for side, probe in pair.items()]
        ours = FusionPredictor(module).pair_logits(images, [(0, text) for text in texts])
        require_same(_LIBRARY, "nlvr2_logits", ours, outputs["nlvr2_logits"])


def _check_captioning(module: GenerativeModel, folder: Path, probes: list[_Probe]) -> None:
    encoder, decoder = _session(module, folder / ENCODER_NAME), OnnxSession(folder / DECODER_NAME)
    special = module.special_tokens
    for probe in probes:
        context = encoder(probe.theirs)
        image = _our_input(module, probe, context.pop("resized", None))
        tags = [text.ids for text in tag_texts(module.tokenizer, [image.tags])]
        step = module.next_token_scorer(VisualInputs.pack([image]), tags, beams=1)
        ids = [special.start]
        for position in range(min(_CAPTION_STEPS, module.settings.tokenizer.length - 1)):
            (ours,) = step(torch.tensor(ids[-1:]), position, None)
            ours[special.others if position else [*special.others, special.end]] = -torch.inf
            theirs = decoder(context | {"input_ids": ids})["logits"]
            # A banned token becomes 0 on both sides, and NaN stays a fault.
            require_same(_LIBRARY, "caption logits", *(row.nan_to_num(torch.nan, neginf=0) for row in (ours, theirs)))
            ids.append(int(ours.argmax()))


def _session(module: FusionModel, path: Path, sides: tuple[str, ...] = ("",)) -> OnnxSession:
    takes_regions = isinstance(module.settings.image, RegionSettings)
    return OnnxSession(path, [] if takes_regions else [f"{side}resized" for side in sides])


def _probes(module: FusionModel, tokenizer: Tokenizer) -> list[_Probe]:
    settings = module.settings.image
    if not isinstance(settings, RegionSettings):
        return [_Probe({"image": np.array(image)}, image) for image in probe_images(module.preprocess)]
    random, probes = torch.Generator().manual_seed(0), []
    for count, tags in ((11, "red ring and a blue square" if settings.tags else ""), (1, "")):
        features = torch.randn(count, settings.features, generator=random)
        boxes = torch.rand(count, 4, generator=random).sort(1).values
        inputs: dict[str, Any] = {"features": features, "boxes": boxes}
        if settings.tags:
            inputs["tag_ids"] = np.array(tokenizer.encode(tags).ids[1:] if tags else [], np.int64)
        probes.append(_Probe(inputs, VisualInput(features, notes={"boxes": boxes}, tags=tags)))
    return probes


def _our_input(module: FusionModel, probe: _Probe, resized: Tensor | None) -> VisualInput:
    """The predictor's input, made of the pixels that the file `resized` if it takes images."""
    if resized is None:
        return probe.ours
    require_same_pixels(module.preprocess, probe.ours, resized)
    if not (patch := module.preprocess.patch_size):
        return VisualInput(resized[None])
    rows, columns = resized.shape[0] // patch, resized.shape[1] // patch
    patches = resized.reshape(rows, patch, columns, patch, 3).transpose(1, 2).reshape(rows * columns, -1, 3)
    return VisualInput(patches, (rows, columns))


def _tokens(tokenizer: Tokenizer, texts: list[str]) -> dict[str, Tensor]:
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": torch.tensor([row.ids for row in rows]),
        "attention_mask": torch.tensor([row.attention_mask for row in rows]),
    }
