"""Checks variable-length attention and compiled blocks against padded attention in eager mode, on one batch.

Each block is checked alone, on the inputs that the batch gives it. Over a whole model, rounding grows with depth and
flips Hungarian matching, so that no tolerance would tell it from a wrong kernel.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from data_pipelines.errors import first_words
from data_pipelines.streaming.batch import Batch
from vlp.encoders.attention import Layout, padded_attention
from vlp.modeling.module import TrainingModule
from vlp.train.engines.compiling import BlockCompiler, StochasticDepth
from vlp.train.engines.precision import cast_weights

# A result may be twice as far from fp32's as the plain path's is, and this much more, relative to its norm.
# Fused kernels round in other places, which also moves a few ReLU inputs across zero.
_ATTENTION_MARGIN, _COMPILED_MARGIN = 0.01, 0.03
_COMPARED = ("output", "input gradient", "weight gradient")

# The check's first backward pass starts with a matrix product in a new thread. torch sets the context itself.
warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context", UserWarning)


class KernelFaults(NamedTuple):
    """What is wrong with variable-length attention and with compilation. None where it passed the check."""

    attention: str | None = None
    compilation: str | None = None


class _Call(NamedTuple):
    name: str
    block: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    grad_enabled: bool
    autocast: torch.dtype | None


def check_kernels(module: TrainingModule, batch: Batch, compiler: BlockCompiler | None) -> KernelFaults:
    """Call it in the precision of training, before the module is sharded. It makes no collective call.

    Under `torch.no_grad`, it checks the graphs that have no backward pass.
    """
    device = next(module.parameters()).device
    with _without_dropout(module):
        try:
            calls, attention = _record_calls(module, batch, device, compiler), None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            with padded_attention():  # If this fails too, the kernel was not the cause.
                calls, attention = _record_calls(module, batch, device, compiler), _raised(error)
        attention = attention or _first_fault([call for call in calls if _is_packed(call)], device, compiled=False)
        if not (compiler and compiler.enabled):
            return KernelFaults(attention)
        calls = [_padded(call) if attention else call for call in calls]
        compilation = _first_fault(calls, device, compiled=True)
    compilation = compilation or _fault_with_dropout(calls, device)
    return KernelFaults(attention, f"it raised: {compiler.failure}" if compiler.failure else compilation)


def _record_calls(
    module: TrainingModule, batch: Batch, device: torch.device, compiler: BlockCompiler | None
) -> list[_Call]:
    names = {submodule: name for name, submodule in module.named_modules()}
    calls = []

    def record(block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        inputs = tree_map_only(Tensor, _as_leaf, (arguments, options))
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        calls.append(_Call(names[block], block, inputs, torch.is_grad_enabled(), autocast))

    with ExitStack() as stack:
        for block in module.repeated_blocks():
            stack.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        if compiler:
            stack.enter_context(compiler.paused())
        with saved_tensors_hooks(torch.numel, torch.empty):  # No backward pass follows, so nothing is kept for one.
            module(batch)
    return calls


def _first_fault(calls: list[_Call], device: torch.device, compiled: bool) -> str | None:
    margin = _COMPILED_MARGIN if compiled else _ATTENTION_MARGIN
    for call in calls:
        plain_call = _padded(call)
        with cast_weights(call.block, torch.float32):
            in_fp32 = plain_call._replace(inputs=tree_map_only(Tensor, _to_fp32, plain_call.inputs), autocast=None)
            exact = _run(in_fp32, device, compiled=False)
        plain_errors = _errors(_run(plain_call, device, compiled=False), exact)
        try:
            errors = _errors(_run(call, device, compiled), exact)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return _raised(error)
        for what, distance, plain in zip(_COMPARED, errors, plain_errors, strict=True):
            # Where the plain path gives NaN too, the fault is the batch's.
            if plain < torch.inf and not distance <= 2 * plain + margin:
                return f"in {call.name}, its {what} is {distance:.1%} from fp32's, and the plain path's {plain:.1%}"
    return None


def _fault_with_dropout(calls: list[_Call], device: torch.device) -> str | None:
    """Those graphs have nothing to be compared with, but they must run."""
    for call in calls:
        if any(submodule.training and _drops(submodule) for submodule in call.block.modules()):
            try:
                _run(call, device, compiled=True)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return _raised(error)
    return None


def _run(call: _Call, device: torch.device, compiled: bool) -> list[list[Tensor]]:
    """The outputs, then the gradients of the inputs and of the weights, for a random gradient of the outputs."""
    arguments, options = call.inputs
    # A cached cast of a weight would carry one call's graph into the next.
    torch.clear_autocast_cache()
    with torch.set_grad_enabled(call.grad_enabled), torch.autocast(device.type, call.autocast, bool(call.autocast)):
        if compiled:
            result = call.block.forward(*arguments, **options)
        else:
            result = type(call.block).forward(call.block, *arguments, **options)
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    inputs = [leaf for leaf in tree_leaves(call.inputs) if isinstance(leaf, Tensor) and leaf.requires_grad]
    weights = [weight for weight in call.block.parameters() if weight.requires_grad]
    if not (learning := [output for output in outputs if output.requires_grad]) or not call.grad_enabled:
        return [outputs, [], []]
    torch.manual_seed(0)
    directions = [torch.randn(output.shape, device=device).to(output.dtype) for output in learning]
    with torch.autocast(device.type, enabled=False):
        gradients = torch.autograd.grad(learning, [*inputs, *weights], directions, materialize_grads=True)
    return [[output.detach() for output in outputs], list(gradients[: len(inputs)]), list(gradients[len(inputs) :])]


def _errors(actual: list[list[Tensor]], exact: list[list[Tensor]]) -> list[float]:
    """Each group's distance from the exact one, relative to that one's norm."""
    errors = []
    for tensors, expected in zip(actual, exact, strict=True):
        differences = [tensor.float() - other for tensor, other in zip(tensors, expected, strict=True)]
        norm = float(nn.utils.get_total_norm(expected))
        errors.append(float(nn.utils.get_total_norm(differences)) / norm if norm else 0.0)
    return errors


@contextmanager
def _without_dropout(module: TrainingModule) -> Iterator[None]:
    """Compiled code draws other masks."""
    with ExitStack() as stack:
        for submodule in module.modules():
            if isinstance(submodule, StochasticDepth):  # In this way the graph stays that of training.
                stack.callback(submodule.keep_probability.copy_, submodule.keep_probability.clone())
                submodule.keep_probability.fill_(1)
            elif submodule.training and _drops(submodule):
                stack.callback(submodule.train)
                submodule.eval()
        yield


def _drops(submodule: nn.Module) -> bool:
    return submodule.p > 0 if isinstance(submodule, nn.Dropout) else bool(getattr(submodule, "drop_prob", 0))


def _is_packed(call: _Call) -> bool:
    return any(isinstance(argument, Layout) and argument.offsets is not None for argument in call.inputs[0])


def _padded(call: _Call) -> _Call:
    def is_layout(node: Any) -> bool:
        return isinstance(node, Layout)

    return call._replace(inputs=tree_map(lambda x: x.padded() if is_layout(x) else x, call.inputs, is_leaf=is_layout))


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _to_fp32(tensor: Tensor) -> Tensor:
    return _as_leaf(tensor.float()) if tensor.is_floating_point() else tensor


def _raised(error: Exception) -> str:
    return f"it raised: {first_words(error)}"
