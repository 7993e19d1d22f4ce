"""The engine under DeepSpeed ZeRO 1, 2 and 3. All that we know of DeepSpeed's insides is here and in zero_muon.py."""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from deepspeed import utils
from deepspeed.comm import comm
from deepspeed.runtime.zero import GatheredParameters, stage3
from deepspeed.utils.z3_leaf_module import set_z3_leaf_module
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from data_pipelines.errors import InputError
from vlp import ranks
from vlp.modeling.module import ExactScalar
from vlp.train.engines.engine import Engine, TensorSlice
from vlp.train.engines.zero_muon import ShardedMuon
from vlp.train.optim.optimiser import start_state
from vlp.train.profiling.hardware import using_all_cores
from vlp.train.profiling.stopwatch import Stopwatch

# torch's notices of what DeepSpeed will have to change. Our users can do nothing about them.
warnings.filterwarnings("ignore", r".*(all_gather_into_tensor|reduce_scatter_tensor)", FutureWarning)
warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context", UserWarning)


class ZeroEngine(Engine):
    """An `Engine` whose optimiser state, gradients and weights DeepSpeed shards, according to the ZeRO stage."""

    adamw = torch.optim.AdamW  # DeepSpeed warns of any subclass.
    forward: Any

    def prepare(self, passes: int) -> None:
        config = self.accelerator.state.deepspeed_plugin.deepspeed_config
        if owned := {"optimizer", "scheduler"} & set(config):
            raise InputError(f"Remove `{min(owned)}` from the DeepSpeed configuration: the recipe's `optim` sets it.")
        if any(
            config["zero_optimization"].get(f"offload_{part}", {}).get("device") == "nvme"
            for part in ("optimizer", "param")
        ):
            raise InputError("vlp cannot checkpoint state that is offloaded to NVMe. Offload to `cpu` instead.")
        in_fp32 = config.get("data_types", {}).get("grad_accum_dtype") in ("fp32", "float32", "float", "torch.float32")
        if in_fp32 and config["bf16"].get("enabled") and config["zero_optimization"].get("stage") == 1:
            # DeepSpeed would use another optimiser, whose state we do not know.
            raise InputError("vlp cannot add up bf16 gradients in fp32 under ZeRO-1. Use stage 2.")
        config.update(
            train_micro_batch_size_per_gpu=1,  # Used for DeepSpeed's own counters alone.
            train_batch_size="auto",
            gradient_accumulation_steps=passes,
            gradient_clipping=self.settings.clip_norm,  # If missing, it would mean 1.
            zero_force_ds_cpu_optimizer=False,  # torch's fused AdamW runs on a CPU too, and needs no compiler.
        )
        self.accelerator.gradient_accumulation_steps = passes
        # Ten million elements to a bucket, not DeepSpeed's 500 million: gigabytes, and nothing sent until the end.
        config["zero_optimization"].setdefault("reduce_bucket_size", 10_000_000)
        # DeepSpeed's own timer would wait for the GPU before and after every pass.
        config.setdefault("timers", {"throughput": {"enabled": False}})
        # Compiled kernels need each weight to start at a multiple of 16 bytes.
        config["zero_optimization"].setdefault("parameter_alignment", True)
        self._offloads = config["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu"
        if config["zero_optimization"].get("stage") == 3:
            if ranks.count() == 1:
                _put_odd_sizes_last(self.optimiser)
            for block in self.module.repeated_blocks():
                set_z3_leaf_module(block, True)  # Gathered whole, so that no hook lies inside a compiled graph.
                block.forward = partial(_without_saving_weights, list(block.parameters()), block.forward)
        exact = {name: weight.detach().clone() for name, weight in self.trainable.items()}
        with _gradients_reduced_by_weight():
            self.forward, _ = self.accelerator.prepare(self.module, self.optimiser)
        self._scalars = [module for module in self.module.modules() if isinstance(module, ExactScalar)]
        self._dtype = next(self.module.parameters()).dtype
        if self._dtype != torch.float32:  # DeepSpeed made its fp32 masters from weights that it had already rounded.
            for name, master in self.held(None).items():
                master.values.copy_(exact[name].flatten()[master.start : master.stop])
            self._keep_scalars_exact()
            for module in self.module.modules():
                if getattr(module, "track_running_stats", False):
                    module.forward = partial(_with_fp32_batch_norm, module.forward)
        if self._dtype == torch.float16:  # Else it raises after 17 skipped steps, before the trainer can say why.
            self.forward.optimizer.loss_scaler.raise_error_at_min_scale = False
        self._start_state()
        if self.settings.name == "muon":
            ShardedMuon(self.optimiser, self.forward.optimizer, self.exchange, self.accelerator.device)
        if isinstance(backend := comm.cdb, _TimedBackend):  # An earlier run in this process left it.
            backend = backend.untimed
        comm.cdb = _TimedBackend(backend, self.exchange)

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()  # DeepSpeed counts the passes itself.

    def backward(self, loss: Tensor, last: bool) -> None:
        self.forward.backward(loss, scale_wrt_gas=False)
        if not last:
            self.forward.step()  # Only counts the pass.

    def step(self) -> Tensor:
        # The GPU waits for an offloaded optimiser, and the loader's workers for the GPU, so their cores are free.
        with using_all_cores() if self._offloads else nullcontext():
            self.forward.step()
        if self._dtype != torch.float32:
            self._keep_scalars_exact()
        norm = self.forward.get_global_grad_norm() if self.forward.was_step_applied() else torch.inf
        return torch.as_tensor(norm, device=self.accelerator.device)

    def held(self, state: str | None) -> dict[str, TensorSlice]:
        slices = {name: self._partition(weight, state) for name, weight in self.trainable.items()}
        return {name: piece for name, piece in slices.items() if piece and piece.values.numel()}

    def to_save(self, state: str | None) -> dict[str, TensorSlice]:
        return self.held(state)

    @property
    def loss_scale(self) -> float | None:
        return float(self.forward.optimizer.loss_scale) if self._dtype == torch.float16 else None

    def set_loss_scale(self, scale: float) -> None:
        self.forward.optimizer.loss_scaler.cur_scale = scale

    def _start_state(self) -> None:
        """ZeRO's optimiser steps flat partitions. Left to itself, it links their state to one group's weights only."""
        zero = self.forward.optimizer
        if self.forward.zero_optimization_stage() == 3:
            start_state(self.optimiser, zero.fp32_partitioned_groups_flat, self.settings)
        else:
            start_state(self.optimiser, zero.single_partition_of_fp32_groups, self.settings)
            zero._lazy_init_hp_params_optimizer_state()

    def _gathered(self) -> AbstractContextManager[object]:
        return GatheredParameters(list(self.module.parameters()))

    def _full_tensor(self, weight: nn.Parameter, state: str | None) -> Tensor:
        if state is None:
            return utils.safe_get_full_fp32_param(weight)
        return utils.safe_get_full_optimizer_state(weight, state)

    def _partition(self, weight: Any, state: str | None) -> TensorSlice | None:
        if state == "exp_avg_sq" and weight in self.under_muon:
            return None
        if hasattr(weight, "ds_tensor"):  # Stage 3 gives each rank an equal part of every weight, padded at the end.
            # Its public getter would copy offloaded state to the GPU.
            values, _ = self.forward.optimizer._get_fp32_opt_state_partition(weight, False, state)
            start = ranks.index() * weight.ds_tensor.numel()
            return TensorSlice(start, values.detach()[: max(0, weight.ds_numel - start)])
        if (fragment := weight._hp_mapping) is None:  # Stages 1 and 2 cut a whole group of weights, end to end.
            return None
        return TensorSlice(fragment.lp_fragment_address.start, fragment.get_hp_fragment(state).detach())

    def _keep_scalars_exact(self) -> None:
        for scalar in self._scalars:
            master = self._full_tensor(scalar.weight, None).detach()
            scalar.rounding = master - master.to(self._dtype).float()


def _put_odd_sizes_last(optimiser: torch.optim.Optimizer) -> None:
    """On one rank ZeRO-3 gathers nothing: weights stay in one flat buffer, where an odd size misaligns the next."""
    groups = [
        {**group, "params": [weight for weight in group["params"] if (weight.numel() % 8 > 0) == odd]}
        for odd in (False, True)
        for group in optimiser.param_groups
    ]
    optimiser.param_groups = [group for group in groups if group["params"]]


@contextmanager
def _gradients_reduced_by_weight() -> Iterator[None]:
    """ZeRO-3 would reduce a whole block's when its input has a gradient: too early if that input needs none."""
    is_in_leaf = stage3.z3_leaf_parameter
    stage3.z3_leaf_parameter = lambda _: False
    try:
        yield
    finally:
        stage3.z3_leaf_parameter = is_in_leaf


def _without_saving_weights(weights: list[Tensor], forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Autograd saves views of weights, which would outlive ZeRO-3's release. Here they are made again when needed."""
    with _torchs_own_linear():
        if not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True):
            return forward(*inputs, **options)  # Activation checkpointing has hooks of its own, and saves nothing.
        spans = [(weight, range(weight.data_ptr(), weight.data_ptr() + weight.nbytes)) for weight in weights]
        with saved_tensors_hooks(partial(_pack, spans), operator.call):
            return forward(*inputs, **options)


@contextmanager
def _torchs_own_linear() -> Iterator[None]:
    """ZeRO-3 replaces `linear` with a function that saves no weights. On a GPU, torch 2.11 cannot compile that one."""
    replacement, nn.functional.linear = nn.functional.linear, torch._C._nn.linear
    try:
        yield
    finally:
        nn.functional.linear = replacement


@torch.compiler.disable  # After a graph break it would be traced, and an address cannot be.
def _pack(spans: list[tuple[Tensor, range]], tensor: Tensor) -> Callable[[], Tensor]:
    address = tensor.data_ptr()
    for weight, span in spans:
        if address in span:
            return partial(_view_of, weight, tensor.shape, tensor.stride(), (address - span.start) // weight.itemsize)
    return tensor.detach().detach


def _view_of(weight: Tensor, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
    return weight.data.as_strided(shape, strides, int(weight.storage_offset()) + offset)


class _TimedBackend:
    """Times DeepSpeed's collectives, and its waits for those that it left running."""

    def __init__(self, untimed: Any, stopwatch: Stopwatch) -> None:
        self.untimed, self._stopwatch = untimed, stopwatch

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.untimed, name)
        if not name.startswith(("all_", "reduce", "broadcast", "wait")):
            return attribute
        return update_wrapper(partial(self._timed, attribute), attribute)  # DeepSpeed's profiler reads its name.

    def _timed(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._stopwatch.running():
            result = collective(*arguments, **options)
        return _TimedBackend(result, self._stopwatch) if isinstance(result, torch.distributed.Work) else result


class _Fp32BatchNorm(TorchFunctionMode):
    """DeepSpeed casts a BatchNorm's weights but not its statistics, and the kernels want both in one type."""

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is nn.functional.batch_norm:
            arguments = arguments[0], *map(_to_fp32, arguments[1:])
            options = {name: _to_fp32(value) for name, value in options.items()}
        return function(*arguments, **options or {})


def _to_fp32(value: object) -> object:
    return value.float() if isinstance(value, Tensor) else value


def _with_fp32_batch_norm(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with _Fp32BatchNorm():
        return forward(x)
