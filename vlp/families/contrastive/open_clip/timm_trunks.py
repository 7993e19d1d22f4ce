"""An image tower of timm or transformers as open_clip's timm tower: its `vision_cfg` and its weights."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlp.config.recipe_files import Tree
from vlp.encoders.adapters.timm_towers import TimmTower

Weights = dict[str, Tensor]

# By transformers' model type: timm's model of the same design, and the epsilon of its norms, which no key changes.
_TWINS = {
    "dinov2": ("vit_small_patch14_dinov2", 1e-6),
    "clip_vision_model": ("vit_base_patch16_clip_224", 1e-5),
    "siglip_vision_model": ("vit_base_patch16_siglip_224", 1e-6),
}
_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_pytorch_tanh": "gelu_tanh"}
# In this order, from the spellings of several releases of transformers to timm's.
_RENAMINGS = (
    (r"^vision_model\.", ""),
    (r"^encoder\.layers?\.", "blocks."),
    (r"\.(self_attn|attention\.attention|attention)\.(q|k|v)(_proj|uery|ey|alue)\.", r".attn.\2."),
    (r"\.(self_attn\.out_proj|attention\.o_proj|attention\.output\.dense)\.", ".attn.proj."),
    (r"\.layer_norm(\d)\.", r".norm\1."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^embeddings\.patch_embedding(s\.projection)?\.", "patch_embed.proj."),
    (r"^embeddings\.(cls_token|class_embedding)", "cls_token"),
    (r"^embeddings\.position_embedding(s|\.weight)", "pos_embed"),
    (r"^pre_layrnorm\.", "norm_pre."),
    (r"^(post_)?layernorm\.", "norm."),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj\.", "attn_pool.proj."),
    (r"^head\.layernorm\.", "attn_pool.norm."),
    (r"^head\.", "attn_pool."),
)


def has_timm_twin(tower: Any) -> bool:
    """Whether timm has a model that computes the same as this image tower of transformers."""
    config = tower.config
    if config.model_type not in _TWINS or getattr(config, "use_swiglu_ffn", False):
        return False
    has_head = getattr(config, "vision_use_head", True)
    return has_head and config.layer_norm_eps == _TWINS[config.model_type][1] and config.hidden_act in _ACTIVATIONS


def mlp_fits(tower: Any, embed_dim: int) -> bool:
    """open_clip's MLP is twice as wide as its output, and a narrower one fits inside it."""
    return not _has_hidden_layer(tower) and (tower.width + embed_dim) // 2 <= 2 * embed_dim


def timm_tower(module: Any) -> tuple[Tree, Weights]:
    """The `vision_cfg` and the weights of a dual encoder's image tower, with its projection."""
    tower, size, projection = module.image, module.preprocess.size, module.settings.image.projection
    if isinstance(tower, TimmTower):
        name, trunk, pool = module.settings.image.name, tower.network.state_dict(), _pool(tower.network)
        options = {key: value for key, value in tower.options.items() if key != "global_pool"}
    else:
        name, trunk = _TWINS[tower.config.model_type][0], _twin_weights(tower, size)
        options, pool = _twin_options(tower.config, size), "token" if "cls_token" in trunk else "map"
    config = {"image_size": size, "timm_model_name": name, "timm_model_kwargs": options, "timm_pool": pool}
    weights = {f"visual.trunk.{key}": weight for key, weight in trunk.items()}
    ours, width = module.image_projection.state_dict(), module.settings.embed_dim
    if projection == "none":
        return config | {"timm_proj": "none"}, weights
    if _has_hidden_layer(tower):  # open_clip would size its own projection wrongly, so the classifier stands in.
        classifier = f"visual.trunk.{tower.network.pretrained_cfg['classifier']}"
        head = {f"{classifier}.{key}": weight for key, weight in ({"bias": torch.zeros(width)} | ours).items()}
        return config | {"timm_proj": None}, weights | head
    if projection == "mlp":
        spare = 2 * width - len(ours["0.weight"])  # These units stay at 0.
        head = {
            "visual.head.mlp.fc1.weight": pad(ours["0.weight"], (0, 0, 0, spare)),
            "visual.head.mlp.fc1.bias": torch.zeros(2 * width),
            "visual.head.mlp.fc2.weight": pad(ours["2.weight"], (0, spare)),
        }
        return config | {"timm_proj": "mlp"}, weights | head
    head = {f"visual.head.proj.{key}": weight for key, weight in ours.items()}
    return config | {"timm_proj": "linear", "timm_proj_bias": projection == "affine"}, weights | head


def _has_hidden_layer(tower: Any) -> bool:
    """Between its pooling and its classifier, as MobileNetV3 has."""
    return isinstance(tower, TimmTower) and tower.width != tower.network.num_features


def _pool(network: Any) -> str:
    pool = getattr(network, "global_pool", None) or getattr(getattr(network, "head", None), "global_pool", "avg")
    return pool if isinstance(pool, str) else getattr(pool, "pool_type", "avg")


def _twin_options(config: Any, size: int) -> Tree:
    width = config.hidden_size
    hidden = getattr(config, "intermediate_size", None) or int(width * config.mlp_ratio)
    return {
        "img_size": size,
        "patch_size": config.patch_size,
        "embed_dim": width,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width,
        "qkv_bias": getattr(config, "qkv_bias", True),
        "act_layer": _ACTIVATIONS[config.hidden_act],
    }


def _twin_weights(tower: Any, size: int) -> Weights:
    weights = {}
    for name, weight in tower.network.state_dict().items():
        for pattern, replacement in _RENAMINGS:
            name = re.sub(pattern, replacement, name)
        weights[name] = weight
    width = tower.config.hidden_size
    for query in [name for name in weights if ".attn.q." in name]:
        parts = [weights.pop(query.replace(".q.", f".{part}.")) for part in "qkv"]
        weights[query.replace(".q.", ".qkv.")] = torch.cat(parts)
    if "cls_token" in weights:
        weights["cls_token"] = weights["cls_token"].reshape(1, 1, width)
    else:
        for part in ("weight", "bias"):
            joined = weights.pop(f"attn_pool.attention.in_proj_{part}")
            weights[f"attn_pool.q.{part}"], weights[f"attn_pool.kv.{part}"] = joined[:width], joined[width:]
    if tower.config.model_type == "dinov2":  # transformers resamples the table for each input. timm's has one size.
        weights.pop("embeddings.mask_token", None)
        tokens = torch.empty(1, 1 + (size // tower.config.patch_size) ** 2, width)
        weights["pos_embed"] = tower.network.embeddings.interpolate_pos_encoding(tokens, size, size)
    weights["pos_embed"] = weights["pos_embed"].reshape(1, -1, width)
    return weights
