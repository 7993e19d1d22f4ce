"""Runs a function over a sequence of jobs in loader processes, giving the results in order."""

import signal
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from data_pipelines.errors import InputError

Job = TypeVar("Job")
Result = TypeVar("Result")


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
            if isinstance(result, InputError):
                raise result
            yield result
    finally:
        del results  # Stops the workers now, even if a traceback keeps this frame alive.


class _Jobs(Dataset, Generic[Job, Result]):
    def __init__(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> None:
        self.work, self.jobs = work, jobs

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> Result | InputError:
        try:
            return self.work(self.jobs[index])
        except InputError as error:  # Returned, because the DataLoader would fold a traceback into its message.
            return error


def _unchanged(result: Result) -> Result:
    return result


def _outlive_signals(_worker: int) -> None:
    """Schedulers signal the whole job. Workers must last until their parent has saved; they end with it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
