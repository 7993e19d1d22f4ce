"""Trains mdetr-masks-fast's mask head and phrase scores on a frozen DETR, and scores it on other COCO photos.

    OMP_NUM_THREADS=1 python -m benchmarks.masks.coco TRAIN.json VAL.json

Both files have COCO's instances with their masks. DETR was trained on train2017, so take VAL's photos from val2017.
"""

import argparse
import time
from pathlib import Path

import vlp
from vlp.config.recipe import load_recipe
from vlp.model import Model
from vlp.train import entry
from vlp.train.setup import starting_module

TEXT = "sentence-transformers/all-MiniLM-L6-v2"
OVERRIDES = (
    "model.image={kind: timm, name: resnet50, pretrained: false, frozen_statistics: true}",  # DETR's fills it.
    f"model.text.pretrained={TEXT}",
    f"model.tokenizer.name={TEXT}",
    "model.head={pretrained: facebook/detr-resnet-50, strides: [32], queries: 100}",
    "model.head={anchors: none, refine: false, deformable: false, denoising: 0}",
    "model.masks={width: 64, strides: [4, 8, 16], target_stride: 4}",
    "model.preprocess={size: 384, resize: squash}",
    "loss.points=512",
    "data={workers: 0, held_out: 0, augment: {crop_area: 1, flip: false, min_scale: 1}}",
    "train={steps: 850, batch_size: 4, micro_batch_size: null, precision: bf16, cache_frozen: true}",
    "optim={lr: 0.003, ema: 0, warmup: 0.05, clip_norm: 1}",
    "optim.freeze=[image, text, head.encoder.project, head.encoder.layers, head.queries, head.decoder]",
)


def score(name, model, data):
    for task in ("instance-segmentation", "detection"):
        print(f"RESULT {name}: {vlp.evaluate(model, task, data).metrics}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--out", type=Path, default="runs/coco-masks")
    options = parser.parse_args()
    recipe = load_recipe("mdetr-masks-fast", [*OVERRIDES, f"data.train={options.train}", f"out={options.out}"])
    start = time.process_time()
    entry.train(recipe)
    print(f"RESULT training: {time.process_time() - start:.0f} CPU seconds", flush=True)
    score("trained", vlp.load(options.out, precision="bf16"), options.val)
    Model(starting_module(recipe)).save_pretrained(options.out / "untrained")
    score("before training", vlp.load(options.out / "untrained", precision="bf16"), options.val)


if __name__ == "__main__":
    main()
