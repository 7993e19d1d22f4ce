"""Vision-language pretraining. `vlp.load` opens a model; the `vlp` command trains and evaluates them."""

from importlib import import_module
from typing import TYPE_CHECKING

from data_pipelines.errors import InputError

if TYPE_CHECKING:
    from vlp.cli import main
    from vlp.hub.loading import load
    from vlp.locator import Detection
    from vlp.model import Model
    from vlp.objectives.added import Pairs, objective
    from vlp.predictions import Prediction

__all__ = ["Detection", "InputError", "Model", "Pairs", "Prediction", "load", "main", "objective"]

# Imported on first use, so that `vlp --help` does not wait for torch.
_HOMES = {
    "Detection": "vlp.locator",
    "Model": "vlp.model",
    "Pairs": "vlp.objectives.added",
    "Prediction": "vlp.predictions",
    "load": "vlp.hub.loading",
    "main": "vlp.cli",
    "objective": "vlp.objectives.added",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlp' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
