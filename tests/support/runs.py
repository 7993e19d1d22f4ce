"""Tiny training runs, in this process or under a real launcher."""

import json
import math
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file

from vlp import ranks
from vlp.config.recipe import load_recipe
from vlp.config.recipe_files import LAUNCH_FOLDER
from vlp.families.contrastive.model import DualEncoder
from vlp.train import entry

ROOT = Path(__file__).parents[2]
TINY = str(Path(__file__).with_name("tiny.yaml"))
GROUNDING = str(Path(__file__).with_name("tiny-grounding.yaml"))
SIGMOID = ("model.score=sigmoid", "model.bias=-3", "model.image.pool=attention", "model.text.causal=false")
CONVOLUTIONAL = "model.image={kind: timm, name: test_efficientnet}"
BERT = (
    "model.text={kind: transformers, config: "
    "{model_type: bert, hidden_size: 16, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 32}}"
)
WITHOUT_HUB = {"lit": (CONVOLUTIONAL, BERT)}
"""Towers for the recipes that read the Hub as they load."""
_TIME_FRACTIONS = (f"{part}_{name}" for part in ("data", "compute", "communication") for name in ("fraction", "share"))
THROUGHPUT = ("samples_per_s", "tflops", "mfu", "peak_memory_gb", *_TIME_FRACTIONS)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def tiny(*overrides, recipe=TINY):
    return load_recipe(recipe, overrides)


def train(out, *overrides, recipe=TINY):
    entry.train(tiny(f"out={out}", *overrides, recipe=recipe))
    assert "could not be drawn" not in (Path(out) / "report.html").read_text()  # A run goes on without its pictures.
    return Path(out)


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def column(run, name):
    return [line[name] for line in metrics(run)]


def weights(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first if first[name].numel())


def preset(name):
    return ["--config_file", str(LAUNCH_FOLDER / "accelerate" / f"{name}.yaml")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(*flags, processes=2, port=None, forks=False):
    """`forks` starts it sooner. Tests of how a launch starts, takes signals or ends go without."""
    module = "tests.support.forking_launcher" if forks else "accelerate.commands.launch"
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port or free_port())]
    return [sys.executable, "-m", module, "--num_processes", str(processes), *address, *flags]


def start(command, **options):
    environment = {
        **os.environ,
        **LOOPBACK,
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment, **options}
    return subprocess.Popen([*map(str, command)], text=True, **options)


def finish(process, status=0, seconds=900):
    """Returns standard output and standard error."""
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.terminate()
    if process.returncode != status:
        print(errors, file=sys.stderr)
    assert process.returncode == status
    return output, errors


@contextmanager
def infinite_loss_at(*steps):
    """On the last rank alone, and with a gradient that is finite. Steps count from the start of the launch."""
    calls, batch_loss = count(1), DualEncoder.batch_loss

    def broken(*arguments):
        added = math.inf if next(calls) in steps and ranks.index() == ranks.count() - 1 else 0
        return {name: term + added for name, term in batch_loss(*arguments).items()}

    with mock.patch.object(DualEncoder, "batch_loss", broken):
        yield
