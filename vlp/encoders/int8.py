"""Dynamic int8 quantisation of linear layers, for inference on a CPU. It needs no calibration data.

Weights have a scale for each output channel, and activations one for each token, so no sample affects another. Both are
first rotated by a block Hadamard matrix, as in QuaRot (Ashkboos et al., 2024). That leaves their product as it was, and
spreads a transformer's few huge channels, which would otherwise take all of int8's range.
"""

from functools import cache

import torch
from torch import Tensor, nn

_BLOCK = 64
_MIN_SIDE = 256  # A narrower layer gains less than quantising its input costs.
_PEAK = 126  # One below int8's limit, which leaves room for bf16's rounding of a scale.


class Int8Linear:
    """One weight matrix in int8, packed for oneDNN."""

    def __init__(self, weight: Tensor) -> None:
        with torch.autocast("cpu", enabled=False):
            self.fingerprint = _fingerprint(weight)
            levels, scales = _quantised(weight.float())
        self._packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self._scales = scales.flatten()
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """(..., in) to (..., out), in the type of `x`."""
        levels, scales = _quantised(x.reshape(-1, x.shape[-1]))
        # Adds 128. With signed inputs, oneDNN can fall back on a kernel that is a thousand times as slow.
        unsigned = levels.view(torch.uint8).bitwise_xor_(128)
        output = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self._packed, self._scales, self._zero_points, None, 1.0, 0, x.dtype, "none", [], ""
        )
        if bias is None:
            output.mul_(scales)
        else:
            torch.addcmul(bias.to(x.dtype), output, scales, out=output)
        return output.view(*x.shape[:-1], -1)


class Int8Weights:
    """The int8 copies of a module's wide linear layers. Each is made on first use, and again if its weight changes."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._copies: dict[Tensor, Int8Linear] = {}
        self._unchecked: set[Tensor] = set()
        self._eligible: set[Tensor] = set()

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        """oneDNN's packed tensors can be neither copied nor pickled."""
        return Int8Weights, (self._module,)

    def check_again(self) -> None:
        """Has each copy compared with its weight before its next use."""
        self._eligible = {layer.weight for name, layer in self._module.named_modules() if _is_eligible(name, layer)}
        self._copies = {weight: copy for weight, copy in self._copies.items() if weight in self._eligible}
        self._unchecked = set(self._copies)

    def of(self, weight: Tensor) -> Int8Linear | None:
        if weight not in self._eligible:
            return None
        copy = self._copies.get(weight)
        if copy is None or (weight in self._unchecked and not torch.equal(copy.fingerprint, _fingerprint(weight))):
            copy = self._copies[weight] = Int8Linear(weight)
        self._unchecked.discard(weight)
        return copy


def _is_eligible(name: str, layer: nn.Module) -> bool:
    """Only layers in numbered blocks. The patch embedding alone would cost 30 times the error of all those together."""
    if not isinstance(layer, nn.Linear) or not any(part.isdigit() for part in name.split(".")):
        return False
    return layer.in_features % _BLOCK == 0 and min(layer.in_features, layer.out_features) >= _MIN_SIDE


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """(N, K) to the rotated rows' (N, K) int8 levels and (N, 1) scales."""
    rotated = (rows.reshape(-1, _BLOCK) @ _hadamard(rows.dtype)).view(rows.shape)
    peaks = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True))
    scales = (peaks / _PEAK).clamp_(min=torch.finfo(rows.dtype).tiny)
    return rotated.div_(scales).round_().to(torch.int8), scales


@cache
def _hadamard(dtype: torch.dtype) -> Tensor:
    """An orthogonal matrix whose entries are all ±1/8, which is exact in bf16."""
    matrix = torch.ones(1, 1)
    while len(matrix) < _BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix * _BLOCK**-0.5).to(dtype)


def _fingerprint(weight: Tensor) -> Tensor:
    """A projection of each row. Unlike a tensor's version counter, it also shows a write through `.data`."""
    with torch.autocast("cpu", enabled=False):
        return weight.float().mv(torch.arange(1.0, weight.shape[1] + 1).sin())
