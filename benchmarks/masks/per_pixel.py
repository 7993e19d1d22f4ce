"""Trains each per-pixel recipe, shrunk and from scratch, on generated scenes, and scores it on unseen ones.

    OMP_NUM_THREADS=1 python -m benchmarks.masks.per_pixel [NAME ...]

The control is the same model's score when every scene is given another's image.
"""

import argparse
import sys
import time
from pathlib import Path

import vlp
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.dataset.shuffled_images import ShuffledImages
from vlp.config.evaluation import EvalSettings
from vlp.config.recipe import load_recipe
from vlp.evaluation.evaluation import Evaluation
from vlp.train import entry

VIT = "model.image={kind: vit, patch_size: 8, stem: convolutions, width: 64, layers: 2, heads: 2, mlp_ratio: 2}"
STACK = "width: 64, layers: 1, heads: 2, mlp_ratio: 2"
MIT = (
    "{num_encoder_blocks: 3, hidden_sizes: [16, 32, 64], depths: [1, 1, 1], num_attention_heads: [1, 1, 2], "
    "sr_ratios: [4, 2, 1], patch_sizes: [7, 3, 3], strides: [4, 2, 2], mlp_ratios: [2, 2, 2], drop_path_rate: 0.0}"
)
PUP = VIT, "model.head={width: 32, strides: [8], stages: 2}"
TEXT = f"model.text={{kind: transformer, {STACK}}}", "model.tokenizer={name: clip, length: 8}"
# Each is a recipe, its steps and its overrides.
MODELS = {
    "setr-naive": ("setr-naive", 600, VIT, "model.head={width: 64, strides: [8]}"),
    "setr-pup": ("setr-pup", 600, *PUP),
    "setr-mla": ("setr-mla", 600, VIT, "model.head={width: 32, strides: [8, 8]}"),
    "segformer": (
        "segformer",
        600,
        f"model.image={{pretrained: null, config: {MIT}}}",
        "model.head={width: 32, strides: [4, 8, 16], dropout: 0}",
    ),
    "segmenter": ("segmenter", 600, VIT, f"model.head={{{STACK}, strides: [8]}}"),
    "transunet": (
        "transunet",
        400,
        "model.image={name: test_resnet, pretrained: false}",
        f"model.head={{width: 48, strides: [4, 8], transformer: {{{STACK}}}}}",
    ),
    "setr-pup-text": ("setr-pup", 400, *PUP, *TEXT),
}
SHARED = (
    "model.preprocess.size=64",
    "data={train: 'scenes:panoptic', workers: 0, held_out: 0, augment: {crop_area: 1, jitter: 0}}",
    "train={batch_size: 16, micro_batch_size: null, precision: fp32, log_every: 50}",
    "optim={lr: 0.004, head_lr_scale: 1, betas: [0.9, 0.98], warmup: 0.05}",
)
LEAST_RATIO = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--data", default="scenes:panoptic-test")
    parser.add_argument("--work", type=Path, default="runs/per-pixel")
    options = parser.parse_args()
    settings, scenes = EvalSettings(task="semantic-segmentation", data=options.data), open_dataset(options.data)
    missed = []
    for name in options.names:
        recipe, steps, *overrides = MODELS[name]
        out, start = options.work / name, time.process_time()
        entry.train(load_recipe(recipe, [*overrides, *SHARED, f"train.steps={steps}", f"out={out}"]))
        seconds, model = time.process_time() - start, vlp.load(out)
        score, control = (
            Evaluation(settings, dataset).run(model, workers=0).metrics["miou"]
            for dataset in (scenes, ShuffledImages(scenes, "control"))
        )
        print(f"| `{name}` | {steps:,} | {seconds:.0f} | {score:.2f} | {control:.2f} |", flush=True)
        if score < LEAST_RATIO * control:
            missed.append(name)
    sys.exit(f"Under {LEAST_RATIO} times the control: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
