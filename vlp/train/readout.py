"""A step's numbers, summed over the ranks and carried to the host without making it wait."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from vlp import ranks


class Moment:
    """When the device finishes the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Call `wait` first."""
        if earlier._event and self._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._clock - earlier._clock


class Readout:
    def __init__(self, step: int, on_device: Mapping[str, Tensor], on_host: Mapping[str, float]) -> None:
        self.step = step
        self._names = [*on_device, *on_host]
        measured = torch.stack([value.double().reshape(()) for value in on_device.values()])
        counted = torch.tensor(list(on_host.values()), dtype=torch.float64, pin_memory=measured.is_cuda)
        sums = ranks.add_up(torch.cat([measured, counted.to(measured.device, non_blocking=True)]))
        self._sums = sums.to("cpu", non_blocking=True)
        self.end = Moment(measured.device)

    def wait(self) -> dict[str, float]:
        """The step's one wait for the device. Called after the next step is queued, it leaves the GPU no gap."""
        self.end.wait()
        return dict(zip(self._names, self._sums.tolist(), strict=True))
