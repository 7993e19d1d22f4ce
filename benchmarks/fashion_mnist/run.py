"""Packs Fashion-MNIST, trains each recipe in this folder from nothing on two ranks under ZeRO-2, and scores it.

    apt install dataset-fashion-mnist
    python benchmarks/fashion_mnist/run.py [clip siglip align]

The score is top-1 from text prompts on the 10,000 test images.
"""

import argparse
import gzip
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

TARGETS = {"clip": 0.88, "siglip": 0.85, "align": 0.85}
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
VLP = [sys.executable, "-m", "vlp"]


def packed(source, split, work, count=None):
    folders, shards = work / f"{split}-images", work / f"{split}-shards"
    if not (shards / "vlp-shards.json").exists():
        images, labels = (
            gzip.decompress((source / f"{split}-{part}-ubyte.gz").read_bytes())
            for part in ("images-idx3", "labels-idx1")
        )
        for name in CLASSES:
            (folders / name).mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[:count]):
            Image.fromarray(pixels).save(folders / CLASSES[labels[8 + number]] / f"{number}.png")
        subprocess.run([*VLP, "pack", folders, shards], check=True)
    return shards


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=list(TARGETS))
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--work", type=Path, default="runs/fashion-mnist")
    options = parser.parse_args()
    train, test = (packed(options.source, split, options.work) for split in ("train", "t10k"))
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--use_deepspeed",
        "--zero_stage=2",
        "--num_processes=2",
    ]
    missed = []
    for name in options.recipes:
        out, began = options.work / name, time.perf_counter()
        shutil.rmtree(out, ignore_errors=True)
        recipe = Path(__file__).with_name(f"{name}.yaml")
        subprocess.run([*launch, "-m", "vlp.train", recipe, f"data.train={train}", f"out={out}"], check=True)
        seconds = time.perf_counter() - began
        scored = subprocess.run(
            [*VLP, "eval", out, "classification", test, "--json"], stdout=subprocess.PIPE, check=True
        )
        top1 = json.loads(scored.stdout)["metrics"]["top1"]
        print(f"RESULT {name}: top-1 {top1:.4f} (target {TARGETS[name]}) after {seconds:.0f} s of training", flush=True)
        missed += [name] * (top1 < TARGETS[name])
    sys.exit(f"Target missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
