"""A fresh model, with the parts that its recipe takes from published ones."""

from collections.abc import Mapping
from math import isqrt
from typing import Any

from torch import Tensor, nn

from data_pipelines.errors import InputError, first_words
from data_pipelines.progress import console
from grounding.settings import DetrSettings
from vlp import ranks
from vlp.encoders.settings import TransformersSettings
from vlp.encoders.token_inputs import PatchInput
from vlp.encoders.tokenizer import open_tokenizer
from vlp.hub import detr_layout, fused_layouts
from vlp.hub.assembly import build
from vlp.hub.transformers_files import plain_config, read_config, stored_weights
from vlp.hub.weight_table import convolution, to_ours
from vlp.methods.fused import Fused
from vlp.methods.image_settings import ImageSettings
from vlp.methods.method import Method
from vlp.methods.settings import ModelSettings


def fresh_method(settings: ModelSettings) -> Method:
    towers = {key: getattr(settings, key, None) for key in ("image", "text")}
    named = {key: t for key, t in towers.items() if isinstance(t, TransformersSettings) and t.pretrained}
    settings = settings.model_copy(update={key: _with_its_config(tower) for key, tower in named.items()})
    method = build(settings, None if isinstance(settings, ImageSettings) else open_tokenizer(settings.tokenizer), True)
    for key, tower in named.items():
        network = method.get_submodule(f"{key}.maps.network" if isinstance(method, Fused) else f"{key}.network")
        weights = _published(type(network), str(tower.pretrained), unused=("pooler.",))
        wanted = {name: weights[name] for name in network.state_dict() if name in weights}
        _load(network, wanted, f"model.{key}.pretrained")
    if isinstance(method, Fused) and (stack := method.settings.fusion.pretrained):
        _load(method, _fusion_weights(method, stack), "model.fusion.pretrained")
    if settings.method == "grounded" and isinstance(settings.head, DetrSettings) and settings.head.pretrained:
        _start_from_detr(method, settings.head, settings.head.pretrained)
    return method


def _with_its_config(tower: TransformersSettings) -> TransformersSettings:
    """So that the model's folder is complete."""
    config = plain_config(read_config(str(tower.pretrained)))
    return tower.model_copy(update={"config": {**config, **tower.config, "model_type": config["model_type"]}})


def _published(model_class: Any, name: str, unused: tuple[str, ...] = ()) -> dict[str, Tensor]:
    weights, missing = stored_weights(model_class, name)
    if needed := [key for key in missing if not any(part in key for part in unused)]:
        raise InputError(f"{name} lacks the weight {needed[0]}.")
    return weights


def _load(module: nn.Module, weights: Mapping[str, Tensor], key: str) -> None:
    try:
        extra = module.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        raise InputError(f"{key} does not fit the recipe's architecture: {first_words(error)}") from error
    if extra:
        raise InputError(f"{key} does not fit the recipe's architecture, which has no place for {extra[0]}.")


def _fusion_weights(method: Fused, name: str) -> dict[str, Tensor]:
    """A ViT's for blocks whose norms come first, and else a BERT's. Their first layers, if we have fewer."""
    from transformers import BertForPreTraining, ViTModel

    fusion, config = method.settings.fusion, read_config(name)
    kind = "vit" if getattr(fusion, "norm_first", False) else "bert"
    if (config.model_type, getattr(config, "num_attention_heads", 0)) != (kind, fusion.heads):
        raise InputError(
            f"model.fusion.pretrained: {name} is not a {kind} with {fusion.heads} heads, as this fusion needs."
        )
    if kind == "vit":
        weights = _published(ViTModel, name, unused=("pooler.",))
        table = fused_layouts.vit(min(fusion.layers, config.num_hidden_layers), config.patch_size, weights)
        return _resampled(to_ours(table, weights), method, config.patch_size)
    weights = _published(BertForPreTraining, name, unused=("pooler.", "cls."))
    table = fused_layouts.bert(method.settings, method.tokenizer.vocabulary, config.num_hidden_layers)
    return to_ours((row for row in table if row.their_names[0] in weights), weights)


def _resampled(weights: dict[str, Tensor], method: Fused, patch_size: int) -> dict[str, Tensor]:
    """To our grid, and to our patch size by FlexiViT's rule (Beyer et al., 2023), which keeps a patch's vector."""
    from timm.layers import resample_abs_pos_embed, resample_patch_embed

    if not isinstance(method.image, PatchInput):
        return {name: weight for name, weight in weights.items() if not name.startswith("image.")}
    ours, positions = method.preprocess.patch_size or patch_size, weights["image.positions"][None]
    kernel = convolution(patch_size).to_theirs(weights["image.project.weight"])
    kernel = kernel if ours == patch_size else resample_patch_embed(kernel.contiguous(), [ours, ours])
    positions = resample_abs_pos_embed(positions, [method.image.side] * 2, [isqrt(positions.shape[1])] * 2)
    return {**weights, "image.project.weight": convolution(ours).to_ours(kernel), "image.positions": positions[0]}


def _start_from_detr(method: Method, head: DetrSettings, name: str) -> None:
    """All but its classifier. What reads the words starts at random."""
    from transformers import DetrForObjectDetection

    config = read_config(name)
    theirs = [getattr(config, key, None) for key in ("encoder_layers", "decoder_layers", "encoder_attention_heads")]
    if config.model_type != "detr" or theirs != [head.encoder_layers, head.decoder_layers, head.heads]:
        raise InputError(f"model.head.pretrained: {name} is not a DETR with this head's layers and heads.")
    weights = _published(DetrForObjectDetection, name)
    ours = to_ours(detr_layout.weight_table(head, weights), weights)
    backbone = getattr(method.settings.image, "name", "").partition(".")[0]
    if backbone != getattr(config.backbone_config, "backbone", None):
        if ranks.is_first():
            console.print(f"The image tower is not that of {name}, so only the encoder and decoder start from it.")
        ours = {key: one for key, one in ours.items() if not key.startswith(("image.", "head.encoder.project."))}
    _load(method, ours, "model.head.pretrained")
