"""Writes a model of two towers in transformers' format, with its processor. Its family checks the result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlp.config.recipe_files import Tree
from vlp.encoders.settings import BlockSettings, TransformersSettings
from vlp.hub.export_check import EXAMPLE_LABELS, TEXTS, probe_image, resizing_in_bytes
from vlp.hub.transformers import clip_layout
from vlp.hub.transformers.detector_settings import store_detector_settings
from vlp.hub.transformers.export_inputs import finds_boxes, image_processor_of, tokenizer_of
from vlp.hub.weight_table import to_theirs
from vlp.modeling.module import TrainingModule


def write_two_towers(
    module: TrainingModule, folder: Path, kind: str, auto_class: Any, weights: Mapping[str, Tensor], width: int
) -> str:
    """As the `model_type` `kind`, with a shared space of this `width`. Returns the name of its class."""
    import transformers

    tokenizer = tokenizer_of(module)
    model = auto_class.from_config(
        transformers.AutoConfig.for_model(kind, **_arguments(module, kind, tokenizer, width))
    )
    if finds_boxes(module):
        store_detector_settings(model.config, module.settings)
    # What we have no weights for is never used. Zeros keep a repeated export the same.
    zeros = {name: torch.zeros_like(weight) for name, weight in model.state_dict().items()}
    model.load_state_dict(zeros | to_theirs(clip_layout.weight_table(kind, module.settings, zeros), weights))
    for part in (model, tokenizer, image_processor_of(module)):
        part.save_pretrained(folder)
    return type(model).__name__


def pipeline_example(task: str, repository: str | None, options: str = "") -> str:
    """For the model card."""
    run = f'print(model("photo.jpg", candidate_labels={EXAMPLE_LABELS}{options}))'
    return f"from transformers import pipeline\n\nmodel = pipeline({task!r}, {repository or '.'!r})\n{run}"


def _arguments(module: Any, kind: str, tokenizer: Any, width: int) -> Tree:
    settings, size = module.settings, module.preprocess.size
    if isinstance(settings.text, TransformersSettings):
        towers = {"vision_config": module.image.config.to_dict(), "text_config": module.text.config.to_dict()}
        return {**towers, "projection_dim": width}
    ends = tokenizer("")["input_ids"] or [0]
    text = {
        **_blocks(settings.text),
        "vocab_size": module.text.words.num_embeddings,
        "max_position_embeddings": settings.tokenizer.length,
        "bos_token_id": ends[0],
        "eos_token_id": ends[-1],
        "pad_token_id": tokenizer.pad_token_id,
        **({"projection_size": width} if kind.startswith("siglip") else {}),
    }
    patch = settings.image.patch_size
    extent = {"num_patches": (size // patch) ** 2} if kind == "siglip2" else {"image_size": size}
    towers = {"vision_config": {**_blocks(settings.image), "patch_size": patch, **extent}, "text_config": text}
    return towers if kind.startswith("siglip") else {**towers, "projection_dim": width}


def _blocks(settings: BlockSettings) -> Tree:
    return {
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "intermediate_size": round(settings.width * settings.mlp_ratio),
        "hidden_act": settings.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "layer_norm_eps": settings.norm_eps,
    }


def their_inputs(module: TrainingModule, folder: Path) -> Tree:
    """The probe image and texts, through the processor and tokenizer in `folder`."""
    from transformers import AutoImageProcessor, AutoTokenizer

    padding = "max_length" if module.settings.tokenizer_settings.pad else True
    text = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=padding, truncation=True, return_tensors="pt")
    with resizing_in_bytes():
        return {**text, **AutoImageProcessor.from_pretrained(folder)(images=[probe_image()], return_tensors="pt")}
