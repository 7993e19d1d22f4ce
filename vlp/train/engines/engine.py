"""Backward passes and optimiser steps in one process or under DDP, and the interface that ZeRO's engine shares."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.autograd import Variable
from torch.optim import AdamW

from vlp import ranks
from vlp.config.schema import OptimSettings
from vlp.modeling.module import TrainingModule
from vlp.train.optim.optimiser import EagerAdamW, build_optimiser, start_state
from vlp.train.profiling.stopwatch import Stopwatch


class TensorSlice(NamedTuple):
    """The elements of a flattened tensor from `start` on. `values` shares their memory."""

    start: int
    values: Tensor

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()


class Engine:
    """Runs a module's backward passes and optimiser steps, in one process or under DDP."""

    adamw: type[AdamW] = EagerAdamW

    def __init__(self, accelerator: Accelerator, module: TrainingModule, settings: OptimSettings) -> None:
        self.accelerator = accelerator
        self.module = module
        self.settings = settings
        self.optimiser = build_optimiser(module, settings, self.adamw)
        groups = self.optimiser.param_groups
        self.under_muon = {weight for group in groups if group["muon"] for weight in group["params"]}
        """These have no second moment."""
        self.forward: nn.Module = module
        self.exchange = Stopwatch(accelerator.device)
        """Runs while the device waits for other ranks."""
        self.in_padding_pass = False
        """Whether this rank's current pass runs only to keep it in step with the others."""
        weights = dict(module.named_parameters())
        self.trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self.shapes = {name: weight.shape for name, weight in self.trainable.items()}  # ZeRO-3 empties the weights.
        # Kept aside, because ZeRO has no fp32 master of them.
        self._frozen = {name: weight.detach().cpu() for name, weight in weights.items() if not weight.requires_grad}

    def prepare(self, passes: int) -> None:
        """`passes` is the number of backward passes in a step."""
        # To place the module itself, accelerate would import torch's DTensor and SymPy.
        self.forward = self.accelerator.prepare_model(self.module.to(self.accelerator.device), device_placement=False)
        start_state(self.optimiser, self.trainable.values(), self.settings)

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        """Surrounds a forward and backward pass. Ranks average their gradients in the last one."""
        return nullcontext() if last else self.accelerator.no_sync(self.forward)

    def backward(self, loss: Tensor, last: bool) -> None:
        scaler = self.accelerator.scaler
        if last and ranks.count() > 1:
            # Queued first, so it runs when the last gradient is computed, just before DDP waits for its buckets.
            loss.register_hook(lambda _: Variable._execution_engine.queue_callback(self.exchange.start))
        (scaler.scale(loss) if scaler else loss).backward()
        self.exchange.stop()

    def step(self) -> Tensor:
        """Returns the gradient's norm before clipping. If that is not finite, the weights have not moved."""
        if scaler := self.accelerator.scaler:
            scaler.unscale_(self.optimiser)
        norm = nn.utils.get_total_norm([weight.grad for weight in self.module.parameters() if weight.grad is not None])
        # The fused kernel divides by `grad_scale` and skips on `found_inf`, so neither needs a wait or its own pass.
        clip_divisor = ((norm + 1e-6) / self.settings.clip_norm).clamp(min=1) if self.settings.clip_norm else None
        vars(self.optimiser).update(grad_scale=clip_divisor, found_inf=(~norm.isfinite()).float())
        self.optimiser.step()
        self.optimiser.zero_grad()
        if scaler:
            scaler.update()
        return norm

    def weights(self, state: str | None = None, everywhere: bool = False) -> dict[str, Tensor]:
        """Each trainable parameter, unsharded, or the optimiser's `state` for it, in fp32 on the CPU.

        All ranks must call this. Only the first gets the tensors, unless `everywhere`.
        """
        wanted = everywhere or ranks.is_first()
        tensors = {}
        for name, weight in self.trainable.items():
            full_tensor = self._full_tensor(weight, state)
            if wanted:
                tensors[name] = full_tensor.detach().to("cpu", torch.float32, copy=True)
        return tensors

    def buffers(self) -> dict[str, Tensor]:
        """The frozen weights and the first rank's running statistics, on every rank's CPU."""
        saved = self.module.state_dict().keys()
        local = {name: buffer.clone() for name, buffer in self.module.named_buffers() if name in saved}
        shared = {name: ranks.copy_from_first(buffer).cpu() for name, buffer in local.items()}
        return self._frozen | {
            name: buffer.float() if buffer.is_floating_point() else buffer for name, buffer in shared.items()
        }

    @contextmanager
    def full_weights(self) -> Iterator[dict[str, Tensor]]:
        """The unsharded weights, and the first rank's running statistics, on the device. All ranks must enter this."""
        norms = {
            name: layer for name, layer in self.module.named_modules() if getattr(layer, "track_running_stats", False)
        }
        with self.exchange.running():
            statistics = {
                name: ranks.copy_from_first(buffer.clone())
                for prefix, norm in norms.items()
                for name, buffer in norm.named_buffers(prefix)
                if norm.training
            }
        with self._gathered():
            yield dict(self.module.named_parameters()) | statistics

    def held(self, state: str | None) -> dict[str, TensorSlice]:
        """What this rank holds of each fp32 weight, or of the optimiser's `state` for it. It uses no collective."""
        tensors = {name: self._full_tensor(weight, state).detach() for name, weight in self.trainable.items()}
        return {name: TensorSlice(0, tensor) for name, tensor in tensors.items() if tensor.numel()}

    def to_save(self, state: str | None) -> dict[str, TensorSlice]:
        """The flat slices of `held` that this rank saves. Under DDP all ranks hold the same, so they divide it."""
        held, slices, offset = self.held(state), {}, 0
        local = ranks.local_range(sum(whole.stop for whole in held.values()))
        for name, whole in held.items():
            start, stop = max(0, local.start - offset), min(whole.stop, local.stop - offset)
            if start < stop:
                slices[name] = TensorSlice(start, whole.values.reshape(-1)[start:stop])
            offset += whole.stop
        return slices

    def set_updates(self, updates: int) -> None:
        """The count behind Adam's bias correction."""
        for state in self.optimiser.state.values():
            state["step"].fill_(updates)

    @property
    def loss_scale(self) -> float | None:
        """Of fp16 training."""
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else None

    def set_loss_scale(self, scale: float) -> None:
        scaler = self.accelerator.scaler
        scaler.load_state_dict({**scaler.state_dict(), "scale": scale})

    def _gathered(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _full_tensor(self, weight: nn.Parameter, state: str | None) -> Tensor:
        return weight if state is None else self.optimiser.state[weight][state]
