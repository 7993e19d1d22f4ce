"""Before step 1: tries the first micro-batch, turns off the kernels that fail, and finds the size that fits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator

from data_pipelines.streaming.batch import Batch
from data_pipelines.streaming.loader import Loader
from vlp import ranks
from vlp.config.schema import Recipe
from vlp.encoders import attention
from vlp.modeling.module import GlobalBatchLossModule, TrainingModule
from vlp.train import launch
from vlp.train.engines import compiling
from vlp.train.engines.kernel_check import KernelFaults, check_kernels
from vlp.train.engines.micro_batches import AutoMicroBatch, halved, micro_batch_size, with_micro_batch_size
from vlp.train.engines.precision import as_in_training
from vlp.train.engines.sync_batch_norm import norms_to_sync
from vlp.train.gradient_cache import RunningStatistics
from vlp.train.logs.reporting import say


class DryRun:
    """Trial passes before the first step, which settle the kernels and the micro-batch size.

    All ranks must make one, before the module is sharded, and all come to the same decisions.
    """

    def __init__(
        self,
        recipe: Recipe,
        module: TrainingModule,
        loader: Loader,
        accelerator: Accelerator,
        first: int,
        largest: int | None,
    ) -> None:
        """`first` is the first step of this launch. `auto` takes no micro-batch above `largest`."""
        self._module, self._device = module.train().to(accelerator.device), accelerator.device
        self._precision, self._stage = launch.precision_of(accelerator), launch.zero_stage(accelerator)
        full_size = min(max(first, recipe.reduced_steps + 1), recipe.train.steps)
        self._steps = sorted({first, full_size}) if first <= recipe.train.steps else []
        """One of each kind that the launch will take."""
        self._auto = None
        # A CPU gives no error to recover from, and the trial would compute frozen outputs that are not kept.
        self._tries_a_pass = not (recipe.train.cache_frozen and self._device.type == "cpu")
        if recipe.train.micro_batch_size == "auto":
            with attention.padded_attention():  # The other kind is still to be checked.
                self._auto = AutoMicroBatch(recipe, module, loader, self._precision, self._stage)
            loader = with_micro_batch_size(loader, min(self._auto.estimate, largest or self._auto.estimate))
        self.loader = loader
        self.compiler = None
        if recipe.train.compile and compiling.compiles_on(self._device):
            say("Compiling the model's blocks. train.compile=false skips this.")
            self.compiler = compiling.BlockCompiler(module, norms_to_sync(recipe, module, self._device))
        self._faults = KernelFaults()
        attention.allow_packed_attention(True)
        size = self._size_that_fits()
        self.warnings = self._agree_on_faults()
        if (size := min(ranks.collect(size))) < micro_batch_size(loader):
            say(f"Micro-batches of {micro_batch_size(loader):,} ran out of memory. Going on with {size:,}.")
            self.loader = with_micro_batch_size(loader, size)

    def _size_that_fits(self) -> int:
        size = micro_batch_size(self.loader)
        while True:
            slots = with_micro_batch_size(self.loader, size).slots
            try:
                for step in self._steps:
                    self._try(step, slots)
                return micro_batch_size(with_micro_batch_size(self.loader, size))
            except torch.OutOfMemoryError:
                if not self._auto or size == 1:
                    raise
            size = halved(size)

    def _try(self, step: int, slots: list[range]) -> None:
        if self.compiler or (self._precision != "fp32" and attention.has_flash_attention(self._device)):
            # Each size has its own graphs, and so has the gradient cache's pass without gradients.
            replayed = isinstance(self._module, GlobalBatchLossModule) and len(slots) > 1
            for size in sorted(set(map(len, slots))):
                self._check(step, size, replayed)
        if self._auto and self._tries_a_pass:
            batch = self._batch(step, len(slots[0]))
            with self._as_in_training():
                self._auto.try_pass(batch)

    def _check(self, step: int, size: int, replayed: bool) -> None:
        """It can take more memory than training, and then makes do with fewer samples."""
        while True:
            try:
                batch = self._batch(step, size)
                for grad_enabled in (True, False) if replayed else (True,):
                    with self._as_in_training(), torch.set_grad_enabled(grad_enabled):
                        self._turn_off(check_kernels(self._module, batch, self.compiler))
                return
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
            size = halved(size)

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        statistics = RunningStatistics(self._module)
        try:
            with as_in_training(self._module, self._device, self._precision, self._stage):
                yield
        finally:
            statistics.restore()

    def _batch(self, step: int, size: int) -> Batch:
        return self.loader.trial_batch(step, size).map(lambda tensor: tensor.to(self._device))

    def _turn_off(self, faults: KernelFaults) -> None:
        self._faults = KernelFaults(*(earlier or new for earlier, new in zip(self._faults, faults, strict=True)))
        if faults.attention:
            attention.allow_packed_attention(False)
        if faults.compilation and self.compiler:
            self.compiler.enabled = False

    def _agree_on_faults(self) -> list[str]:
        for faults in ranks.collect(self._faults):
            self._turn_off(faults)
        warnings = []
        if self._faults.attention:
            warnings.append(
                "Turned off variable-length attention, so the run goes on more slowly, with padded attention. "
                f"On the first micro-batch, {self._faults.attention}"
            )
        if self._faults.compilation:
            warnings.append(compilation_warning(f"On the first micro-batch, {self._faults.compilation}"))
        return warnings


def compilation_warning(cause: str) -> str:
    return f"Turned off torch.compile, so the run goes on more slowly. train.compile=false skips the attempt. {cause}"
