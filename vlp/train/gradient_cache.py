"""GradCache (Gao et al., 2021): the gradient of a loss over the global batch, from micro-batches on many ranks.

All micro-batches are embedded, the loss gives a gradient for each embedding, and each micro-batch is run again to
carry its part of that gradient to the weights. The last one keeps its graph, so a single one is run only once.
Teachers and frozen encoders are not run again.
A loss that is a sum over samples needs none of that: only its count is shared first.
The ranks' parts may be uneven. One with fewer samples than passes ends with a padding pass, which has no weight.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import TypeVar

import torch
from torch import Tensor

from data_pipelines.hashing import stable_hash
from data_pipelines.streaming.batch import Batch
from vlp import ranks
from vlp.modeling.frozen_outputs import FrozenOutputs
from vlp.modeling.module import STATISTIC, GlobalBatchLossModule, Outputs, PerSampleLossModule, TrainingModule
from vlp.modeling.objectives import ADDED_TERM, OBJECTIVE_WEIGHT
from vlp.train.engines.engine import Engine
from vlp.train.profiling.stopwatch import Stopwatch

T = TypeVar("T")

_TILE_CELLS, _MIN_TILE_ROWS = 2**24, 128


def accumulate_gradient(
    engine: Engine, batches: Sequence[Batch], seed: int, batch_size: int | None = None
) -> dict[str, Tensor]:
    """Leaves the gradient with the engine. Returns metrics, such as the loss, that add up over the ranks.

    `batch_size` is that of the global batch. Without it, all ranks must have the same number of samples.
    """
    batch_size = batch_size or ranks.count() * sum(len(batch.keys) for batch in batches)

    def forward(index: int) -> Outputs:
        _seed_dropout(stable_hash(seed, ranks.index(), index), engine.accelerator.device)
        engine.in_padding_pass = index >= len(without_padding(batches, batch_size))
        return engine.forward(batches[index])

    statistics, module = RunningStatistics(engine.module), engine.module
    try:
        if isinstance(module, PerSampleLossModule):
            metrics, global_outputs = _accumulate_per_sample(engine, module, forward, batches, batch_size)
            statistics.note()
        else:
            assert isinstance(module, GlobalBatchLossModule)
            metrics, global_outputs = _accumulate_with_cache(
                engine, module, forward, len(batches) - 1, statistics, batch_size
            )
    except torch.OutOfMemoryError:
        statistics.roll_back()  # The step may be tried again.
        raise
    statistics.restore()
    module.update_buffers(global_outputs)
    learned_scalars = {
        name: weight
        for name, weight in global_outputs.items()
        if name.startswith(OBJECTIVE_WEIGHT) and weight.numel() == 1
    }
    return metrics | {
        name: value / ranks.count() for name, value in (module.metrics(global_outputs) | learned_scalars).items()
    }


def without_padding(passes: Sequence[T], batch_size: int) -> Sequence[T]:
    """A rank has a padding pass only after one pass for each of its samples."""
    return passes[: len(ranks.local_range(batch_size))]


def _accumulate_per_sample(
    engine: Engine,
    module: PerSampleLossModule,
    forward: Callable[[int], Outputs],
    batches: Sequence[Batch],
    batch_size: int,
) -> tuple[Outputs, Outputs]:
    """Plain gradient accumulation. Returns the metrics, and the global statistics with the objectives' weights."""
    metrics, statistics, weights = dict[str, Tensor](), dict[str, Tensor](), dict[str, Tensor]()
    real_passes = len(without_padding(batches, batch_size))
    local_count = torch.stack([module.count(batch) for batch in batches])[:real_passes].sum(0)
    with engine.exchange.running():
        count = ranks.add_up(local_count).clamp(min=1)
    for index in range(len(batches)):
        with engine.accumulating(last := index == len(batches) - 1):
            outputs = dict(forward(index))
            weights = {
                OBJECTIVE_WEIGHT + name: weight for name, weight in _pop_prefixed(outputs, OBJECTIVE_WEIGHT).items()
            }
            if index >= real_passes:
                outputs = {name: 0 * value for name, value in outputs.items()}
            for name, value in _pop_prefixed(outputs, STATISTIC).items():
                statistics[name] = value.detach() + statistics.get(name, 0)
            added = {name: total / batch_size for name, total in _pop_prefixed(outputs, ADDED_TERM).items()}
            means = torch.stack(list(outputs.values())) / count
            loss, terms = sum(added.values(), means.sum()), dict(zip(outputs, means, strict=True)) | added
            engine.backward(loss * _nan_unless_finite(loss) * ranks.count(), last)
        logged = {"loss": loss} | {f"loss/{name}": term for name, term in terms.items()}
        metrics = {name: term.detach() + metrics.get(name, 0) for name, term in logged.items()}
    with engine.exchange.running():
        return metrics, {name: ranks.add_up(total) for name, total in statistics.items()} | weights


def _pop_prefixed(outputs: Outputs, prefix: str) -> Outputs:
    """Removes the outputs with this prefix, and gives them without it."""
    return {name.removeprefix(prefix): outputs.pop(name) for name in list(outputs) if name.startswith(prefix)}


def _accumulate_with_cache(
    engine: Engine,
    module: GlobalBatchLossModule,
    forward: Callable[[int], Outputs],
    replays: int,
    statistics: "RunningStatistics",
    batch_size: int,
) -> tuple[Outputs, Outputs]:
    """GradCache, which runs the first `replays` micro-batches twice. Returns the metrics and the global outputs."""

    def replayable(index: int) -> Outputs:
        with frozen[index].reusing():
            return forward(index)

    def backward(outputs: Outputs, index: int, last: bool) -> None:
        # Engines average over the ranks, but each rank's gradient is a part of one sum.
        surrogate = sum(((outputs[name] * parts[index]).sum() for name, parts in gradients.items()), torch.zeros(()))
        engine.backward(surrogate * ranks.count(), last)

    frozen = [FrozenOutputs(engine.accelerator.device) for _ in range(replays)]
    with torch.no_grad():
        cached = [replayable(index) for index in range(replays)]
    with engine.accumulating(last=not replays):
        live = forward(replays)
        statistics.note()
        terms, global_outputs, gradients = _output_gradients(module, [*cached, live], batch_size, engine.exchange)
        backward(live, replays, last=not replays)
    for index in range(replays):
        with engine.accumulating(last=index == replays - 1):
            backward(replayable(index), index, last=index == replays - 1)
    logged_terms = {f"loss/{name}": term for name, term in terms.items()} if len(terms) > 1 else {}
    return {"loss": reduce(add, terms.values()), **logged_terms}, global_outputs


class RunningStatistics:
    """Saves and restores BatchNorm's buffers, so that a replayed or non-finite batch does not update them."""

    def __init__(self, module: TrainingModule) -> None:
        norms = (submodule for submodule in module.modules() if getattr(submodule, "track_running_stats", False))
        self._buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._start = self._saved = self._flattened() if self._buffers else None

    def note(self) -> None:
        """Saves the current statistics for `restore`, if they are finite."""
        if self._saved is not None:
            now = self._flattened()
            self._saved = torch.where(now.isfinite().all(), now, self._saved)

    def restore(self) -> None:
        if self._saved is not None:
            flat = [buffer.view(-1) for buffer in self._buffers]
            torch._foreach_copy_(flat, self._saved.split([len(buffer) for buffer in flat]))

    def roll_back(self) -> None:
        """Restores those of the start, whatever was noted since."""
        self._saved = self._start
        self.restore()

    def _flattened(self) -> Tensor:
        return torch.cat([buffer.view(-1).float() for buffer in self._buffers])


def _output_gradients(
    module: GlobalBatchLossModule, parts: list[Outputs], batch_size: int, exchange: Stopwatch
) -> tuple[Outputs, Outputs, dict[str, Sequence[Tensor]]]:
    """This rank's part of each loss term, all ranks' outputs, and the gradients for its own micro-batches' outputs."""
    weights = {name: output.detach() for name, output in parts[-1].items() if name.startswith(OBJECTIVE_WEIGHT)}
    per_sample = [name for name in parts[-1] if name not in weights]
    differentiable = [name for name, output in parts[-1].items() if output.requires_grad]
    sizes = [len(part[per_sample[0]]) for part in parts]
    real_sizes = without_padding(sizes, batch_size)
    local = {name: torch.cat([part[name].detach() for part in parts])[: sum(real_sizes)] for name in per_sample}
    with exchange.running():
        gathered = {name: ranks.concatenate(rows, batch_size) for name, rows in local.items()} | weights
    terms, gradients = tiled_gradients(
        module, gathered, differentiable, ranks.local_range(len(gathered[per_sample[0]]))
    )
    by_part: dict[str, Sequence[Tensor]] = {}
    with exchange.running():
        for name, gradient in zip(differentiable, gradients, strict=True):
            if name in weights:  # Every micro-batch gives the same copy, and the last one carries its gradient.
                by_part[name] = [*(torch.zeros_like(gradient) for _ in parts[1:]), gradient]
            else:
                padding = [torch.zeros_like(part[name]) for part in parts[len(real_sizes) :]]
                local_gradient = ranks.reduce_scatter(gradient)
                by_part[name] = [*(local_gradient.split(list(real_sizes)) if real_sizes else ()), *padding]
    return terms, gathered, by_part


def tiled_gradients(
    module: GlobalBatchLossModule, outputs: Outputs, differentiable: Sequence[str], rows: range
) -> tuple[Outputs, list[Tensor]]:
    """The part of each loss term that falls to `rows`, and the loss's gradient for each output that needs one.

    A few rows meet the whole batch at a time, and are done with before the next. So the (N, N) scores never exist.
    """
    if not rows:  # A rank without samples must still know the terms' names.
        terms, gradients = tiled_gradients(module, outputs, differentiable, range(1))
        return {name: torch.zeros_like(term) for name, term in terms.items()}, list(map(torch.zeros_like, gradients))
    inputs = {name: outputs[name].detach().requires_grad_() for name in differentiable}
    height, sums = tile_height(len(next(iter(outputs.values())))), dict[str, Tensor]()
    for start in rows[::height]:
        terms = module.loss_terms(outputs | inputs, slice(start, min(start + height, rows.stop)))
        loss = reduce(add, terms.values())
        (loss * _nan_unless_finite(loss)).backward()
        sums = {name: term.detach() + sums[name] if sums else term.detach() for name, term in terms.items()}
    return sums, [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in inputs.values()]


def tile_height(batch_size: int) -> int:
    return max(_MIN_TILE_ROWS, _TILE_CELLS // batch_size)


def _nan_unless_finite(loss: Tensor) -> Tensor:
    """1, or NaN if the loss is not finite. That reaches every rank's gradient, so that all of them skip the step."""
    return 1 + 0 * loss.detach()


def _seed_dropout(seed: int, device: torch.device) -> None:
    """Seeding each pass makes a replay draw the same masks, and leaves no random state to checkpoint."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
