"""Copies each step's micro-batches to a GPU in a thread and on a stream of their own, with bounded pinned memory."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import numpy as np
import torch
from torch import Tensor

from data_pipelines.streaming.batch import Batch, tensors_of
from data_pipelines.streaming.shared_memory import out_of_shared_memory

PINNED_LIMIT = 2 << 30
"""The bytes of pinned memory in which a rank's micro-batches may wait for their step."""
# ViT-B/32 on an H100 takes over 2 GB of crops a second, which one thread may not copy in time. The gain is unmeasured.
_PINNING_THREADS = 4
_MIN_BYTES_FOR_THREADS = 16 << 20


class DeviceCopier:
    """Copies batches to a GPU in the background. Make it in the training thread, whose stream uses them."""

    def __init__(self, device: torch.device, waiting: int) -> None:
        """At most `waiting` micro-batches are on the host at once."""
        self._device = device
        self._waiting = waiting
        self._copying = torch.cuda.Stream(device)
        self._computing = torch.cuda.current_stream(device)
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._closed = Event()
        self._thread = ThreadPoolExecutor(1, "loader-copy")
        self._pinning = ThreadPoolExecutor(_PINNING_THREADS, "loader-pin")

    def hold(self, batch: Batch) -> Batch:
        """A worker's batch, in the memory where it is to wait: pinned while within the limit, which saves a copy."""
        # torch rounds each block of pinned memory up to a power of two.
        size = sum(1 << (tensor.nbytes - 1).bit_length() for tensor in tensors_of(batch))
        if size * self._waiting > PINNED_LIMIT:
            return batch.map(out_of_shared_memory)
        torch.cuda.set_device(self._index)  # A new thread starts on GPU 0, and would make a context there.
        return batch.map(self._pinned)

    def send(self, step: deque[Batch]) -> Callable[[], list[Batch]]:
        """Starts the copy, which empties `step`. Call the result for the batches, ready for the current stream."""
        copy = self._thread.submit(self._copy_step, step)
        return lambda: self._receive(*copy.result())

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()
        self._pinning.shutdown()

    def _pinned(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < _MIN_BYTES_FOR_THREADS or tensor.is_pinned():
            return tensor.pin_memory()
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        # With numpy, because torch could start a team of threads in each of these.
        parts = (np.array_split(whole.numpy(), _PINNING_THREADS) for whole in (pinned, tensor))
        list(self._pinning.map(np.copyto, *parts))
        return pinned

    def _copy_step(self, step: deque[Batch]) -> tuple[list[Batch], torch.cuda.Event]:
        torch.cuda.set_device(self._index)
        batches = []
        ready = torch.cuda.Event()
        with torch.cuda.stream(self._copying):
            while step and not self._closed.is_set():
                batches.append(self._copy_micro_batch(step.popleft()))
            ready.record(self._copying)
        return batches, ready

    def _copy_micro_batch(self, batch: Batch) -> Batch:
        copied = torch.cuda.Event(blocking=True)  # Waiting for it sleeps, and leaves the core to a worker.
        moved = batch.map(lambda tensor: self._pinned(tensor).to(self._device, non_blocking=True))
        copied.record(self._copying)
        finished = moved.finish_resize().map(partial(_used_on, self._computing))
        copied.synchronize()  # Only now can the next micro-batch reuse this one's pinned memory.
        return finished

    def _receive(self, batches: list[Batch], ready: torch.cuda.Event) -> list[Batch]:
        self._computing.wait_event(ready)
        return batches


def _used_on(stream: torch.cuda.Stream, tensor: Tensor) -> Tensor:
    """Else the allocator could give its memory to the next copy while the step still reads it."""
    tensor.record_stream(stream)
    return tensor
