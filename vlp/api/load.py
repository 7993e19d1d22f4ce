"""`vlp.load`."""

import os
from typing import Literal

import torch

from data_pipelines.errors import InputError, first_words
from data_pipelines.files import user_path
from data_pipelines.storage.urls import shown
from vlp.encoders.cpu_kernels import require_int8
from vlp.hub.loading import HUB_NAME, load_module
from vlp.model import Model


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    precision: Literal["fp32", "bf16", "int8"] = "fp32",
    mask_model: str | os.PathLike[str] | None = None,
) -> Model:
    """Opens a model of ours, of transformers or of open_clip, on a GPU if there is one unless `device` says otherwise.

    `model` is a run folder, a model folder, a Hub name, or open_clip's `ARCHITECTURE:TAG` or `ARCHITECTURE:CHECKPOINT`.
    A run, a checkpoint or a model folder of ours may be at an fsspec URL, such as `s3://bucket/run`.
    `revision` is a branch, tag or commit on the Hub. `precision="int8"` is for an x86 CPU with VNNI.
    `mask_model` is a SAM, such as `facebook/sam-vit-base`, which gives each of a grounding model's boxes a mask.
    """
    if precision not in ("fp32", "bf16", "int8"):
        raise InputError(f"The precision is fp32, bf16 or int8, not {precision!r}.")
    try:
        device = torch.empty(0, device=device or _default_device()).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {device!r}: {first_words(error)}") from error
    if precision == "int8":
        require_int8(device)
    name = os.fspath(model)
    if revision and (user_path(name).exists() or "@" in name or not HUB_NAME.fullmatch(name.removeprefix("hf-hub:"))):
        raise InputError(f"A revision goes with a Hub name that has none, which {shown(name)} is not.")
    module = load_module(f"{name}@{revision}" if revision else name).to(device)
    return Model(module, precision, None if mask_model is None else os.fspath(mask_model))


def _default_device() -> str:
    """Under a launcher, each rank has its own GPU."""
    if not torch.cuda.is_available():
        return "cpu"
    return f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "cuda"
