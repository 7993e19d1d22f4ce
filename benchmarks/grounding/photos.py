"""Grounding on real photos: OWL-ViT as published, OWL-ViT fine-tuned, and mdetr-r50 fitted to 16 images.

    python -m benchmarks.grounding.photos --train TRAIN/instances.json --val VAL/instances.json [owl fit]

Both are COCO instances files, with an `images` folder beside them. bf16 is for a processor that has it.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

VLP = [sys.executable, "-m", "vlp"]
OWL = ["train.steps=150", "train.batch_size=4", "data.held_out=0"]
FIT = [
    "model.preprocess={size: 224, resize: squash}",
    "model.head.dropout=0",
    "data.augment={crop_area: 1, flip: false, min_scale: 1}",
    "train={steps: 400, batch_size: 8}",
    "optim={lr: 0.0002, image_lr_scale: 0, text_lr_scale: 0, ema: 0, warmup: 0.05}",
]


def scores(model, data):
    scored = subprocess.run([*VLP, "eval", model, "detection", data, "--json"], stdout=subprocess.PIPE, check=True)
    metrics = json.loads(scored.stdout)["metrics"]
    print(f"RESULT {model} on {data}: {metrics}", flush=True)
    return metrics


def trained(recipe, data, overrides, options):
    out, began = options.work / recipe, time.perf_counter()
    shutil.rmtree(out, ignore_errors=True)
    settings = [f"data.train={data}", f"out={out}", f"train.precision={options.precision}", "data.workers=0"]
    subprocess.run([*VLP, "train", recipe, *settings, *overrides], check=True)
    print(f"RESULT {recipe} trained in {time.perf_counter() - began:.0f} s", flush=True)
    return out


def first_images(source, count, folder):
    content = json.loads(source.read_text())
    images = content["images"][:count]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for image in images:
        shutil.copy(source.parent / "images" / image["file_name"], folder / "images")
    annotations = [one for one in content["annotations"] if one["image_id"] in {image["id"] for image in images}]
    (folder / "instances.json").write_text(json.dumps({**content, "images": images, "annotations": annotations}))
    return folder / "instances.json"


def owl(options):
    before = scores("google/owlvit-base-patch32", options.val)
    return scores(trained("owlvit", options.train, OWL, options), options.val)["ap"] > before["ap"]


def fit(options):
    few = first_images(options.train, 16, options.work / "few")
    return scores(trained("mdetr-r50", few, FIT, options), few)["ap50"] > 0.8


def main():
    checks = {"owl": owl, "fit": fit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--val", type=Path, required=True)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--work", type=Path, default="runs/grounding-photos")
    options = parser.parse_args()
    missed = [name for name in options.checks if not checks[name](options)]
    sys.exit(f"Target missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
