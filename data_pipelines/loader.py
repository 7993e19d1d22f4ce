"""Feeds one rank: its micro-batches of each step, decoded in workers and copied while the last step computes."""

import gc
import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice, pairwise

import torch
from torch import Tensor

from data_pipelines.batch import AnyBatch, Batcher, RivalBatcher
from data_pipelines.errors import InputError
from data_pipelines.stream import Stream
from data_pipelines.workers import map_in_workers


def micro_batch_slots(batch_size: int, rank: int, ranks: int, micro_batch_size: int | None) -> list[range]:
    """The slots of the global batch that a rank takes, cut into forward passes."""
    own = range(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
    passes = math.ceil(len(own) / (micro_batch_size or len(own)))
    # Of even size: BatchNorm cannot work on a last pass of one sample.
    cuts = [math.ceil(n * len(own) / passes) for n in range(passes + 1)]
    return [own[start:stop] for start, stop in pairwise(cuts)]


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """A full collection writes to every object, and so would copy all the pages that forked workers share."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@dataclass(frozen=True)
class Loader:
    stream: Stream
    batcher: Batcher
    slots: list[range]
    workers: int
    device: torch.device
    early_batcher: Batcher | None = None
    early_steps: int = 0
    """So many steps take their batches from `early_batcher`."""
    failures: list[InputError | OSError] = field(default_factory=list)
    """Gets the error that ends the data, two steps before the first one that it prevents."""

    def steps(self, first: int, last: int) -> Generator[list[AnyBatch], None, None]:
        """The micro-batches of steps `first` to `last`, inclusive, on the device."""
        per_step, on_gpu = len(self.slots), self.device.type == "cuda"
        jobs = range(first * per_step, (last + 1) * per_step)
        batches = map_in_workers(self._micro_batch, jobs, self.workers, pin_memory=on_gpu)
        with _frozen_heap(), closing(batches):
            steps = self._read_ahead(list(islice(batches, per_step)) for _ in range(first, last + 1))
            yield from self._copy_aside(steps) if on_gpu else steps

    def _read_ahead(self, steps: Iterator[list[AnyBatch]]) -> Iterator[list[AnyBatch]]:
        """Two steps' notice lets the ranks agree to save, without a wait of their own in every step."""
        ahead = deque(islice(steps, 2))
        try:
            for step in steps:
                ahead.append(step)
                yield ahead.popleft()
        except (InputError, OSError) as error:
            self.failures.append(error)
        yield from ahead
        if self.failures:
            raise self.failures[0]

    def _micro_batch(self, job: int) -> AnyBatch:
        step, index = divmod(job, len(self.slots))
        return self.read(step, self.slots[index])

    def read(self, step: int, own: range) -> AnyBatch:
        """Some slots of a step's global batch, in this process and on the CPU."""
        batcher = self.early_batcher if self.early_batcher and step <= self.early_steps else self.batcher
        examples, replaced = self.stream.read(step, own, batcher.prepare)
        if not isinstance(batcher, RivalBatcher):
            return batcher.collate(examples, replaced)
        size, start = self.stream.batch_size, own.stop
        stop = start + min(batcher.rivals, size - 1)
        # Past the end of the global batch, the slots go on from its start.
        around = filter(None, (range(start, min(stop, size)), range(stop - size)))
        following = [one for slots in around for one in self.stream.read(step, slots, batcher.glance)[0]]
        return batcher.collate(examples, replaced, following)

    def _copy_aside(self, steps: Iterator[list[AnyBatch]]) -> Iterator[list[AnyBatch]]:
        """The host runs a step ahead of the GPU, so a copy on a second stream overlaps the step before it."""
        copying, computing = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)

        def copy(tensor: Tensor) -> Tensor:
            moved = tensor.to(self.device, non_blocking=True)
            moved.record_stream(computing)
            return moved

        for batches in steps:
            with torch.cuda.stream(copying):
                moved = [batch.map(copy) for batch in batches]
            computing.wait_stream(copying)
            yield moved
