"""Counts the steps that each grounding model needs to reach an acc50 of 0.6 on unseen scenes.

    python -m benchmarks.grounding.decoders [NAME ...] [--jobs 2]

All have the towers, width, data and batches of plain.yaml. A run has one thread, and stops at its goal. The
recommended decoder and MDETR's go on to 0.7, at several rates. Finished runs in --work are not repeated.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PLAIN = Path(__file__).with_name("plain.yaml")
PHRASE = ["model.head.scoring=phrase", "loss.token=10"]
BOXES = ["model.head={anchors: boxes, refine: true}"]
DEFORMABLE = [*BOXES, "model.head={deformable: true, encoder_layers: 1}"]
TWO_STAGE = [*DEFORMABLE, "model.head.anchors=selected"]
SIZE = "width: 64, heads: 4, hidden: 128, dropout: 0, encoder_layers: 2, decoder_layers: 2, strides: [8]"
MODELS = {
    "recommended": [*TWO_STAGE, *PHRASE, "model.head.denoising=4"],
    "mdetr": [],
    "conditional": ["model.head.anchors=conditional"],
    "points": ["model.head={anchors: points, refine: true, queries: 30}"],
    "boxes": BOXES,
    "phrase": [*BOXES, *PHRASE],
    "denoising": [*BOXES, "model.head={denoising: 4, denoising_negatives: false}"],
    "deformable": [*DEFORMABLE, "model.head.strides=[8, 16]"],
    "two-stage": TWO_STAGE,
    **{kind: [f"model.head={{kind: {kind}, {SIZE}}}"] for kind in ("transvg", "vgtr", "reftr")},
    "owl": [
        "model.head={kind: owl}",
        "model.image={kind: vit, patch_size: 8, width: 64, layers: 3, heads: 4, mlp_ratio: 2}",
        "loss.token=10",
    ],
}
TUNED_RATES = {"recommended": (0.001, 0.002, 0.004, 0.0005), "mdetr": (0.001, 0.002, 0.0005)}
USUAL_RATE = 0.001


def curve(out):
    """Each evaluation's (step, acc50)."""
    path = out / "metrics.jsonl"
    rows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return [(row["step"], value) for row in rows for key, value in row.items() if key.endswith("/acc50")]


def steps_to(target, points):
    return min((step for step, score in points if score >= target), default=math.inf)


def is_decided(name, points, to_beat):
    return any(score >= (0.7 if name in TUNED_RATES else 0.6) or step >= to_beat for step, score in points)


def run(name, rate, to_beat, work):
    out = work / f"{name}-{rate}"
    if not (out / "finished").exists():
        shutil.rmtree(out, ignore_errors=True)
        command = [sys.executable, "-m", "vlp.train", PLAIN, *MODELS[name], f"optim.lr={rate}", f"out={out}"]
        one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
        with (work / f"{out.name}.log").open("w") as log, subprocess.Popen(command, env=one_thread, stderr=log) as job:
            while job.poll() is None and not is_decided(name, curve(out), to_beat):
                time.sleep(1)
            if job.poll():
                raise RuntimeError(f"The run failed. See {log.name}.")
            job.kill()
        (out / "finished").touch()
    points = curve(out)
    reached = f"0.6 at step {steps_to(0.6, points)}, 0.7 at step {steps_to(0.7, points)}"
    print(f"RESULT {name}, rate {rate}: {reached}; best {max(score for _, score in points):.3f}", flush=True)
    return points


def tuned(name, work):
    """The evaluations at all its rates."""
    points = []
    for rate in TUNED_RATES.get(name, [USUAL_RATE]):
        points += run(name, rate, steps_to(0.7, points), work)
    return points


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--work", type=Path, default="runs/grounding-decoders")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        curves = dict(zip(options.names, pool.map(lambda name: tuned(name, options.work), options.names), strict=True))
    missed = [name for name, points in curves.items() if steps_to(0.6, points) == math.inf]
    if curves.keys() >= TUNED_RATES.keys():
        plain = min(steps_to(0.7, curves["mdetr"]), max(curves["mdetr"])[0])
        missed += ["a third of MDETR's steps"] * (3 * steps_to(0.7, curves["recommended"]) > plain)
    sys.exit(f"Target missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
