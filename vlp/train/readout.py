"""A step's numbers, summed over the ranks and carried to the host without making it wait."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vlp import ranks


class Readout:
    def __init__(self, step: int, on_device: Mapping[str, Tensor], on_host: Mapping[str, float]) -> None:
        self.step = step
        self._names = [*on_device, *on_host]
        measured = torch.stack([value.double().reshape(()) for value in on_device.values()])
        counted = torch.tensor(list(on_host.values()), dtype=torch.float64, pin_memory=measured.is_cuda)
        sums = ranks.add_up(torch.cat([measured, counted.to(measured.device, non_blocking=True)]))
        self._sums = sums.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if measured.is_cuda else None

    def wait(self) -> dict[str, float]:
        """The step's one wait for the device. Called after the next step is queued, it leaves the GPU no gap."""
        if self._arrived:
            self._arrived.synchronize()
        return dict(zip(self._names, self._sums.tolist(), strict=True))
