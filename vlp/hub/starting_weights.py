"""A fresh model, with the parts that its recipe takes from published ones."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from data_pipelines.errors import InputError, first_words
from grounding.settings import DetrSettings
from vlp.encoders.settings import TransformersSettings
from vlp.encoders.tokenizer import open_tokenizer
from vlp.hub.assembly import build
from vlp.hub.from_transformers import plain_config, read_config
from vlp.hub.weight_table import Change, Row, layer, renamed, to_ours
from vlp.methods.fused_settings import FusedSettings
from vlp.methods.method import Method
from vlp.methods.settings import ModelSettings
from vlp.quiet import quiet_transformers

_POINTWISE = Change(lambda kernel: kernel.flatten(1), lambda matrix: matrix[..., None, None])


def fresh_method(settings: ModelSettings) -> Method:
    if isinstance(settings, FusedSettings):
        return _fresh_fused(settings)
    towers = {key: getattr(settings, key) for key in ("image", "text")}
    named = {key: t for key, t in towers.items() if isinstance(t, TransformersSettings) and t.pretrained}
    settings = settings.model_copy(update={key: _with_its_config(tower) for key, tower in named.items()})
    method = build(settings, open_tokenizer(settings.tokenizer), fresh=True)
    for key, tower in named.items():
        network = method.get_submodule(f"{key}.network")
        weights = _published(type(network), str(tower.pretrained), unused=("pooler.",))
        _load(network, {name: weights.get(name) for name in network.state_dict()}, f"model.{key}.pretrained")
    if settings.method == "grounded" and isinstance(settings.head, DetrSettings) and settings.head.pretrained:
        _start_from_detr(method, settings.head, settings.head.pretrained)
    return method


def _fresh_fused(settings: FusedSettings) -> Method:
    method = build(settings, open_tokenizer(settings.tokenizer), fresh=True)
    return method


def _with_its_config(tower: TransformersSettings) -> TransformersSettings:
    """So that the model's folder is complete."""
    config = plain_config(read_config(str(tower.pretrained)))
    return tower.model_copy(update={"config": {**config, **tower.config, "model_type": config["model_type"]}})


@quiet_transformers()
def _published(model_class: Any, name: str, unused: tuple[str, ...] = ()) -> dict[str, Tensor]:
    try:
        model, report = model_class.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # Missing and damaged files fail in many ways.
        raise InputError(f"Cannot load {name}: {first_words(error)}") from error
    unused += ("num_batches_tracked",)
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in unused)):
        raise InputError(f"{name} lacks the weight {missing[0]}.")
    return model.state_dict()


def _load(module: nn.Module, weights: Mapping[str, Tensor | None], key: str) -> None:
    try:
        extra = module.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        raise InputError(f"{key} does not fit the recipe's architecture: {first_words(error)}") from error
    if extra:
        raise InputError(f"{key} does not fit the recipe's architecture, which has no place for {extra[0]}.")


def _start_from_detr(method: Method, head: DetrSettings, name: str) -> None:
    """All but its classifier. What reads the words starts at random."""
    from transformers import DetrForObjectDetection

    config = read_config(name)
    theirs = [getattr(config, key, None) for key in ("encoder_layers", "decoder_layers", "encoder_attention_heads")]
    if config.model_type != "detr" or theirs != [head.encoder_layers, head.decoder_layers, head.heads]:
        raise InputError(f"model.head.pretrained: {name} is not a DETR with this head's layers and heads.")
    weights = _published(DetrForObjectDetection, name)
    _load(method, to_ours(_detr_table(head, weights), weights), "model.head.pretrained")


def _detr_table(head: DetrSettings, names: Mapping[str, Tensor]) -> Iterator[Row]:
    yield from renamed("image.network", "model.backbone.model", names)
    yield Row("head.encoder.project.0.0.weight", "model.input_projection.weight", _POINTWISE)
    yield Row("head.encoder.project.0.0.bias", "model.input_projection.bias")
    yield Row("head.queries.positions", "model.query_position_embeddings.weight")
    yield from layer("head.decoder.norm", "model.decoder.layernorm")
    for depth in range(3):
        yield from layer(f"head.decoder.box.{2 * depth}", f"bbox_predictor.layers.{depth}")
    for stack, layers in (("encoder", head.encoder_layers), ("decoder", head.decoder_layers)):
        attentions = {"attend": "self_attn"} | ({"read": "encoder_attn"} if stack == "decoder" else {})
        parts = {"mlp.up": "mlp.fc1", "mlp.down": "mlp.fc2", "mlp.norm": "final_layer_norm"}
        for ours, theirs in attentions.items():
            parts |= {f"{ours}.{part}": f"{theirs}.{part[0]}_proj" for part in ("query", "key", "value", "out")}
            parts[f"{ours}.norm"] = f"{theirs}_layer_norm"
        for depth in range(layers):
            for ours, theirs in parts.items():
                yield from layer(f"head.{stack}.layers.{depth}.{ours}", f"model.{stack}.layers.{depth}.{theirs}")
