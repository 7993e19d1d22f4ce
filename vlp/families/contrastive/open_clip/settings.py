"""An open_clip configuration as our settings. Towers that our transformer can compute are given to it."""

from dataclasses import asdict
from typing import Any

import torch

from vlp.config.recipe_files import Tree
from vlp.families.contrastive.settings import ContrastiveSettings
from vlp.hub.transformers.files import plain_config, read_config

# With any other key changed from its default, a tower is not the one that our transformer computes.
_STACK_KEYS = {"width", "layers", "mlp_ratio", "act_kwargs", "norm_kwargs"}
_VIT_KEYS = {*_STACK_KEYS, "head_width", "patch_size", "image_size", "patch_dropout"}
_TEXT_KEYS = {*_STACK_KEYS, "heads", "context_length", "vocab_size", "proj_bias"}
_PADDED_TEXT_KEYS = {*_TEXT_KEYS, "hf_tokenizer_name", "tokenizer_kwargs", "no_causal_mask", "pool_type"}
_TIMM_KEYS = {"image_size", "timm_model_name", "timm_model_pretrained", "timm_pool", "timm_proj", "timm_model_kwargs"}
OPEN_CLIP_POOLERS = {
    "mean": "mean_pooler",
    "max": "max_pooler",
    "pooler": "cls_pooler",
    "first": "cls_last_hidden_state_pooler",
}
_POOLS = {theirs: ours for ours, theirs in OPEN_CLIP_POOLERS.items()}
EXPORTED_MARGIN = "vlp_margin"
"""A key of an export's configuration: the margin around the crop, for which open_clip has no setting."""


def to_settings(stored: Tree, has_bias: bool) -> ContrastiveSettings:
    """Raises KeyError, TypeError or ValueError for one that we cannot follow."""
    config = stored["model_cfg"]
    if "multimodal_cfg" in config and "text_cfg" not in config:
        raise ValueError("it is not a dual encoder")
    text, tokenizer = _text(config), _tokenizer(config["text_cfg"])
    padded = text["kind"] == "open_clip" or not text.get("causal", True)
    return ContrastiveSettings.model_validate(
        {
            "embed_dim": config["embed_dim"],
            "image": _image(config),
            "text": text,
            "preprocess": _preprocess(config["vision_cfg"], stored.get("preprocess_cfg") or {})
            | stored.get(EXPORTED_MARGIN, {}),
            "tokenizer": {**tokenizer, "pad": padded},
            "score": "sigmoid" if has_bias else "softmax",
            "max_scale": None,
        }
    )


def _image(config: Tree) -> Tree:
    from open_clip import CLIPVisionCfg

    given, quick_gelu = config["vision_cfg"], config.get("quick_gelu", False)
    full, changed = _with_defaults(CLIPVisionCfg, given)
    if changed <= _VIT_KEYS and isinstance(full["layers"], int):
        return {
            "kind": "vit",
            "pool": "class",
            "patch_size": full["patch_size"],
            **_stack(full, full["width"] // full["head_width"], quick_gelu),
        }
    is_siglip = (full["timm_pool"], full["timm_proj"]) == ("map", "none") and "_siglip_" in str(full["timm_model_name"])
    if is_siglip and changed <= _TIMM_KEYS and (trunk := _timm_siglip(full)):
        return trunk
    return {"kind": "open_clip", "config": given, "quick_gelu": quick_gelu}


def _timm_siglip(config: Tree) -> Tree | None:
    """timm keeps these sizes in code, so they are read off an empty model."""
    import timm

    name, options = config["timm_model_name"], config["timm_model_kwargs"] or {}
    if (
        not name.startswith("vit_")
        or ":" in name
        or not set(options) <= {"embed_dim", "depth", "num_heads", "mlp_ratio", "img_size", "patch_size", "act_layer"}
    ):
        return None
    with torch.device("meta"):
        trunk: Any = timm.create_model(name, **options)
    block = trunk.blocks[0]
    activation = {"GELU": "gelu", "GELUTanh": "gelu_tanh"}.get(type(block.mlp.act).__name__)
    if not activation or trunk.attn_pool is None or type(trunk.attn_pool.mlp.act) is not type(block.mlp.act):
        return None
    return {
        "kind": "vit",
        "pool": "attention",
        "projection": "none",
        "patch_size": trunk.patch_embed.patch_size[0],
        "width": trunk.embed_dim,
        "layers": len(trunk.blocks),
        "heads": block.attn.num_heads,
        "mlp_ratio": block.mlp.fc1.out_features / trunk.embed_dim,
        "activation": activation,
        "norm_eps": block.norm1.eps,
    }


def _text(config: Tree) -> Tree:
    from open_clip import CLIPTextCfg

    given, quick_gelu = config["text_cfg"], config.get("quick_gelu", False)
    full, changed = _with_defaults(CLIPTextCfg, given)
    if full["hf_model_name"]:
        if full["hf_pooler_type"] not in _POOLS:
            raise ValueError(f"vlp has no {full['hf_pooler_type']}")
        network = full["hf_model_config"] or {}
        if "model_type" not in network:  # Our exports hold the whole configuration.
            network = plain_config(read_config(full["hf_model_name"])) | network
        projection = full["hf_proj_type"] or "none"
        return {
            "kind": "transformers",
            "config": network,
            "pool": _POOLS[full["hf_pooler_type"]],
            "projection": projection,
        }
    if changed <= _TEXT_KEYS or (
        changed <= _PADDED_TEXT_KEYS and full["no_causal_mask"] and full["pool_type"] == "last"
    ):
        return {
            "kind": "transformer",
            "causal": not full["no_causal_mask"],
            "vocabulary": full["vocab_size"],
            "projection": "affine" if full["proj_bias"] else "linear",
            **_stack(full, full["heads"], quick_gelu),
        }
    return {"kind": "open_clip", "config": given, "quick_gelu": quick_gelu}


def _with_defaults(kind: type, given: Tree) -> tuple[Tree, set[str]]:
    """The whole configuration, and the keys in which it is not the default."""
    full, defaults = asdict(kind(**given)), asdict(kind())
    return full, {key for key in full if full[key] != defaults[key]}


def _stack(config: Tree, heads: int, quick_gelu: bool) -> Tree:
    tanh = (config["act_kwargs"] or {}).get("approximate") == "tanh"
    return {
        "width": config["width"],
        "layers": config["layers"],
        "heads": heads,
        "mlp_ratio": int(config["width"] * config["mlp_ratio"]) / config["width"],
        "activation": "quick_gelu" if quick_gelu else "gelu_tanh" if tanh else "gelu",
        "norm_eps": (config["norm_kwargs"] or {}).get("eps", 1e-5),
    }


def _tokenizer(text: Tree) -> Tree:
    options, name = dict(text.get("tokenizer_kwargs") or {}), text.get("hf_tokenizer_name")
    settings = {"name": name or "clip", "length": text.get("context_length", 77)}
    if name:
        settings.update(
            clean=options.pop("clean", "whitespace"), end="blank" if options.pop("strip_sep_token", None) else "keep"
        )
    elif options.get("clean") == "lower":  # What CLIP's tokenizer does anyway.
        del options["clean"]
    if unknown := [*options, *(key for key in ("tokenizer_mode", "tokenizer_type", "variable_text") if text.get(key))]:
        raise ValueError(f"vlp does not have the tokenizer setting {unknown[0]}")
    return settings


def _preprocess(vision: Tree, given: Tree) -> Tree:
    size = vision.get("image_size", 224)
    sides, mode = {size} if isinstance(size, int) else set(size), given.get("resize_mode") or "shortest"
    if len(sides) > 1 or mode not in ("shortest", "squash"):
        raise ValueError(f"vlp has no rule for images of size {size} with resize_mode {mode}")
    return {
        "size": sides.pop(),
        "resize": "squash" if mode == "squash" else "crop",
        "interpolation": "bilinear" if given.get("interpolation") == "bilinear" else "bicubic",
        **{key: given[key] for key in ("mean", "std") if given.get(key)},
    }
