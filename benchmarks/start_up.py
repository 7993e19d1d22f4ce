"""The time of a four-step tiny run, beside that of importing torch alone.

    python -m benchmarks.start_up [--checkout OTHER]

With another checkout, ours must spend at most half as long as it does beyond torch's import.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import figures

ROOT = Path(__file__).parents[1]
ROUNDS = 7


def seconds(arguments, folder):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, *(word.format(out=out) for word in arguments)]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkout", type=Path)
    other = parser.parse_args().checkout
    train = ["-m", "vlp", "train", "tests/support/tiny.yaml", "out={out}/run"]
    sides = {"import torch": (["-c", "import torch"], ROOT), "vlp": (train, ROOT)}
    if other:
        sides["the other checkout"] = train, other
    # The sides take turns. The first round fills the caches, and is dropped.
    rounds = [{name: seconds(*side) for name, side in sides.items()} for _ in range(ROUNDS + 1)][1:]
    medians = {name: statistics.median(times[name] for times in rounds) for name in sides}
    for name, median in medians.items():
        figures.record(f"{name}, seconds", median)
    if other:
        ours, theirs = (medians[name] - medians["import torch"] for name in ("vlp", "the other checkout"))
        figures.record("time beyond torch's import, ours over the other's", ours / theirs, at_most=0.5)
    figures.exit_if_missed()


if __name__ == "__main__":
    main()
