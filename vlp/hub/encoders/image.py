"""A published image encoder of transformers or timm as settings: its tower and its preprocessing."""

from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import InputError, first_words
from vlp.config.recipe_files import Tree
from vlp.config.validation import suggestion
from vlp.encoders.adapters.transformers_towers import TAKES_ANY_SIZE
from vlp.hub.encoders.files import config_folder, empty_encoder, read_json, source_of
from vlp.hub.transformers.files import CONFIG_NAME, plain_config
from vlp.hub.transformers.processor import to_preprocess
from vlp.quiet import quiet_transformers


class ImageEncoder(NamedTuple):
    """The `model.image` and `model.preprocess` sections of a published encoder."""

    tower: Tree
    preprocess: Tree
    problem: str = ""
    """Why `preprocess` is empty."""
    patch_size: int | None = None


@quiet_transformers()
def read_image_encoder(name: str) -> ImageEncoder:
    """`name` is `timm:NAME`, a Hub name or a folder."""
    if name.startswith("timm:"):
        return _of_timm_name(name.removeprefix("timm:"))
    folder = config_folder(name)
    stored = read_json(folder / CONFIG_NAME)
    if "architecture" in stored:
        return _of_timm_folder(stored, name)
    return _of_transformers(folder, name)


def _of_timm_name(name: str) -> ImageEncoder:
    import timm

    known = timm.list_pretrained()
    if name not in known and name not in {tagged.partition(".")[0] for tagged in known}:
        raise InputError(f"timm has no pretrained model {name!r}.{suggestion(name, known)}")
    config = timm.get_pretrained_cfg(name)
    assert config
    tagged = f"{name.partition('.')[0]}.{config.tag}" if config.tag else name  # timm's default tag can change.
    return _with_timm_rule({"kind": "timm", "name": tagged, "pretrained": True}, config.to_dict())


def _of_timm_folder(stored: Tree, name: str) -> ImageEncoder:
    arguments = {key: value for key, value in (stored.get("model_args") or {}).items() if key != "num_classes"}
    if (channels := arguments.pop("in_chans", 3)) != 3:
        raise InputError(f"{name} reads images of {channels} channels, and vlp's are RGB. Choose another encoder.")
    tower = {"kind": "timm", "name": stored["architecture"], "pretrained": source_of(name), "model_args": arguments}
    return _with_timm_rule(tower, stored.get("pretrained_cfg", stored))


def _with_timm_rule(tower: Tree, config: Tree) -> ImageEncoder:
    """With the preprocessing of `timm.data.create_transform`."""
    if missing := [key for key in ("input_size", "mean", "std") if key not in config]:
        return ImageEncoder(tower, {}, f"its configuration has no {missing[0]}")
    _, height, width = config["input_size"]
    mode = config.get("crop_mode") or "center"
    if height != width or mode not in ("center", "squash"):
        return ImageEncoder(tower, {}, f"vlp has no rule for {height} x {width} pixels with crop_mode {mode}")
    side = int(height / (config.get("crop_pct") or 0.875))
    preprocess = {
        "size": height,
        "resize": "crop" if mode == "center" else "squash",
        "resize_to": side if side > height else None,
        "interpolation": config.get("interpolation", "bicubic"),
        "like": "open_clip",  # Both resize with Pillow.
        "mean": config["mean"],
        "std": config["std"],
    }
    return ImageEncoder(tower, preprocess)


def _of_transformers(folder: Path, name: str) -> ImageEncoder:
    from transformers import AutoImageProcessor

    network = empty_encoder(folder, name, "image")
    config = plain_config(network.config)
    if config["model_type"] == "siglip2_vision_model":
        raise InputError(f"{name} is a NaFlex model, whose tower works only in its own model. Name it with `init`.")
    config.pop("image_size", None)  # The recipe's decides.
    if config["model_type"] in TAKES_ANY_SIZE:
        config["image_size"] = network.config.image_size
    if hasattr(network.config, "mask_ratio"):  # MAE would hide most of each image.
        config["mask_ratio"] = 0.0
    tower = {"kind": "transformers", "pretrained": source_of(name), "config": config}
    if hasattr(getattr(network, "pooler", None), "dense"):  # Most checkpoints of ViT lack this layer.
        tower["pool"] = "class"
    try:
        rule = to_preprocess(AutoImageProcessor.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # A folder may have no processor, and each processor fails in its own way.
        has_processor = any(folder.glob("*processor_config.json"))
        return ImageEncoder(tower, {}, first_words(error) if has_processor else "it has no preprocessor_config.json")
    colours = {key: [round(value, 6) or 0.0 for value in getattr(rule, key)] for key in ("mean", "std")}
    return ImageEncoder(tower, rule.model_dump() | colours, patch_size=getattr(network.config, "patch_size", None))
