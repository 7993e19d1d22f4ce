"""The GPU's tuned path on a CPU: packed attention through the stand-in kernel, and compiled blocks."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch

from tests.support.cpu_varlen import packed_attention_on_cpu
from vlp.train.trainer import Trainer


@dataclass
class Counts:
    graphs: int = 0
    graphs_after_step: list = field(default_factory=list)
    graph_runs: int = 0
    kernel_calls: dict = field(default_factory=dict)

    @property
    def graph_breaks(self):
        return list(torch._dynamo.utils.counters["graph_break"])


@contextmanager
def tuned_path_on_cpu(backend="eager"):
    """`backend` is dynamo's, by name or as a function. Yields what is counted."""
    counts, queue_step = Counts(), Trainer._queue_step

    def counting_backend(graph, inputs):
        counts.graphs += 1
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)

        def run(*arguments):
            counts.graph_runs += 1
            return compiled(*arguments)

        return run

    def counted_step(*arguments):
        readout = queue_step(*arguments)
        counts.graphs_after_step.append(counts.graphs)
        return readout

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with (
        packed_attention_on_cpu() as counts.kernel_calls,
        mock.patch("vlp.train.engines.compiling.compiles_on", return_value=True),
        mock.patch("vlp.encoders.vision.vit._is_on_host", return_value=False),
        mock.patch("torch.compile", partial(torch.compile, backend=counting_backend)),
        mock.patch.object(Trainer, "_queue_step", counted_step),
    ):
        counts.kernel_calls.update(forward=0, backward=0)
        yield counts
