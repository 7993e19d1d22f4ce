"""Writes a fused model as transformers' ViLT, and checks that transformers then gives our numbers."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.pictures import Pictures, PixelMaker
from data_pipelines.rows import Row
from vlp.encoders.token_inputs import PatchInput
from vlp.hub import fused_layouts
from vlp.hub.folder import WEIGHTS_NAME, write_tensors
from vlp.hub.fused_layouts import VILT_CLASSES
from vlp.hub.weight_table import to_theirs
from vlp.methods.fused import Fused
from vlp.methods.fused_settings import Head
from vlp.quiet import quiet_transformers

_TOLERANCE = 1e-3


@quiet_transformers()
def write(method: Fused, folder: Path) -> list[Head]:
    """Returns the heads that were written. They share one file, from which each of their classes takes its own."""
    from transformers import ViltConfig, ViltImageProcessor

    heads = _exportable_heads(method)
    settings, fusion, preprocess = (
        method.settings.model_copy(update={"predicts": heads}),
        method.settings.fusion,
        method.preprocess,
    )
    assert isinstance(method.image, PatchInput) and preprocess.patch_size
    labels = ["False", "True"] if "pair" in heads else settings.answers or ["match"]
    config = ViltConfig(
        architectures=[VILT_CLASSES[head] for head in heads],
        vocab_size=method.tokenizer.vocabulary,
        max_position_embeddings=settings.tokenizer.length,
        hidden_size=fusion.width,
        num_hidden_layers=fusion.layers,
        num_attention_heads=fusion.heads,
        intermediate_size=round(fusion.width * fusion.mlp_ratio),
        layer_norm_eps=fusion.norm_eps,
        image_size=method.image.side * preprocess.patch_size,
        patch_size=preprocess.patch_size,
        modality_type_vocab_size=2 + ("pair" in heads),
        num_images=2 if "pair" in heads else -1,
        tie_word_embeddings=False,
        id2label=dict(enumerate(labels)),
        label2id={label: number for number, label in enumerate(labels)},
    )
    config.save_pretrained(folder)
    method.tokenizer.save(folder)
    ViltImageProcessor(
        size={"shortest_edge": preprocess.size},
        size_divisor=preprocess.patch_size,
        resample=int(Image.Resampling[preprocess.interpolation.upper()]),
        image_mean=preprocess.mean,
        image_std=preprocess.std,
    ).save_pretrained(folder)
    weights = to_theirs(fused_layouts.vilt(settings, method.tokenizer.vocabulary), method.state_dict())
    write_tensors(folder / WEIGHTS_NAME, {name: weight.clone() for name, weight in weights.items()})
    for head in heads:
        _check(method, folder, head)
    return heads


def _exportable_heads(method: Fused) -> list[Head]:
    settings, heads = method.settings, [head for head in VILT_CLASSES if head in method.settings.predicts]
    reasons = {
        "reads an image's patches, resized by the rule `fit`": settings.preprocess.resize == "fit",
        "is one stream of GELU blocks with their norms first": getattr(settings.fusion, "norm_first", False)
        and settings.fusion.activation == "gelu",
        "writes no captions": bool(heads) and not settings.decoder_layers,
        "has one classifier, for answers or for pairs": not {"answer", "pair"} <= set(heads),
    }
    if unmet := [reason for reason, met in reasons.items() if not met]:
        raise InputError(f"This model has no counterpart in transformers, whose ViLT {unmet[0]}.")
    return heads


@torch.no_grad()
def _check(method: Fused, folder: Path, head: Head) -> None:
    import transformers

    corners = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    image, text = Image.fromarray(corners).resize((130, 83), Image.Resampling.BICUBIC), "What's this? A red, red ring!"
    inputs: Any = transformers.ViltProcessor.from_pretrained(folder)(image, text, truncation=True, return_tensors="pt")
    (words,), sides = method.tokenizer.with_words([text]), 1 + (head == "pair")
    if head == "pair":
        inputs.update({name: torch.stack([inputs[name]] * 2, 1) for name in ("pixel_values", "pixel_mask")})
    theirs = getattr(transformers, VILT_CLASSES[head]).from_pretrained(folder)(**inputs).logits
    rows = [
        Row(0, words.ids, read=range(len(words.ids) if head == "words" else 1), second=bool(n)) for n in range(sides)
    ]
    # Their processor resizes with torch, which rounds otherwise than Pillow.
    picture = PixelMaker(method.preprocess.model_copy(update={"like": "transformers"})).of_image(image)
    ours = method.predict(head, method.encode(Pictures.pack([picture]), rows)[0])
    if ours.numel() != theirs.numel() or not (ours.flatten() - theirs.flatten()).abs().max() <= _TOLERANCE:
        raise InputError(
            f"The export failed its check: transformers' {VILT_CLASSES[head]} gives other numbers than vlp."
        )
