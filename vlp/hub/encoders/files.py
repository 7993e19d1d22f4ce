"""The configuration files of a published encoder, in a folder or on the Hub."""

from pathlib import Path
from typing import Any, Literal

import torch

from data_pipelines.errors import InputError, first_words
from data_pipelines.files import parse_json, user_path
from vlp.config.recipe_files import Tree
from vlp.encoders.adapters.transformers_towers import network_of
from vlp.hub.download import HUB_NAME, download_files
from vlp.hub.transformers.files import CONFIG_NAME, read_config

Modality = Literal["image", "text"]
_INPUTS = {"image": "pixel_values", "text": "input_ids"}


def config_folder(name: str) -> Path:
    """The folder itself, or a copy of the repository's JSON files."""
    if (path := user_path(name)).is_dir():
        return path
    if not HUB_NAME.fullmatch(name):
        raise InputError(f"{name}: no such folder. A Hub name is OWNER/MODEL.")
    if "@" in name:
        repository, _, revision = name.partition("@")
        download = f"hf download {repository} --revision {revision} --local-dir DIR"
        raise InputError(f"An encoder's name takes no revision. Run `{download}`, and name that folder.")
    return download_files(name, ["*.json"], nested=True)


def source_of(name: str) -> str:
    """The name as transformers and timm take it: they do not expand `~`."""
    return str(user_path(name)) if name.startswith("~") else name


def read_json(path: Path) -> Tree:
    """Empty if there is no such file."""
    contents = parse_json(path.read_bytes(), path) if path.is_file() else {}
    if not isinstance(contents, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return contents


def encoder_config(name: str, modality: Modality) -> Any:
    """transformers' configuration of the encoder. Of a model with two towers, such as CLIP, it is that tower's."""
    config = read_config(name)
    return getattr(config, "vision_config" if modality == "image" else "text_config", None) or config


def empty_encoder(folder: Path, name: str, modality: Modality) -> Any:
    """The encoder of transformers with no memory for its weights, to look at its design."""
    from transformers import CONFIG_MAPPING

    stored = read_json(folder / CONFIG_NAME)
    if "model_type" not in stored:
        other = " For the tower of a vlp or open_clip model, use init_image." if modality == "image" else ""
        raise InputError(f"{name} has no {CONFIG_NAME} with a model_type, so transformers did not save it.{other}")
    if stored["model_type"] not in CONFIG_MAPPING or "AutoModel" in stored.get("auto_map", ()):
        raise InputError(
            f"{name} ({stored['model_type']}) needs code that transformers lacks, and vlp runs no code from a model. "
            "Choose another encoder, or upgrade transformers."
        )
    if stored.get("quantization_config"):
        raise InputError(f"{name} has quantised weights. Name the model that it was made from.")
    config = encoder_config(str(folder), modality)
    try:
        with torch.device("meta"):
            network = network_of(config)
    except Exception as error:  # Each model type fails in its own way.
        raise InputError(f"transformers cannot build {name} as an encoder: {first_words(error)}") from error
    if network.main_input_name != _INPUTS[modality] or (modality == "image" and config.sub_configs):
        raise InputError(f"{name} is a {config.model_type} model, which is no {modality} encoder.")
    return network
