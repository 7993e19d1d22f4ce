"""Faster kernels for inference on a CPU, swapped in for torch's own while a context is open.

A `TorchFunctionMode` does the swap, so it serves encoders from any library and changes no module: training, saving,
copying and exporting never meet it. The kernels depend on the CPU and the shapes, never on a timing, so runs repeat.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from data_pipelines.errors import InputError
from vlp.encoders.attention import working_dtype
from vlp.encoders.int8 import Int8Weights

_MIN_MULTIPLICATIONS = 2**23  # A smaller product does not repay oneDNN's cost for each call and each new shape.
_MAX_SCORES = 2**22  # Of one sequence. Past this they leave the cache, and the fused kernel wins.
_POST_OPS = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}


class CpuKernels(TorchFunctionMode):
    """Runs `linear` on oneDNN or in int8, and bf16 attention as two products, wherever no gradient is recorded."""

    def __init__(self, int8: Int8Weights | None) -> None:
        super().__init__()
        self._int8 = int8
        self._bf16_weights: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = None
        if func is linear:
            result = self.linear(*args, **kwargs or {})
        elif func is scaled_dot_product_attention:
            result = _attention(*args, **kwargs or {})
        return func(*args, **kwargs or {}) if result is None else result

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: str = "") -> Tensor | None:
        """`linear`, then the GELU of that name, if any. None where torch's own kernel should run."""
        if not _are_plain(input, weight) or weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
            return None
        dtype = working_dtype(weight)
        if self._int8 and (quantised := self._int8.of(weight)):
            output = quantised(input.to(dtype), bias)
            # The two GELUs differ by far less than int8's error, and torch's exact one is the faster.
            return nn.functional.gelu(output) if gelu else output
        if input.numel() * len(weight) < _MIN_MULTIPLICATIONS:
            return None
        if dtype == torch.bfloat16 and has_bf16() and torch.is_autocast_enabled("cpu"):
            input, weight, bias = input.to(dtype), self._in_bf16(weight), None if bias is None else bias.to(dtype)
        elif not (dtype == input.dtype == weight.dtype == torch.float32 and is_amd()):
            return None
        # Packing the weights beforehand would gain 4%, and double their memory.
        post_op, algorithm = _POST_OPS.get(gelu, ("none", ""))
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(input, weight.contiguous(), bias, post_op, [], algorithm)

    def _in_bf16(self, weight: Tensor) -> Tensor:
        """As autocast does, this keeps a parameter's copy until the context closes."""
        if not isinstance(weight, nn.Parameter):
            return weight.bfloat16()
        if weight not in self._bf16_weights:
            self._bf16_weights[weight] = weight.bfloat16()
        return self._bf16_weights[weight]


@contextmanager
def cpu_kernels(device: torch.device, int8: Int8Weights | None = None) -> Iterator[None]:
    """Turns the kernels on for this thread, on an x86 CPU. The weights must not change while it is open."""
    if int8:
        int8.check_again()
    with CpuKernels(int8) if device.type == "cpu" and has_onednn() else nullcontext():
        yield


def linear_gelu(layer: nn.Module, x: Tensor, activation: str) -> Tensor | None:
    """A linear layer and its GELU in one kernel. None outside `cpu_kernels`, or if the layer is wrapped or hooked."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or activation not in _POST_OPS:
        return None
    kernels = _get_current_function_mode()
    if not isinstance(kernels, CpuKernels) or type(layer) is not nn.Linear:
        return None
    if layer._forward_hooks or layer._forward_pre_hooks:
        return None
    return kernels.linear(x, layer.weight, layer.bias, activation)


def require_int8(device: torch.device) -> None:
    if device.type != "cpu":
        raise InputError(
            f"int8 runs only on a CPU, and the model would be on {device}. Use the precision bf16, "
            "or hide the GPU with CUDA_VISIBLE_DEVICES=''."
        )
    if not has_vnni():
        raise InputError("int8 needs an x86 CPU with VNNI instructions, and torch's oneDNN. Use the precision fp32.")


def has_onednn() -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


@cache
def is_amd() -> bool:
    """torch multiplies fp32 matrices with MKL, which keeps its fastest kernels for Intel's CPUs."""
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


@cache
def has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_vnni() -> bool:
    """Without these instructions, oneDNN's sums of int8 products can saturate."""
    return has_onednn() and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni"))


def _are_plain(*tensors: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return all(
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_nested and tensor.numel()
        for tensor in tensors
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Unmasked bf16 attention, one sequence at a time. Without AMX, torch's fused kernel takes twice as long."""
    if attn_mask is not None or dropout_p or is_causal or enable_gqa or not _are_plain(query, key, value):
        return None
    if not (query.dtype == key.dtype == value.dtype == torch.bfloat16 and is_amd() and has_bf16()):
        return None
    if query.ndim != 4 or not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return None
    sequences, heads, queries, width = query.shape
    if not _MIN_MULTIPLICATIONS // width <= heads * queries * key.shape[2] <= _MAX_SCORES:
        return None
    attended = query.new_empty(sequences, queries, heads, value.shape[3]).transpose(1, 2)
    query = query * (width**-0.5 if scale is None else scale)
    for index in range(sequences):
        attended[index] = (query[index] @ key[index].contiguous().mT).softmax(2) @ value[index]
    return attended
