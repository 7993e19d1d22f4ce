"""Reads transformers' dual encoders and OWL-ViT. Their library opens the files, and never runs code from them."""

import json
from pathlib import Path
from typing import Any

import torch

from data_pipelines.errors import InputError, first_words
from vlp.encoders.tokenizer import open_tokenizer
from vlp.hub import transformers_layout
from vlp.hub.assembly import assemble, converted
from vlp.hub.transformers_processor import to_preprocess
from vlp.methods.method import Method
from vlp.methods.settings import DualSettings, GroundedSettings
from vlp.quiet import quiet_transformers

CONFIG_NAME = "config.json"
MODEL_TYPES = ("clip", "siglip", "siglip2", "align", "vision-text-dual-encoder", "owlvit", "owlv2")
OWN_TOKENIZER = "saved-with-the-model"
"""In the place of a tokenizer's name, where that would be a path on the user's machine."""
_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_LONGEST_TEXT = 512

Tree = dict[str, Any]


@quiet_transformers()
def read(folder: Path, name: str) -> Method:
    from transformers import AutoImageProcessor, AutoModel, AutoModelForZeroShotObjectDetection

    config = read_config(str(folder))
    if config.model_type not in MODEL_TYPES or getattr(config, "quantization_config", None):
        kind = f"{config.model_type} model" + " with quantised weights" * (config.model_type in MODEL_TYPES)
        raise InputError(f"{name} is a {kind}. Of transformers' models, vlp loads: {', '.join(MODEL_TYPES)}.")
    if not any(
        (folder / file).exists() for file in ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
    ):
        raise InputError(f"{name} has no tokenizer. Save the processor there too, with its `save_pretrained`.")
    try:
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        owl, tree = config.model_type.startswith("owl"), {"preprocess": to_preprocess(processor), **_towers(config)}
        settings = GroundedSettings(**tree) if owl else DualSettings(max_scale=None, **tree)
        model, report = (AutoModelForZeroShotObjectDetection if owl else AutoModel).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # Missing and damaged files fail in many ways.
        raise InputError(f"Cannot load {name}: {first_words(error)}") from error
    weights = model.state_dict()
    table = transformers_layout.weight_table(config.model_type, settings, weights)
    # transformers makes up the weights that a file lacks.
    if missing := sorted({name for row in table for name in row.their_names} & set(report["missing_keys"])):
        raise InputError(f"{name} lacks the weight {missing[0]}.")
    ours = converted(table, weights, name, unused=transformers_layout.UNUSED)
    return assemble(settings, open_tokenizer(settings.tokenizer, folder), ours, name)


def read_config(name: str) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot read the configuration of {name}: {first_words(error)}") from error


def plain_config(config: Any) -> Tree:
    """The settings in which it is not its type's default, without notes on where it came from."""
    usual, found = (json.loads(one.to_json_string(use_diff=False)) for one in (type(config)(), config))
    notes = ("architectures", "dtype", "id2label", "label2id", "transformers_version")
    own = {
        key: value
        for key, value in found.items()
        if usual.get(key, value) != value and key[0] != "_" and key not in notes
    }
    sizes = {"vocab_size": found["vocab_size"]} if "vocab_size" in found else {}
    return {"model_type": config.model_type, **sizes, **own}


def _towers(config: Any) -> Tree:
    image, text = config.vision_config, config.text_config
    tokenizer = {
        "name": OWN_TOKENIZER,
        "length": min(getattr(text, "max_position_embeddings", _LONGEST_TEXT), _LONGEST_TEXT),
    }
    if config.model_type in ("align", "vision-text-dual-encoder"):
        align = config.model_type == "align"
        if "roberta" in text.model_type:  # Its positions start after the padding token's number.
            tokenizer["length"] = min(text.max_position_embeddings - text.pad_token_id - 1, _LONGEST_TEXT)
        return {
            "embed_dim": config.projection_dim,
            "image": {
                "kind": "transformers",
                "config": plain_config(image),
                "projection": "none" if align else "linear",
            },
            "text": {
                "kind": "transformers",
                "config": plain_config(text),
                "pool": "first" if align else "pooler",
                "projection": "affine" if align else "linear",
            },
            "tokenizer": tokenizer,
        }
    vit = {"kind": "vit", "patch_size": image.patch_size, **_stack(image)}
    words = {"kind": "transformer", "vocabulary": text.vocab_size, **_stack(text)}
    if config.model_type.startswith("owl"):
        shared = {"image": vit, "text": words, "tokenizer": {**tokenizer, "end": "first"}}
        return {**shared, "head": {"kind": "owl"}, "phrases": 128, "threshold": 0.1}
    if config.model_type == "clip":
        return {
            "embed_dim": config.projection_dim,
            "image": vit,
            "text": words,
            "tokenizer": {**tokenizer, "end": "first"},
        }
    return {
        "embed_dim": image.hidden_size,
        "image": {**vit, "pool": "attention", "projection": "none"},
        "text": {**words, "causal": False, "projection": "affine"},
        "tokenizer": {**tokenizer, "pad": True},
        "score": "sigmoid",
    }


def _stack(config: Any) -> Tree:
    if config.hidden_act not in _ACTIVATIONS:
        raise ValueError(f"vlp has no activation {config.hidden_act}")
    return {
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "mlp_ratio": config.intermediate_size / config.hidden_size,
        "activation": _ACTIVATIONS[config.hidden_act],
        "norm_eps": config.layer_norm_eps,
    }
