"""SyncBatchNorm: BatchNorm whose statistics are those of all the ranks' micro-batches together.

torch's replaces the layers, and refuses a CPU. This one leaves the layers as they are, so timm's keep their activations
and stored models their layout, and it runs the same operations on any device. It has never run on several GPUs.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from vlp import ranks
from vlp.config.schema import Recipe
from vlp.encoders.tower import batch_norms
from vlp.modeling.module import TrainingModule
from vlp.train.engines.engine import Engine
from vlp.train.profiling.stopwatch import Stopwatch


def norms_to_sync(recipe: Recipe, module: TrainingModule, device: torch.device) -> list[nn.Module]:
    """The unfrozen BatchNorm layers, if this launch is to synchronise them. It puts `module` in training mode."""
    wanted = device.type == "cuda" if recipe.train.sync_batch_norm == "auto" else recipe.train.sync_batch_norm
    if not wanted or ranks.count() == 1:
        return []
    in_the_loss = set(batch_norms(module.objectives))  # Ranks may call those unequally often, once for each tile.
    return [norm for norm in batch_norms(module.train()) if norm.training and norm not in in_the_loss]


def sync_norms(norms: Iterable[nn.Module], engine: Engine) -> None:
    """From now on, all ranks must run these layers together. So it follows the passes that a rank makes alone."""
    for norm in norms:
        norm.forward = partial(_synced_forward, norm, norm.forward, engine)


def _synced_forward(norm: nn.Module, forward: Callable[..., Any], engine: Engine, *inputs: Any) -> Any:
    if not norm.training:
        return forward(*inputs)
    with _SyncedStatistics(engine.exchange, engine.in_padding_pass):
        return forward(*inputs)


class _SyncedStatistics(TorchFunctionMode):
    """Takes over the call to `batch_norm` that every kind of BatchNorm layer makes."""

    def __init__(self, exchange: Stopwatch, is_padding: bool) -> None:
        """A rank in a padding pass joins the collectives, but its sample does not count."""
        super().__init__()
        self._exchange, self._is_padding = exchange, is_padding

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        return (self._batch_norm if function is nn.functional.batch_norm else function)(*arguments, **options or {})

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        if not training:
            return nn.functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
        with torch.no_grad():
            mean, variance, count = _global_statistics(x[:0] if self._is_padding else x, self._exchange)
            if running_mean is not None and running_var is not None:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
        # ZeRO casts the weights to half precision, and the kernel wants them in the type of the statistics.
        weight, bias = (None if tensor is None else tensor.to(mean.dtype) for tensor in (weight, bias))
        return _Normalisation.apply(x, weight, bias, mean, variance, count, eps, self._exchange, self._is_padding)


def _global_statistics(x: Tensor, exchange: Stopwatch) -> tuple[Tensor, Tensor, Tensor]:
    """Over every rank's (B, C, ...), of any B: the (C,) mean and biased variance, and the values in a channel."""
    dtype, channels = torch.promote_types(x.dtype, torch.float32), x.shape[1]
    # In float64, because the variance comes back as a small difference of large sums.
    sums = torch.zeros(3, channels, dtype=torch.float64, device=x.device)
    if x.numel():
        variance, mean = (moment.double() for moment in torch.var_mean(x.to(dtype), _reduced(x), correction=0))
        sums = torch.stack([mean, variance + mean**2, torch.ones_like(mean)]) * (x.numel() // channels)
    with exchange.running():
        total, squares, count = ranks.add_up(sums)
    mean = total / count
    return mean.to(dtype), (squares / count - mean**2).clamp(min=0).to(dtype), count.to(dtype)


def _reduced(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


class _Normalisation(torch.autograd.Function):
    """Normalises by the global statistics. Its gradient includes what a sample does, through them, to other ranks."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
        exchange: Stopwatch,
        is_padding: bool,
    ) -> Tensor:
        inverse_std = (variance + eps).rsqrt()
        # Not the weight itself, which ZeRO-3 releases.
        context.save_for_backward(x, mean, inverse_std, inverse_std if weight is None else inverse_std * weight, count)
        context.exchange, context.is_padding = exchange, is_padding
        return nn.functional.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *by_channel = context.saved_tensors
        mean, inverse_std, scale, count = (values.view(-1, *[1] * (x.ndim - 2)) for values in by_channel)
        normalised = (x - mean).mul_(inverse_std)
        # These two are this rank's parts. The engine adds them up, as it does for every weight.
        for_weight, for_bias = (gradient * normalised).sum(_reduced(x)), gradient.sum(_reduced(x), dtype=mean.dtype)
        x_learns, weight_learns, bias_learns = context.needs_input_grad[:3]
        for_x = None
        if x_learns:
            sums = torch.stack([for_weight, for_bias])
            with context.exchange.running():
                ranks.add_up(sums)
            if context.is_padding:  # It had no part in the statistics.
                sums.zero_()
            slope, offset = sums.view(2, *mean.shape) / count
            for_x = normalised.mul_(slope).add_(offset).sub_(gradient).mul_(-scale).to(x.dtype)
        return for_x, for_weight if weight_learns else None, for_bias if bias_learns else None, *[None] * 6
