"""Which weights are frozen, and the learning rate multiplier of each of the others."""

import math
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from data_pipelines.errors import InputError
from vlp.config.schema import OptimSettings
from vlp.encoders.adapters.open_clip_towers import INNER_PROJECTIONS
from vlp.modeling.module import TrainingModule

LAYER = re.compile(r".*?\.\d+\.")
_NAMES_IN_A_MESSAGE = 12


def freeze_weights(module: nn.Module, settings: OptimSettings) -> dict[str, float]:
    """Freezes the weights that are not to be trained. Returns each other weight's learning rate multiplier."""
    tower_scales = {"image": settings.image_lr_scale, "text": settings.text_lr_scale, "head": settings.head_lr_scale}
    depths = _layers_from_the_top(module)
    named = _named_weights(list(depths), settings.freeze)
    lr_scales = {}
    trained = math.inf if settings.trained_layers is None else settings.trained_layers
    for name, parameter in module.named_parameters():
        lr_scale = tower_scales.get(name.partition(".")[0], 1.0) * settings.layer_decay ** max(0, depths[name] - 1)
        if lr_scale and depths[name] <= trained and parameter.requires_grad and name not in named:
            lr_scales[name] = lr_scale
        else:
            parameter.requires_grad_(False)
    if settings.freeze and not lr_scales:
        raise InputError("optim.freeze leaves no weight to train. Take a name out of it.")
    if settings.freeze and isinstance(module, TrainingModule):
        module.always_in_eval_mode = tuple(_frozen_submodules(module))
    return lr_scales


def is_frozen(module: nn.Module) -> bool:
    """An EMA teacher has no parameters, and is not frozen: it keeps its weights as buffers."""
    weights = list(module.parameters())
    return bool(weights) and not any(weight.requires_grad for weight in weights)


def _named_weights(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """A pattern names weights, or the modules that hold them."""
    named: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            raise InputError(f"optim.freeze: no weight is named {pattern}. {_nearest_names(names, pattern)}")
        named |= matches
    return named


def _nearest_names(names: Sequence[str], pattern: str) -> str:
    """The choices at the first part of the pattern that fits no name."""
    parts, wanted = [name.split(".") for name in names], pattern.split(".")
    depth = 0
    while fitting := [name for name in parts if len(name) > depth + 1 and fnmatchcase(name[depth], wanted[depth])]:
        parts, depth = fitting, depth + 1
    choices = list(dict.fromkeys(".".join(name[: depth + 1]) for name in parts))
    more = ", ..." if len(choices) > _NAMES_IN_A_MESSAGE else "."
    return f"Choose from {', '.join(choices[:_NAMES_IN_A_MESSAGE])}{more}"


def _frozen_submodules(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the outermost ones."""
    for name, child in module.named_children():
        if is_frozen(child):
            yield prefix + name
        else:
            yield from _frozen_submodules(child, f"{prefix}{name}.")


def _layers_from_the_top(module: nn.Module) -> dict[str, int]:
    """1 in a tower's last layer, and 0 above it. A layer is a numbered module, in the model's order."""
    names = [name for name, _ in module.named_parameters()]
    depths = dict.fromkeys(names, 0)
    for prefixes in getattr(module, "layer_stacks", TrainingModule.layer_stacks):
        stack_names = [name for name in names if name.startswith(prefixes) and not name.endswith(INNER_PROJECTIONS)]
        layers = [(match := LAYER.match(name)) and match[0] for name in stack_names]
        order = list(dict.fromkeys(filter(None, layers)))
        above = None
        for name, layer in zip(stack_names, layers, strict=True):
            # What lies between two layers goes with the upper one. The embeddings are below them all.
            above = len(order) - order.index(layer) - 1 if layer else above
            depths[name] = len(order) + 1 if above is None else above + bool(layer)
    return depths
