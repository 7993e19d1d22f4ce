"""Grounding DINO's configuration and weights in transformers' spelling."""

from collections.abc import Iterable
from typing import Any

from vlp.config.recipe_files import Tree
from vlp.families.grounding.grounding_dino.settings import GroundingDinoSettings
from vlp.hub.transformers.files import OWN_TOKENIZER, plain_config
from vlp.hub.weight_table import SCALAR, WeightMapping, layer, renamed

MODEL_TYPES = {"grounding-dino": False, "mm-grounding-dino": True}
"""Each with its `scaled_logits`."""
DELIMITERS = (101, 102, 1012, 1029)
"""transformers finds the phrases of a prompt by these ids of bert-base-uncased, whatever the tokenizer."""
_BACKBONE = "model.backbone.conv_encoder.model"
UNUSED = (f"{_BACKBONE}.swin.layernorm.",)

_HEAD_KEYS = {
    "width": "d_model",
    "heads": "encoder_attention_heads",
    "hidden": "encoder_ffn_dim",
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "queries": "num_queries",
    "drop_path": "fusion_droppath",
    "temperature": "positional_embedding_temperature",
}
_FIXED = {
    "activation_function": "relu",
    "position_embedding_type": "sine",
    "encoder_n_points": 4,
    "decoder_n_points": 4,
    "two_stage": True,
    "embedding_init_target": True,
    "query_dim": 4,
    "layer_norm_eps": 1e-5,
}
_DERIVED_SWIN_KEYS = ("out_features", "out_indices", "stage_names", "hidden_size", "num_layers")
_ATTENTION = {"query": "query", "key": "key", "value": "value", "out": "out_proj"}
_DEFORMABLE = {
    "offsets": "sampling_offsets",
    "shares": "attention_weights",
    "value": "value_proj",
    "out": "output_proj",
}


def to_sections(config: Any) -> Tree:
    """Our `image`, `text`, `head` and `tokenizer`. Raises ValueError for a design that we do not have."""
    swin = config.backbone_config
    if swin.model_type != "swin" or config.text_config.model_type != "bert":
        raise ValueError(
            f"vlp has Grounding DINO with swin and bert, not {swin.model_type} and {config.text_config.model_type}"
        )
    for key, value in (_FIXED | _decoder_sizes(config.encoder_attention_heads, config.encoder_ffn_dim)).items():
        if getattr(config, key) != value:
            raise ValueError(f"vlp has Grounding DINO with {key} {value}, not {getattr(config, key)}")
    first, *_ = stages = list(swin.out_indices)
    if first < 1 or stages != list(range(first, len(swin.depths) + 1)) or config.num_feature_levels < len(stages):
        raise ValueError(f"vlp takes a feature level from each of Swin's last stages, not from the stages {stages}")
    head = {ours: getattr(config, theirs) for ours, theirs in _HEAD_KEYS.items()}
    strides = [swin.patch_size << (first - 1 + level) for level in range(config.num_feature_levels)]
    image = {key: value for key, value in plain_config(swin).items() if key not in _DERIVED_SWIN_KEYS}
    return {
        "image": {"config": image},
        "text": {"config": plain_config(config.text_config)},
        "head": head | {"strides": strides, "scaled_logits": MODEL_TYPES[config.model_type]},
        "tokenizer": {"name": OWN_TOKENIZER, "length": config.max_text_len},
    }


def to_config(module: Any) -> Any:
    from transformers import AutoConfig

    head = module.settings.head
    swin = {key: value for key, value in plain_config(module.image.config).items() if key not in _DERIVED_SWIN_KEYS}
    arguments = {theirs: getattr(head, ours) for ours, theirs in _HEAD_KEYS.items()}
    if head.scaled_logits:
        arguments["decoder_cls_embed_share"] = False
    return AutoConfig.for_model(
        next(name for name, scaled in MODEL_TYPES.items() if scaled == head.scaled_logits),
        backbone_config=AutoConfig.for_model(**swin, out_indices=[stage + 1 for stage in module.image.stages]),
        text_config=AutoConfig.for_model(**plain_config(module.text.config)),
        num_feature_levels=len(head.strides),
        max_text_len=module.settings.tokenizer.length,
        dropout=head.dropout,
        decoder_bbox_embed_share=head.shared_box_head,
        **_decoder_sizes(head.heads, head.hidden),
        **arguments,
    )


def _decoder_sizes(heads: int, hidden: int) -> Tree:
    return {"decoder_attention_heads": heads, "decoder_ffn_dim": hidden}


def weight_table(settings: GroundingDinoSettings, names: Iterable[str]) -> list[WeightMapping]:
    """`names` are all of their weights'. They list the heads several times, so one of ours can have several rows."""
    head, names = settings.head, [name for name in names if not name.startswith(UNUSED)]
    rows = [
        *renamed("image.network", f"{_BACKBONE}.swin", names),
        *renamed("image.norms", f"{_BACKBONE}.hidden_states_norms", names),
        *renamed("text.network", "model.text_backbone", names),
        *renamed("head.neck", "model.input_proj_vision", names),
        WeightMapping("head.level_positions", "model.level_embed"),
        WeightMapping("head.queries", "model.query_position_embeddings.weight"),
        *layer("head.project_text", "model.text_projection"),
        *layer("head.proposal_features.0", "model.enc_output"),
        *layer("head.proposal_features.1", "model.enc_output_norm"),
        *_mlp("head.proposal_box", "model.encoder_output_bbox_embed", 3),
        *_mlp("head.anchor_positions", "model.decoder.reference_points_head", 2),
        *layer("head.norm", "model.decoder.layer_norm"),
    ]
    if head.scaled_logits:
        rows.append(WeightMapping("head.proposal_logits.bias", "model.encoder_output_class_embed.bias", SCALAR))
    for index in range(head.encoder_layers):
        rows += _enhancer_layer(f"head.encoder.{index}", f"model.encoder.layers.{index}")
    for index in range(head.decoder_layers):
        rows += _decoder_layer(f"head.decoder.{index}", f"model.decoder.layers.{index}")
        for owner in ("", "model.decoder."):
            rows += _mlp(f"head.boxes.{0 if head.shared_box_head else index}", f"{owner}bbox_embed.{index}", 3)
            if head.scaled_logits:
                rows.append(WeightMapping(f"head.logits.{index}.bias", f"{owner}class_embed.{index}.bias", SCALAR))
    return rows


def _enhancer_layer(ours: str, theirs: str) -> list[WeightMapping]:
    fusion, text, image = (f"{theirs}.{part}" for part in ("fusion_layer", "text_enhancer_layer", "deformable_layer"))
    rows = [
        *_block(f"{ours}.words_attend", f"{text}.self_attn", _ATTENTION, f"{text}.layer_norm_before"),
        *_feed_forward(f"{ours}.words_mlp", text, "layer_norm_after"),
        *_block(f"{ours}.sample", f"{image}.self_attn", _DEFORMABLE, f"{image}.self_attn_layer_norm"),
        *_feed_forward(f"{ours}.mlp", image, "final_layer_norm"),
    ]
    for side, name in (("image", "vision"), ("text", "text")):
        parts = {"key": f"{name}_proj", "value": f"values_{name}_proj", "out": f"out_{name}_proj"}
        rows += _block(f"{ours}.fuse.{side}", f"{fusion}.attn", parts, f"{fusion}.layer_norm_{name}")
        rows.append(WeightMapping(f"{ours}.fuse.{side}_scale", f"{fusion}.{name}_param"))
    return rows


def _decoder_layer(ours: str, theirs: str) -> list[WeightMapping]:
    rows = _feed_forward(f"{ours}.mlp", theirs, "final_layer_norm")
    for part, name in {"attend": "self_attn", "read_words": "encoder_attn_text", "sample": "encoder_attn"}.items():
        parts = _DEFORMABLE if part == "sample" else _ATTENTION
        rows += _block(f"{ours}.{part}", f"{theirs}.{name}", parts, f"{theirs}.{name}_layer_norm")
    return rows


def _feed_forward(ours: str, theirs: str, norm: str) -> list[WeightMapping]:
    return _block(ours, theirs, {"up": "fc1", "down": "fc2"}, f"{theirs}.{norm}")


def _block(ours: str, theirs: str, parts: dict[str, str], norm: str) -> list[WeightMapping]:
    """The linear layers `parts`, and the norm that we keep beside them."""
    rows = [row for part, name in parts.items() for row in layer(f"{ours}.{part}", f"{theirs}.{name}")]
    return rows + layer(f"{ours}.norm", norm)


def _mlp(ours: str, theirs: str, depth: int) -> list[WeightMapping]:
    return [row for index in range(depth) for row in layer(f"{ours}.{2 * index}", f"{theirs}.layers.{index}")]
