"""The speed and accuracy of zero-shot classification on a CPU, in each precision. From the project's root:

OMP_NUM_THREADS=1 python -m benchmarks.precision --classes FOLDER [speed accuracy]
"""

import argparse
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.nn.functional import normalize
from transformers import AutoModel, AutoProcessor

import vlp

TEMPLATE, BATCH, ROUNDS = "a photo of a {}.", 32, 2
SAME_PRECISION_TARGET, OPT_IN_TARGET, MOST_TOP_1_LOST = 1.5, 2.5, 0.01


class PlainLoop:
    """transformers' model over batches of files, with the labels embedded once."""

    @torch.no_grad()
    def __init__(self, name, labels, dtype):
        self.model, self.processor = AutoModel.from_pretrained(name, dtype=dtype), AutoProcessor.from_pretrained(name)
        prompts = self.processor(text=list(map(TEMPLATE.format, labels)), padding="max_length", return_tensors="pt")
        self.labels = normalize(self.model.get_text_features(**prompts).pooler_output)

    @torch.no_grad()
    def __call__(self, files):
        pixels = self.processor(images=[Image.open(file).convert("RGB") for file in files], return_tensors="pt")
        return (self.model.get_image_features(**pixels.to(self.model.dtype)).pooler_output @ self.labels.T).argmax(1)


def speed(name, files, labels):
    """From files to labels, after a warm-up. By CPU time, with the sides taking turns; each side's best round."""
    sides = {
        "loop fp32": PlainLoop(name, labels, torch.float32),
        "loop bf16": PlainLoop(name, labels, torch.bfloat16),
    }
    for precision in ("fp32", "bf16", "int8"):
        model = vlp.load(name, device="cpu", precision=precision)
        sides[f"vlp {precision}"] = partial(model.classify, labels=labels, templates=TEMPLATE)
    for classify in sides.values():
        classify(files[:1])
    rates = defaultdict(float)
    for _ in range(ROUNDS):
        for side, classify in sides.items():
            began = time.process_time()
            classify(files[:BATCH])
            rates[side] = max(rates[side], len(files[:BATCH]) / (time.process_time() - began))
    for side, rate in rates.items():
        ratios = f"{rate / rates['loop fp32']:.2f} times the fp32 loop, {rate / rates['loop bf16']:.2f} the bf16 loop"
        print(f"{side}: {rate:.2f} images a CPU-second, {ratios}", flush=True)
    opt_in = min(rates["vlp bf16"], rates["vlp int8"])
    return (
        rates["vlp fp32"] >= SAME_PRECISION_TARGET * rates["loop fp32"] and opt_in >= OPT_IN_TARGET * rates["loop fp32"]
    )


def accuracy(name, files, labels):
    best, correct = {}, {}
    for precision in ("fp32", "bf16", "int8"):
        rows = vlp.load(name, device="cpu", precision=precision).classify(files, labels, templates=TEMPLATE, top_k=1)
        best[precision] = [row[0].label for row in rows]
        correct[precision] = sum(label == file.parent.name for label, file in zip(best[precision], files, strict=True))
        changed = sum(label != exact for label, exact in zip(best[precision], best["fp32"], strict=True))
        print(f"{precision}: top-1 {correct[precision] / len(files):.3f}; {changed} of {len(files)} differ", flush=True)
    return correct["fp32"] - min(correct.values()) <= MOST_TOP_1_LOST * len(files)


if __name__ == "__main__":
    checks = {"speed": speed, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--classes", type=Path, required=True, help="a folder of .jpg files for each class")
    options = parser.parse_args()
    photos = sorted(options.classes.glob("*/*.jpg"))
    names = sorted({photo.parent.name for photo in photos})
    missed = [name for name in checks if name in options.checks and not checks[name](options.model, photos, names)]
    sys.exit(f"Target missed: {', '.join(missed)}" if missed else 0)
