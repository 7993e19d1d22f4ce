"""Finds the frozen part of a tower, which is all of it or its lower layers, and runs that part alone."""

import copy
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from data_pipelines.streaming.batch import Tokens
from vlp.encoders.tower import Tower, any_weight, batch_norms
from vlp.train.frozen_cache.rows import Output
from vlp.train.optim.freezing import is_frozen
from vlp.train.profiling.hardware import DTYPES


class _FrozenPartEnded(Exception):
    """Stops a forward pass after the last frozen layer."""


class FrozenPart:
    """A plain copy of a tower, run as far as it is frozen. It is neither compiled nor sharded.

    So a rank can run it on any number of samples, whether or not the other ranks do.
    """

    def __init__(self, tower: Tower, layers: list[str], precision: str, shares_weights: bool) -> None:
        """`layers` name the frozen layers, or none if all of the tower is frozen. ZeRO would alter shared weights."""
        self.layers, self.precision = layers, precision
        shared = {id(weight): weight for weight in tower.parameters()} if shares_weights else {}
        self.tower = copy.deepcopy(tower, shared)
        if layers:
            self.tower.get_submodule(layers[-1]).register_forward_hook(_stop)

    @property
    def device(self) -> torch.device:
        return any_weight(self.tower).device

    def constant_buffers(self) -> list[tuple[str, Tensor]]:
        """All but the statistics of the BatchNorm layers that are trained."""
        changing = {id(buffer) for norm in batch_norms(self.tower) if norm.training for buffer in norm.buffers()}
        return [(name, buffer) for name, buffer in self.tower.named_buffers() if id(buffer) not in changing]

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32")

    def __call__(self, inputs: Tensor | Tokens) -> Output:
        """Call it under `autocast`."""
        try:
            return self.tower(inputs)
        except _FrozenPartEnded as ended:
            return ended.args[0]


def frozen_lower_layers(tower: Tower) -> list[str]:
    """The names of the frozen layers that start a stack. Of several stacks, that with the most frozen weights."""
    stacks = [
        [f"{name}.{number}" for number, _ in takewhile(lambda child: is_frozen(child[1]), stack.named_children())]
        for name, stack in tower.named_modules()
        if isinstance(stack, nn.ModuleList | nn.Sequential)
    ]

    def size(layers: list[str]) -> int:
        return sum(weight.numel() for layer in layers for weight in tower.get_submodule(layer).parameters())

    return max(stacks, key=size, default=[])


def _stop(_module: nn.Module, _inputs: Any, output: Any) -> None:
    raise _FrozenPartEnded(output)
