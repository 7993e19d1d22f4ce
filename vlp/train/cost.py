"""What a training sample costs in arithmetic and in memory, found by running a few through the model."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from data_pipelines.batch import AnyBatch
from data_pipelines.loader import Loader
from vlp.methods.method import Method
from vlp.train.gradient_cache import RunningStatistics
from vlp.train.hardware import DTYPES

_SAMPLES = 7  # Odd, so that an activation is unlikely to have a weight's shape.


class Probe:
    """A few samples of one step. The method must not yet be sharded, and is left as it was."""

    def __init__(self, method: Method, loader: Loader, step: int, precision: str) -> None:
        self._method, self._device, self._precision = method.train().to(loader.device), loader.device, precision
        self.samples = min(_SAMPLES, max(2, len(loader.slots[0])))
        self._batch: AnyBatch = loader.read(step, range(self.samples)).map(lambda tensor: tensor.to(loader.device))

    def flops(self) -> float:
        """Of a sample's matrix products, forward and backward. Nothing that is computed twice counts twice."""
        # No backward pass follows, so nothing is kept for one: the run may fit only with its ways to save memory.
        with self._leaving_no_trace(), saved_tensors_hooks(torch.numel, torch.empty), Arithmetic() as counted:
            self._forward()
        return counted.flops / self.samples

    def activation_bytes(self) -> float:
        """A sample's share of the peak of a forward and a backward pass, without the weights and their gradients."""
        weights = list(self._method.parameters())
        with self._leaving_no_trace(), _Memory(weights) as counted:
            torch.stack([output.sum() for output in self._forward().values() if output.requires_grad]).sum().backward()
        self._method.zero_grad()
        return counted.peak / self.samples

    def input_bytes(self) -> float:
        sizes = list[int]()
        self._batch.map(lambda tensor: sizes.append(tensor.nbytes) or tensor)  # type: ignore[func-returns-value]
        return sum(sizes) / self.samples

    def output_bytes(self) -> int:
        with self._leaving_no_trace(), torch.no_grad():
            return sum(output.nbytes for output in self._forward().values()) // self.samples

    def _forward(self) -> Any:
        with torch.autocast(self._device.type, DTYPES[self._precision], enabled=self._precision != "fp32"):
            return self._method(self._batch)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        statistics = RunningStatistics(self._method)
        yield
        statistics.restore()


class Arithmetic(TorchDispatchMode):
    """Counts the matrix products of a forward pass, and those that its backward pass would make."""

    flops = 0

    def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        result, forward = function(*arguments, **options or {}), 0
        if function.overloadpacket in flop_registry:
            forward = flop_registry[function.overloadpacket](*arguments, **options or {}, out_val=result)
        elif "attention_for_cpu" in function.__name__:
            forward = 4 * arguments[0].numel() * arguments[1].shape[-2]
        # The backward pass makes one such product for each factor that needs a gradient.
        learning = sum(isinstance(part, Tensor) and part.ndim > 1 and part.requires_grad for part in arguments)
        self.flops += forward * (1 + min(2, learning))
        return result


class _Memory(TorchDispatchMode):
    def __init__(self, weights: list[torch.nn.Parameter]) -> None:
        super().__init__()
        self.peak, self._live, self._seen = 0, 0, weakref.WeakSet(weight.untyped_storage() for weight in weights)
        self._weight_shapes = {tuple(sorted(weight.shape)) for weight in weights}

    def __torch_dispatch__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                if tuple(sorted(tensor.shape)) not in self._weight_shapes:  # Else a weight's cast, or its gradient.
                    self._change(storage.nbytes())
                    weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)
