"""Time to 88% on Fashion-MNIST from random weights, ours beside open_clip's, with the same model.

    python -m benchmarks.speed.to_accuracy                    the median of three seeds, on each side
    python -m benchmarks.speed.to_accuracy --side open_clip --steps 1000 --try lr=0.001 lr=0.002
    python -m benchmarks.speed.to_accuracy --side vlp --steps 500 --try "optim.name=adamw optim.lr=0.002"

Each run has one thread and no loader process, and is a whole schedule that is scored at its end. Lengths are tried
in rungs 25% apart, for the shortest at which two of three seeds reach the target. A run's time is that of its steps,
with loading the data and without start-up, compiling or scoring.
"""

import argparse
import json
import statistics
import sys
from functools import cache
from pathlib import Path

from benchmarks.fashion_mnist.run import packed
from benchmarks.speed.sides import HARDWARE, quietly, train_ours, train_peer

ACCURACY, TARGET, BATCH, RUNG, UNTIMED = 0.88, 1 / 3, 128, 1.25, 3
FIRST_STEPS = {"open_clip": 1000, "vlp": 625}
PEER_MODEL = {
    "embed_dim": 64,
    "vision_cfg": {"image_size": 28, "patch_size": 7, "width": 128, "layers": 4, "head_width": 32},
    # Just long enough for the longest caption, which stands in for variable-length text.
    "text_cfg": {"context_length": 12, "vocab_size": 49408, "width": 64, "heads": 2, "layers": 2},
}
# The fastest of fp32 and bf16, eager and compiled, at this size; and the best of three rates.
PEER_FLAGS = ["--lr=0.001", "--precision=fp32", "--workers=0"]
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def ours(shards, out, steps, seed, changes):
    keys = f"data.train={shards}", f"train.steps={steps}", f"seed={seed}", "train.log_every=1", *changes
    lines = train_ours(Path(__file__).with_name("fashion.yaml"), out, *keys, **ONE_THREAD)
    return out, [BATCH / line["samples_per_s"] for line in lines[UNTIMED:]]


def peer(shards, out, steps, seed, changes):
    config = out.with_name(f"{out.name}.json")
    config.write_text(json.dumps(PEER_MODEL))
    flags = *PEER_FLAGS, f"--seed={seed}", f"--warmup={steps // 10}", *(f"--{change}" for change in changes)
    uncropped = "--aug-cfg", "scale=(1,1)", "ratio=(1,1)"
    ends = train_peer(config, shards, out, steps, BATCH, *flags, *uncropped, **ONE_THREAD)
    return f"{config}:{out}/checkpoints/epoch_1.pt", [ends[n] - ends[n - 1] for n in range(UNTIMED, len(ends))]


@cache
def trial(source, work, side, steps, seed, changes=()):
    """Its top-1 on the 10,000 test images, and its seconds."""
    train, test = (packed(source, split, work) for split in ("train", "t10k"))
    out = work / f"{side}-{steps}-{seed}"
    model, seconds = (ours if side == "vlp" else peer)(train, out, steps, seed, changes)
    scored = quietly(["-m", "vlp", "eval", model, "classification", test, "--json"], out / "eval.log", **ONE_THREAD)
    top1, total = json.loads(scored)["metrics"]["top1"], statistics.mean(seconds) * steps
    print(
        f"{side:<10} {steps:>5} steps  seed {seed}  top-1 {top1:.4f}  {total:5.0f} s  {' '.join(changes)}", flush=True
    )
    return top1, total


def time_to_accuracy(source, work, side):
    """The seconds of the shortest rung that the median seed passes, and those of the rung below."""

    def attempt(rung):
        steps = round(FIRST_STEPS[side] * RUNG**rung)
        trials = [trial(source, work, side, steps, seed) for seed in (0, 1)]
        if len({top1 >= ACCURACY for top1, _ in trials}) > 1:  # Else the third seed cannot move the median across.
            trials.append(trial(source, work, side, steps, 2))
        return trials[-1][0] >= ACCURACY, statistics.median(seconds for _, seconds in trials)

    rung = 0
    while not attempt(rung)[0]:
        if (rung := rung + 1) > 6:
            sys.exit(f"{side} did not reach {ACCURACY:.0%}.")
    while attempt(rung - 1)[0]:
        rung -= 1
    return attempt(rung)[1], attempt(rung - 1)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--side", choices=FIRST_STEPS, default="vlp")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--try", dest="tries", nargs="+", help="one run of seed 0 for each set of changes")
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--work", type=Path, default="runs/fashion-mnist")
    options = parser.parse_args()
    print(HARDWARE)
    for changes in options.tries or ():
        steps = options.steps or FIRST_STEPS[options.side]
        trial(options.source, options.work, options.side, steps, 0, tuple(changes.split()))
    if not options.tries:
        (theirs, too_short), (mine, _) = (time_to_accuracy(options.source, options.work, side) for side in FIRST_STEPS)
        print(f"vlp {mine:.0f} s, open_clip {theirs:.0f} s: {mine / theirs:.2f} of its time (target {TARGET:.2f})")
        print(f"At worst, if open_clip needs barely more than its last failed rung: {mine / too_short:.2f}")
        sys.exit("Target missed." if mine / theirs > TARGET else 0)


if __name__ == "__main__":
    main()
