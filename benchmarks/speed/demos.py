"""Each family's demo in bf16, with and without ZeRO, and whether the tuned path's loss follows the plain one's.

    python -m benchmarks.speed.demos [--steps 300]

The plain path is fp32, not compiled, with padded attention. Losses are compared as means over 50 steps.
"""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.speed.sides import HARDWARE, train_ours
from vlp.train.recipe_files import shipped_recipes

WINDOW, TOLERANCE = 50, 0.05
ZERO = ["--num_processes=1", "--use_deepspeed", "--zero_stage=2"]


def curve(recipe, out, steps, precision, launch=None):
    train = (
        f"train={{steps: {steps}, log_every: 1, eval_every: 0, precision: {precision}, compile: {precision == 'bf16'}}}"
    )
    losses = [line["loss"] for line in train_ours(recipe, out, train, "optim.warmup=0.1", launch=launch)]
    return [statistics.mean(losses[start : start + WINDOW]) for start in range(0, steps, WINDOW)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--work", type=Path, default="runs/speed")
    options, worst = parser.parse_args(), 0
    print(HARDWARE)
    for recipe in (name for name in shipped_recipes() if name.startswith("demo")):
        plain = curve(recipe, options.work / recipe, options.steps, "fp32")
        for name, launch in (("bf16", None), ("bf16 under ZeRO-2", ZERO)):
            tuned = curve(recipe, options.work / recipe, options.steps, "bf16", launch)
            gap = max(abs(one / other - 1) for one, other in zip(tuned, plain, strict=True))
            print(
                f"{recipe}, {name}: loss {tuned[0]:.3f} to {tuned[-1]:.3f}, at most {gap:.1%} from the plain path's",
                flush=True,
            )
            worst = max(worst, gap)
    sys.exit("Target missed." if worst > TOLERANCE else 0)


if __name__ == "__main__":
    main()
