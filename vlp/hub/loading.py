"""Finds the model that a name stands for."""

import os
from pathlib import Path

import torch

from data_pipelines.errors import InputError
from vlp.hub.folder import CONFIG_NAME, read_model
from vlp.methods.dual import DualEncoder
from vlp.model import Model
from vlp.train.run_folder import RunFolder


def load(model: str | os.PathLike[str], *, device: str | torch.device | None = None) -> Model:
    """Opens a run folder, a checkpoint or a model folder, on a GPU if there is one unless `device` says otherwise."""
    return Model(load_method(os.fspath(model)).to(device or ("cuda" if torch.cuda.is_available() else "cpu")))


def load_method(name: str) -> DualEncoder:
    path = Path(name).expanduser()
    run = RunFolder(path)
    for folder in (path, run.model, *reversed(run.checkpoints())):
        if (folder / CONFIG_NAME).exists():
            return read_model(folder)
    raise InputError(f"{name} is not a model folder or a run folder with a checkpoint: no {CONFIG_NAME} there.")
