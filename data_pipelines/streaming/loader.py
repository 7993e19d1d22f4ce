"""Feeds one rank: its micro-batches of each step, decoded in workers and copied while the last step computes."""

import gc
import math
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from threading import Event

import torch

from data_pipelines.errors import InputError, first_words
from data_pipelines.streaming.batch import (
    Batch,
    Collator,
    LookaheadCollator,
    at_step,
    deferring_resize,
    tensors_of,
)
from data_pipelines.streaming.device_copy import DeviceCopier
from data_pipelines.streaming.read_ahead import ReadAhead, size_caches
from data_pipelines.streaming.shared_memory import free_shared_memory, out_of_shared_memory
from data_pipelines.streaming.stream import Stream
from data_pipelines.streaming.workers import PREFETCH, map_in_workers, ranks_on_this_machine, results_in_flight
from data_pipelines.transforms.crops import MAX_GROWTH, check_resize_on

HostStep = deque[Batch]
Sender = Callable[[HostStep], Callable[[], list[Batch]]]
"""Starts a step on its way to the device, and gives a function that waits for it."""

_NOTICE_STEPS = 2
_STEPS_ON_HOST = _NOTICE_STEPS + 1  # And the one that is being read.
_PROBED_SAMPLES = 8
_SIZE_MARGIN = 1.1  # For texts that are longer than the probed ones.
_NICENESS_BESIDE_A_GPU = 10  # The GPU idles whenever a worker takes the core of a thread that feeds it.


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
    """The data loader of one rank: it yields the micro-batches of each step, on the device."""

    stream: Stream
    collator: Collator
    slots: list[range]
    workers: int
    device: torch.device
    early_collator: Collator | None = None
    early_steps: int = 0
    """So many steps take their batches from `early_collator`."""
    first_step: int = 1
    """That of this launch."""
    failures: list[Exception] = field(default_factory=list)
    """Gets the error that ends the data, two steps before the first one that it prevents."""
    resize_on_device: bool | None = None
    """By default, on a GPU. The pixels are the same either way."""
    shared_memory: float = field(default_factory=free_shared_memory)
    """The free bytes of /dev/shm, taken early: another rank's workers may be filling it when this one's start."""
    is_trial: bool = False
    """Whether every batch has the largest shapes of any step, as a measurement of memory needs."""

    def __post_init__(self) -> None:
        machine_slots = sum(map(len, self.slots)) * ranks_on_this_machine()
        size_caches(self.stream, machine_slots, self.workers * PREFETCH / len(self.slots))

    def steps(self, first: int, last: int) -> Generator[list[Batch], None, None]:
        """The micro-batches of steps `first` to `last`, inclusive, on the device. Close it to stop the workers.

        Raises InputError at once if the workers would overfill /dev/shm.
        """
        reader, prefetch = self._plan(first, last)
        return reader._feed(first, last, prefetch)

    def with_deferred_resize(self) -> "Loader":
        """One whose `read` does only the workers' part, and leaves the rest to `finish_resize`."""
        return replace(
            self, collator=deferring_resize(self.collator), early_collator=deferring_resize(self.early_collator)
        )

    def _plan(self, first: int, last: int) -> tuple["Loader", int]:
        """The loader that the workers are to run, and their prefetch: the fastest that /dev/shm has room for."""
        deferring = self.with_deferred_resize()
        defers = deferring.collator is not self.collator and self._device_resizes()
        reader, growth = (deferring, MAX_GROWTH) if defers else (self, 1.0)
        if not self.workers or first > last:
            return reader, PREFETCH
        size = self._micro_batch_bytes(first)
        jobs = (last - first + 1) * len(self.slots)

        def needed(prefetch: int) -> float:
            return size * min(results_in_flight(self.workers, prefetch), jobs * ranks_on_this_machine())

        for prefetch in (PREFETCH, 1):
            if growth * needed(prefetch) <= self.shared_memory:
                return reader, prefetch
        if needed(1) <= self.shared_memory:  # Resized images are smaller than their crops.
            return self, 1
        raise InputError(self._too_little_shared_memory(least=needed(1), ample=growth * needed(PREFETCH)))

    def _device_resizes(self) -> bool:
        wanted = self.device.type == "cuda" if self.resize_on_device is None else self.resize_on_device
        if not wanted:
            return False
        try:
            check_resize_on(self.device)
        except RuntimeError as error:
            warnings.warn(
                f"The workers resize the images, since {self.device} cannot: {first_words(error)}", stacklevel=1
            )
            return False
        return True

    def _micro_batch_bytes(self, first: int) -> float:
        """Of the largest from this step on, estimated from a few samples."""
        probed = self.slots[0][:_PROBED_SAMPLES]
        trial = replace(self, is_trial=True)
        phases = [trial, replace(trial, early_steps=0)] if first <= self.early_steps else [trial]
        size = max(sum(tensor.nbytes for tensor in tensors_of(phase.read(first, probed))) for phase in phases)
        return _SIZE_MARGIN * size / len(probed) * max(map(len, self.slots))

    def _too_little_shared_memory(self, least: float, ample: float) -> str:
        ranks = ranks_on_this_machine()
        gigabytes = math.ceil(ample / 2**30)
        on_ranks = f" on each of {ranks} ranks" if ranks > 1 else ""
        return (
            f"/dev/shm has {self.shared_memory / 2**20:,.0f} MiB free, and the loader needs at least "
            f"{math.ceil(least / 2**20):,} MiB there: data.workers={self.workers}{on_ranks}, with micro-batches of "
            f"{len(self.slots[0]):,} samples. Start Docker with --shm-size={gigabytes}g or --ipc=host. On Kubernetes, "
            "mount an emptyDir with `medium: Memory` at /dev/shm. Or lower data.workers (0 needs none) or "
            "train.micro_batch_size."
        )

    def _feed(self, first: int, last: int, prefetch: int) -> Generator[list[Batch], None, None]:
        per_step = len(self.slots)
        cancelled = Event()
        jobs = range(first * per_step, (last + 1) * per_step)
        with _frozen_heap(), ExitStack() as stack:
            hold: Callable[[Batch], Batch] = _hold_on_cpu
            send: Sender = _send_to_cpu
            niceness = 0
            if self.device.type == "cuda":
                copier = stack.enter_context(closing(DeviceCopier(self.device, _STEPS_ON_HOST * per_step)))
                hold, send, niceness = copier.hold, copier.send, _NICENESS_BESIDE_A_GPU
            ahead = stack.enter_context(closing(ReadAhead(self.stream, last)))
            work = partial(self._micro_batch, ahead)
            batches = map_in_workers(work, jobs, self.workers, prefetch, cancelled, niceness)
            stack.enter_context(closing(batches))
            steps = (deque(map(hold, islice(batches, per_step))) for _ in range(first, last + 1))
            # Without workers a thread would do the decoding, and share the tokenizer with evaluation.
            if self.workers:
                steps = stack.enter_context(closing(_read_in_thread(steps, cancelled)))
            yield from self._with_notice(steps, send)

    def _with_notice(self, steps: Iterator[HostStep], send: Sender) -> Iterator[list[Batch]]:
        """Gives step n once n + 2 has been read and n + 1 is on its way to the device.

        Two steps' notice lets the ranks agree to save, without a wait of their own in every step.
        """
        ahead = deque(islice(steps, _NOTICE_STEPS))
        failure = None
        receive = send(ahead.popleft()) if ahead else None
        while receive:
            batches = receive()
            try:
                ahead.extend(islice(steps, 1))
            except Exception as error:
                failure = error
                self.failures.append(error)
            receive = send(ahead.popleft()) if ahead else None
            yield batches
        if failure:
            raise failure

    def _micro_batch(self, ahead: ReadAhead, job: int) -> Batch:
        step, index = divmod(job, len(self.slots))
        for slots in (self.slots[index], *self._following(self._collator_of(step), self.slots[index])):
            ahead.before(step, slots)
        return self.read(step, self.slots[index])

    def trial_batch(self, step: int, size: int) -> Batch:
        """Like a micro-batch of that step, for a measurement or a check.

        It is the same on every rank, unless shards are fetched whole: then it is made of this rank's first samples.
        """
        if not self.stream.fetched_whole():
            return replace(self, is_trial=True).read(step, range(size))
        start = min(self.slots[0].start, self.stream.batch_size - size)
        loader = replace(self, is_trial=True, early_steps=self.first_step if step <= self.early_steps else 0)
        return loader.read(self.first_step, range(start, start + size))

    def read(self, step: int, local_slots: range) -> Batch:
        """Some slots of a step's global batch, in this process and on the CPU."""
        collator = self._collator_of(step)
        examples, replaced = self.stream.read(step, local_slots, collator.prepare)
        if not isinstance(collator, LookaheadCollator):
            return collator.collate(examples, replaced)
        around = self._following(collator, local_slots)
        following = [example for slots in around for example in self.stream.read(step, slots, collator.peek)[0]]
        return collator.collate(examples, replaced, following)

    def _collator_of(self, step: int) -> Collator:
        collator = self.early_collator if self.early_collator and step <= self.early_steps else self.collator
        return collator if self.is_trial else at_step(collator, step)

    def _following(self, collator: Collator, local_slots: range) -> list[range]:
        """The slots that a collator peeks at. Past the end of the global batch, they go on from its start."""
        if not isinstance(collator, LookaheadCollator):
            return []
        size, start = self.stream.batch_size, local_slots.stop
        stop = start + min(collator.lookahead, size - 1)
        return [slots for slots in (range(start, min(stop, size)), range(stop - size)) if slots]


def _read_in_thread(steps: Iterator[HostStep], cancelled: Event) -> Generator[HostStep, None, None]:
    """Drains the workers a whole step ahead. Left alone, they would stop after `prefetch` micro-batches each."""
    step = next(steps, None)  # In the caller's thread, because this forks the workers.
    with ThreadPoolExecutor(1, "loader-read") as thread:
        try:
            while step is not None:
                following = thread.submit(lambda: next(steps, None))
                yield step
                step = following.result()
        finally:
            cancelled.set()


def _hold_on_cpu(batch: Batch) -> Batch:
    return batch.map(out_of_shared_memory)


def _send_to_cpu(step: HostStep) -> Callable[[], list[Batch]]:
    return lambda: [batch.finish_resize() for batch in step]
