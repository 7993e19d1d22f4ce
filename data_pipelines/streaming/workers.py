"""Runs a function over a sequence of jobs in loader processes, giving the results in order."""

import os
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import takewhile
from threading import Event
from typing import TypeVar

import numpy as np
import torch

from data_pipelines.streaming.shared_memory import Parcel, free_shared_memory
from data_pipelines.streaming.worker_pool import WorkerPool, is_worker

Job = TypeVar("Job")
Result = TypeVar("Result")

PREFETCH = 2


def spare_workers(device: torch.device) -> int:
    """Loader processes for each rank. On a CPU the model needs the cores itself."""
    return available_cores() // 4 if device.type == "cpu" else max(1, min(16, available_cores() - 1))


def leave_cores_to(workers: int) -> None:
    """Threads that share a core with a loader process hold up all the others at every operation."""
    torch.set_num_threads(max(1, min(torch.get_num_threads(), available_cores() - workers)))


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks_on_this_machine())


def ranks_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def empty_bytes(count: int) -> torch.Tensor:
    """(count,) uint8. In a worker, in shared memory; else in numpy's huge pages, which fault less often."""
    if is_worker():
        return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(count))
    return torch.from_numpy(np.empty(count, np.uint8))


def stacked(images: list[torch.Tensor]) -> torch.Tensor:
    """`torch.stack` of N uint8 tensors of one shape, to (N, ...), in the memory that `empty_bytes` gives."""
    return torch.stack(images, out=empty_bytes(len(images) * images[0].numel()).view(len(images), *images[0].shape))


def results_in_flight(workers: int, prefetch: int) -> int:
    """The most that are in shared memory at once on this machine: the workers', and one that each rank is reading."""
    return (workers * prefetch + 1) * ranks_on_this_machine()


def map_in_workers(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    workers: int,
    prefetch: int = PREFETCH,
    cancelled: Event | None = None,
    niceness: int = 0,
) -> Generator[Result, None, None]:
    """With no workers, the work is done in this process as each result is asked for.

    Each worker runs `prefetch` jobs ahead. Another thread can set `cancelled` to end the results early.
    Raises WorkerLost at the first job of a worker that has died.
    """
    cancelled = cancelled or Event()
    if not (workers := min(workers, len(jobs))):
        yield from map(work, takewhile(lambda _: not cancelled.is_set(), jobs))
        return
    room = free_shared_memory() / results_in_flight(workers, prefetch)
    writers = workers * ranks_on_this_machine()
    ahead = workers * prefetch
    with WorkerPool(partial(_parcel, work, jobs, room, writers), workers, niceness) as pool:
        for number in range(min(ahead, len(jobs))):
            pool.submit(number)
        for number in range(len(jobs)):
            if (parcel := pool.result(number, cancelled)) is None:
                return
            if number + ahead < len(jobs):
                pool.submit(number + ahead)
            yield parcel.open()
            del parcel  # Frees its shared memory while the next one is awaited.


def _parcel(work: Callable[[Job], Result], jobs: Sequence[Job], room: float, writers: int, number: int) -> Parcel:
    """It may take `room` bytes of shared memory, which `writers` processes fill at once."""
    result = work(jobs[number])
    # Asked again, because the parent may be keeping earlier results, or another program may have taken the room.
    return Parcel.of(result, room=min(room, free_shared_memory() / writers))
