"""A fresh model, with the parts that its recipe takes from published ones."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from data_pipelines.errors import InputError, first_words
from vlp.config.model import ModelSettings
from vlp.encoders.settings import TransformersSettings
from vlp.encoders.tokenizer import open_tokenizer
from vlp.hub.assembly import build
from vlp.hub.encoders.files import Modality, encoder_config
from vlp.hub.encoders.sentence_transformers import dense_weights
from vlp.hub.resizing import copy_resampled, on_grid
from vlp.hub.transformers.files import plain_config, stored_weights
from vlp.modeling.family import family_of
from vlp.modeling.module import TrainingModule
from vlp.notes import note

_PROBE_TEXT = "A photo of two dogs."


def fresh_module(settings: ModelSettings) -> TrainingModule:
    modalities: tuple[Modality, ...] = ("image", "text")
    towers = {key: getattr(settings, key, None) for key in modalities}
    pretrained_towers = {
        key: tower for key, tower in towers.items() if isinstance(tower, TransformersSettings) and tower.pretrained
    }
    settings = settings.model_copy(
        update={key: _with_its_config(tower, key) for key, tower in pretrained_towers.items()}
    )
    module = _built(settings)
    for key, tower in pretrained_towers.items():
        built: Any = module.get_submodule(module.image_tower_names[0] if key == "image" else key)
        network = built.network
        weights = published_weights(built.model_class, str(tower.pretrained), unused=("pooler.", "decoder."))
        if not isinstance(network, built.model_class):
            weights = {name.removeprefix("encoder."): weight for name, weight in weights.items()}
        wanted = {name: weights[name] for name in network.state_dict() if name in weights}
        is_pooled = module.has_pooled_image_tower and (key == "image" or tower.pool == "pooler")
        if is_pooled and any(name.startswith("pooler.") and name not in wanted for name in network.state_dict()):
            other = f"model.{key}.pool={'class' if key == 'image' else 'first'}"
            note(
                f"Warning: {tower.pretrained} has no weights for its pooler, which starts at random. {other} skips it."
            )
        if key == "image":
            wanted = _on_our_grid(wanted, network)
        else:
            check_tokenizer(module, str(tower.pretrained))
            if tower.dense:
                for layer, published in zip(built.dense[::2], dense_weights(str(tower.pretrained)), strict=False):
                    load_into(layer, published, "model.text.dense")
        load_into(network, wanted, f"model.{key}.pretrained")
    family_of(settings).load_pretrained_parts(module)
    return module


def _built(settings: ModelSettings) -> TrainingModule:
    tokenizer = settings.tokenizer_settings and open_tokenizer(settings.tokenizer_settings)
    image, size = settings.image, settings.preprocess.size
    try:
        return build(settings, tokenizer, fresh=True)
    except InputError:
        # DINOv2 takes any size with its published table of positions. ViT needs a table for the size.
        if not (isinstance(image, TransformersSettings) and image.pretrained):
            raise
        if image.config.get("image_size", size) == size:
            raise
    image = image.model_copy(update={"config": {**image.config, "image_size": size}})
    return build(settings.model_copy(update={"image": image}), tokenizer, fresh=True)


def _on_our_grid(weights: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Position embeddings that were trained at another image size are resampled."""
    for name, ours in network.state_dict().items():
        if "position_embedding" in name and name in weights and weights[name].shape != ours.shape:
            copy_resampled(name, weights[name], ours, on_grid)
            weights[name] = ours
    return weights


def check_tokenizer(module: TrainingModule, name: str) -> None:
    """A tower with enough rows would take another tokenizer's ids, and read other words in them."""
    tokens = module.settings.tokenizer_settings
    if tokens.name == name:
        return
    try:
        published = open_tokenizer(tokens.model_copy(update={"name": name}))
    except InputError:  # A folder of weights alone.
        return
    if published([_PROBE_TEXT]) != module.tokenizer([_PROBE_TEXT]):
        note(f"Warning: {name} was trained with another tokenizer than {tokens.name}. Set model.tokenizer.name={name}.")


def _with_its_config(tower: TransformersSettings, modality: Modality) -> TransformersSettings:
    """So that the model's folder is complete."""
    config = plain_config(encoder_config(str(tower.pretrained), modality))
    return tower.model_copy(update={"config": {**config, **tower.config, "model_type": config["model_type"]}})


def published_weights(model_class: Any, name: str, unused: tuple[str, ...] = ()) -> dict[str, Tensor]:
    weights, missing = stored_weights(model_class, name)
    if needed := [key for key in missing if not any(part in key for part in unused)]:
        raise InputError(f"{name} lacks the weight {needed[0]}.")
    return weights


def load_into(module: nn.Module, weights: Mapping[str, Tensor], key: str) -> None:
    try:
        extra = module.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        raise InputError(f"{key} does not fit the recipe's architecture: {first_words(error)}") from error
    if extra:
        raise InputError(f"{key} does not fit the recipe's architecture, which has no place for {extra[0]}.")
