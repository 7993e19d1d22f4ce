"""What sentence-transformers adds to a text encoder: the Pooling, Dense and Normalize modules of its modules.json."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.files import parse_json, user_path
from vlp.config.recipe_files import Tree
from vlp.hub.checkpoints.training_checkpoints import read_checkpoint
from vlp.hub.download import download_files
from vlp.hub.encoders.files import config_folder, read_json

_MODULES_NAME = "modules.json"
_POOLS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_OLDER_POOL_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS = {"Identity": "none", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_POOLED = "sentence_embedding"


class Modules(NamedTuple):
    """A sentence-transformers model, beyond its transformer."""

    tower: Tree
    """`pool`, `dense` and `normalize`."""
    length: int | None
    lower_case: bool


def read_modules(folder: Path, name: str) -> Modules | None:
    """None for a model that sentence-transformers did not save."""
    if not (listed := _listed(folder)):
        return None
    kinds = [kind for kind, _ in listed]
    dense = [path for kind, path in listed if kind == "Dense"]
    expected = ["Transformer", "Pooling", *("Dense" for _ in dense)]
    if kinds not in (expected, [*expected, "Normalize"]):
        reason = f"its modules are {', '.join(kinds)}, and vlp has Transformer, Pooling, Dense and Normalize, in order"
        raise _refusal(name, reason)
    if listed[0][1]:
        raise _refusal(name, f"its transformer is in the subfolder {listed[0][1]}")
    general = read_json(folder / "config_sentence_transformers.json")
    if prompt := (general.get("prompts") or {}).get(general.get("default_prompt_name")):
        raise _refusal(name, f"it puts the prompt {prompt!r} before every text")
    tower = {
        "pool": _pool(read_json(folder / listed[1][1] / "config.json"), name),
        "dense": [_dense(read_json(folder / path / "config.json"), name) for path in dense],
        "normalize": kinds[-1] == "Normalize",
    }
    transformer = read_json(folder / "sentence_bert_config.json")
    return Modules(tower, transformer.get("max_seq_length"), bool(transformer.get("do_lower_case")))


def dense_weights(name: str) -> list[dict[str, Tensor]]:
    """The `weight` and `bias` of each Dense module."""
    layers = []
    for path in (path for kind, path in _listed(config_folder(name)) if kind == "Dense"):
        for file_name in (f"{path}/model.safetensors", f"{path}/pytorch_model.bin"):
            local = user_path(name)
            folder = local if local.is_dir() else download_files(name, [file_name, _MODULES_NAME], nested=True)
            if (folder / file_name).is_file():
                weights = read_checkpoint(folder / file_name).weights
                layers.append({key.removeprefix("linear."): weight for key, weight in weights.items()})
                break
        else:
            raise InputError(f"{name} lacks {path}/model.safetensors.")
    return layers


def _listed(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and subfolder. A class of another package keeps its full name, and is never imported."""
    if not (file := folder / _MODULES_NAME).is_file():
        return []
    try:
        listed = [(module["type"], module["path"]) for module in parse_json(file.read_bytes(), file)]
        if any(Path(path).is_absolute() or ".." in Path(path).parts for _, path in listed):
            raise InputError(f"{file} names a path outside its folder.")
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
            for kind, path in listed
        ]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged: each module needs a `type` and a `path`.") from error


def _pool(config: Tree, name: str) -> str:
    if not config:
        raise _refusal(name, "its Pooling module has no config.json")
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or [_OLDER_POOL_NAMES.get(flag, flag) for flag in flags] or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLS:
        raise _refusal(name, f"it pools by {mode}, and vlp by one of {', '.join(_POOLS)}")
    return _POOLS[mode]


def _dense(config: Tree, name: str) -> Tree:
    activation = config.get("activation_function", "torch.nn.Tanh")
    known = _ACTIVATIONS.get(activation.rpartition(".")[2]) if activation.startswith("torch.nn.") else None
    if not known:
        raise _refusal(name, f"its Dense module has the activation {activation}")
    features = {config.get(key) or _POOLED for key in ("module_input_name", "module_output_name")}
    if config.get("use_residual") or features != {_POOLED} or "out_features" not in config:
        raise _refusal(name, "its Dense module is not a plain layer on the pooled vector")
    return {"width": config["out_features"], "bias": config.get("bias", True), "activation": known}


def _refusal(name: str, reason: str) -> InputError:
    return InputError(
        f"vlp cannot compute the vectors of {name}: {reason}. Choose another encoder, or take its transformer alone "
        f"with model.text='{{kind: transformers, pretrained: {name}, pool: mean}}' model.tokenizer.name={name}."
    )
