"""Trains demo-masks, then each other mask head for a short run, and scores them on unseen scenes.

python -m benchmarks.masks.query_models OUT [NAME ...]

The control gives each object the phrase of another. A run that is already in OUT is only scored.
"""

import sys
import time
from pathlib import Path
from random import Random

import torch

import vlp
from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.images.decoding import decode as decode_image
from data_pipelines.synthetic.splits import scene
from grounding.mask_heads.targets import MaskLossWeights
from vlp.config.recipe import load_recipe
from vlp.evaluation.tasks.phrase_grounding import expression_prompts

SHORT = {"train.steps": 200, "train.eval_every": 0, "eval": {}}
PYRAMID = {"width": 16, "strides": [2, 4], "target_stride": 1}
# By recipe, its mask head at the demo's size. Each starts from the demo's towers and decoder, half way through its run.
HEADS = {
    "mdetr-masks": {"kind": "attention", **PYRAMID},
    "mdetr-masks-frozen": {"kind": "attention", **PYRAMID},
    "solq": {"kind": "dct", "size": 32, "coefficients": 128, "target_stride": 1},
    "istr": {"kind": "pca", "target_stride": 1},
    "queryinst": {"kind": "dynamic", "convolutions": 1, **PYRAMID},
}
# These have other decoders, and start from nothing.
PLAIN = {"anchors": "none", "refine": False, "deformable": False, "denoising": 0}
SIZES = {"width": 64, "heads": 4, "hidden": 128, "dropout": 0, "encoder_layers": 1, "decoder_layers": 2, "strides": [8]}
COARSE = {"width": 16, "strides": [2], "target_stride": 2}
FROM_NOTHING = {
    "maskformer": {"model.head": PLAIN, "model.masks": {"boxes": False, **COARSE}, "train.steps": 3000},
    "max-deeplab": {
        "model.head": PLAIN | {"decoder_layers": 1},
        "model.masks": {"kind": "dual_path", "layers": 2, **COARSE},
        "loss.token": 3,
        "train.steps": 3000,
    },
    "reftr-masks": {
        "model.head": {"kind": "reftr", **SIZES},
        "model.masks": {"kind": "attention", **COARSE},
        "model.phrases": 4,
        "loss.token": 1,
        "loss.l1": 1,
        "loss.giou": 1,
    },
}


def overrides(name, out):
    if name == "demo-masks":
        return {}
    paper = load_recipe(name.removesuffix("-frozen"))
    loss = {f"loss.{key}": getattr(paper.loss, key) for key in MaskLossWeights.model_fields}
    if name in FROM_NOTHING:
        return SHORT | loss | {"train.steps": 1000, "optim.lr": 0.001} | FROM_NOTHING[name]
    start = {"model.detector": str(out / "demo-masks/checkpoints/step-00001200"), "optim.lr": 0.001}
    frozen = {"optim.freeze": ["image", "text", "head"], "optim.lr": 0.005} if name.endswith("-frozen") else {}
    return SHORT | loss | start | frozen | {"model.masks": HEADS[name]}


def miou(predictor, samples, prompts):
    images = [decode_image(sample.image) for sample in samples]
    ious = []
    for sample, predictions in zip(samples, predictor.score_masks(images, prompts), strict=True):
        for (_, [[number]]), scored in zip(expression_prompts(sample), predictions, strict=True):
            true = torch.tensor(decode(sample.boxes[number].mask))
            ((_, (logits,)),) = scored.at_size(scored.scores[:, 0].argmax()[None], true.shape[::-1])
            ious.append((true & (logits > 0)).sum() / (true | (logits > 0)).sum())
    return float(torch.stack(ious).mean())


def main(out, *names):
    for name in names or ["demo-masks", *HEADS, *FROM_NOTHING]:
        folder, began = Path(out, name), time.process_time()
        if not (folder / "model").exists():
            vlp.fit("demo-masks", overrides(name, Path(out)) | {"out": str(folder)})
        seconds, predictor = time.process_time() - began, vlp.load(folder).predictor
        samples = [scene("masks-test", number) for number in range(500 if name == "demo-masks" else 100)]
        own = [[expression.prompt for expression in expression_prompts(sample)] for sample in samples]
        pool = [prompt for prompts in own for prompt in prompts]
        others = iter(Random(0).sample(pool, len(pool)))
        shuffled = [[next(others) for _ in prompts] for prompts in own]
        score, control = (miou(predictor, samples, prompts) for prompts in (own, shuffled))
        print(
            f"RESULT {name}: {seconds:.0f} CPU s; mIoU {score:.3f} of {len(pool)}, {control:.3f} shuffled", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
