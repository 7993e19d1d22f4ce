"""A step's numbers, summed over the ranks and carried to the host without making it wait."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vlp import ranks
from vlp.train.profiling.stopwatch import Moment, Stopwatch


class Readout:
    """One step's metrics, all-reduced and on their way from the device to the host."""

    def __init__(
        self,
        step: int,
        began: Moment,
        exchange: Stopwatch,
        on_device: Mapping[str, Tensor],
        on_host: Mapping[str, float],
    ) -> None:
        """The step `began` when its data was there. `exchange` has timed its waits for the other ranks."""
        self.step, self.began = step, began
        self._names = [*on_device, *on_host]
        measured = torch.stack([value.double().reshape(()) for value in on_device.values()])
        counted = torch.tensor(list(on_host.values()), dtype=torch.float64, pin_memory=measured.is_cuda)
        sums = torch.cat([measured, counted.to(measured.device, non_blocking=True)])
        with exchange.running():
            ranks.add_up(sums)
        self.exchanges = exchange.take()
        self._sums = sums.to("cpu", non_blocking=True)
        self.end = Moment(measured.device)

    def wait(self) -> dict[str, float]:
        """The step's one wait for the device. Called after the next step is queued, it leaves the GPU no gap."""
        self.end.wait()
        return dict(zip(self._names, self._sums.tolist(), strict=True))
