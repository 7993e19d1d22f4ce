"""Vision-language pretraining. `vlp.load` opens a model; the `vlp` command trains and evaluates them."""

from importlib import import_module
from typing import TYPE_CHECKING

from data_pipelines.errors import InputError

if TYPE_CHECKING:
    from vlp.hub.loading import load
    from vlp.locator import Detection
    from vlp.model import Model
    from vlp.predictions import Prediction

__all__ = ["Detection", "InputError", "Model", "Prediction", "load"]

# Imported on first use, so that `vlp --help` does not wait for torch.
_HOMES = {"Detection": "vlp.locator", "load": "vlp.hub.loading", "Model": "vlp.model", "Prediction": "vlp.predictions"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
