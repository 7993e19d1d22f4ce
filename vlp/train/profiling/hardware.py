"""What this machine's device can do, and how much of its memory is in use."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from data_pipelines.streaming.workers import available_cores, ranks_on_this_machine
from vlp.train.profiling.stopwatch import Moment

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@cache
def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def peak_flops(device: torch.device, precision: str) -> float:
    """Peak FLOP/s in a large matrix product, for MFU. Measured, so that it is known for any device."""
    side = 8192 if device.type == "cuda" else 640
    matrix = torch.randn(side, side, device=device).to(DTYPES[precision])
    moments = [Moment(device)]
    for _ in range(6):
        torch.mm(matrix, matrix)
        moments.append(Moment(device))
    moments[-1].wait()
    return 2 * side**3 / min(end.seconds_since(start) for start, end in pairwise(moments))


@contextmanager
def using_all_cores() -> Iterator[None]:
    """Lets torch use all of this rank's cores. Launchers give it one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads, available_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def keep_freed_memory() -> None:
    """Stops glibc from returning a small model's memory after each step, only to fault it in again in the next.

    It keeps up to twice the size of the largest block that was ever freed, among those under 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def peak_memory(device: torch.device) -> int:
    """In bytes, of this process since it started."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory(device: torch.device) -> int:
    """The bytes that this rank may still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit) - ranks_on_this_machine() * psutil.Process().memory_info().rss)
    # Half: malloc holds on to freed blocks, and a process that runs out is killed, with no error to recover from.
    return free // 2 // ranks_on_this_machine()
