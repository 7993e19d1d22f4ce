"""Runs a function over a sequence of jobs in loader processes, giving the results in order."""

import os
import signal
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from data_pipelines.errors import InputError
from data_pipelines.storage.retry import give_up_soon

Job = TypeVar("Job")
Result = TypeVar("Result")


def spare_workers(device: torch.device) -> int:
    """Loader processes for each rank. On a CPU the model needs the cores itself."""
    return own_cores() // 4 if device.type == "cpu" else max(1, min(16, own_cores() - 1))


def leave_cores_to(workers: int) -> None:
    """Threads that share a core with a loader process hold up all the others at every operation."""
    torch.set_num_threads(max(1, min(torch.get_num_threads(), own_cores() - workers)))


def own_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return cores // ranks_on_this_machine()


def ranks_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def stacked(images: list[torch.Tensor]) -> torch.Tensor:
    """Of uint8. In a worker, straight into shared memory; else into numpy's huge pages, which fault less often."""
    if get_worker_info():
        return default_collate(images)
    return torch.stack(images, out=torch.from_numpy(np.empty((len(images), *images[0].shape), np.uint8)))


def map_in_workers(
    work: Callable[[Job], Result], jobs: Sequence[Job], workers: int, pin_memory: bool = False
) -> Generator[Result, None, None]:
    """With no workers, the work is done in this process as each result is asked for."""
    loader = DataLoader(
        _Jobs(work, jobs),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=min(workers, len(jobs)),
        pin_memory=pin_memory,
        worker_init_fn=_outlive_signals,
        generator=torch.Generator(),  # Its own, or starting a loader would draw from the model's random numbers.
    )
    results = iter(loader)
    try:
        for result in results:
            if isinstance(result, InputError | OSError):
                raise result
            yield result
    finally:
        del results  # Stops the workers now, even if a traceback keeps this frame alive.


class _Jobs(Dataset, Generic[Job, Result]):
    def __init__(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> None:
        self.work, self.jobs = work, jobs

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> Result | InputError | OSError:
        try:
            return self.work(self.jobs[index])
        except (InputError, OSError) as error:
            # Returned, because the DataLoader would fold a traceback into its message.
            return error


def _unchanged(result: Result) -> Result:
    return result


def _outlive_signals(_worker: int) -> None:
    """Schedulers signal the whole job. Workers must last until their parent has saved; they end with it."""
    signal.signal(signal.SIGTERM, lambda *_: give_up_soon())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
