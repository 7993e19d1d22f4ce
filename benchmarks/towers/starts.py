"""What a tower that was pretrained without labels gains over a random one, in a short CLIP run and an MDETR run.

    python -m benchmarks.towers.starts [clip mdetr]

Each pair of runs differs only in `init_image`. The tower is MAE's, from the images that the run then trains on.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.fashion_mnist.run import packed
from benchmarks.towers.pretraining import SHRUNK, overrides, trained
from vlp.config.recipe import load_recipe

SEEDS = 3


def compare(name, recipe, keys, pretraining, metric, work):
    tower = load_recipe("mae", [*overrides(SHRUNK["all"], SHRUNK["mae"]), *pretraining, f"out={work / 'tower'}"])
    seconds = trained(tower)[1]
    same_tower = overrides(
        {"model": tower.model.model_dump(mode="json", include={"image": True, "preprocess": {"mean", "std"}})}
    )
    for start, own in (("random", same_tower), (f"{seconds:.0f} s of MAE", [f"init_image={tower.out}"])):
        recipes = (load_recipe(recipe, [*keys, *own, f"seed={seed}", f"out={work / name}"]) for seed in range(SEEDS))
        scores = [trained(one)[0][metric] for one in recipes]
        listed = ", ".join(f"{score:.3f}" for score in scores)
        print(f"RESULT {name} from {start}: {statistics.mean(scores):.3f} ({listed})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", default=["clip", "mdetr"])
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--work", type=Path, default="runs/fashion-mnist")
    options = parser.parse_args()
    if "clip" in options.runs:
        train, test = (packed(options.source, split, options.work) for split in ("train", "t10k"))
        keys = (
            f"data={{train: '{train}', workers: 0, augment: {{crop_area: 1}}}}",
            *("model.preprocess.size=28", "train.steps=100", "eval={}"),
            "optim={name: adamw, lr: 0.002, betas: [0.9, 0.98], weight_decay: 0.05, warmup: 0.1, schedule: cosine}",
            f"eval.test={{task: classification, data: '{test}'}}",
        )
        compare("clip", "demo", keys, [f"data.train={train}", "train.steps=1500"], "eval/test/top1", options.work)
    if "mdetr" in options.runs:
        scenes = "data={train: 'scenes:refs', augment: {flip: false}}", "train.batch_size=32"
        pretraining = *scenes, "model={image: {patch_size: 8}, preprocess: {size: 64}}"
        keys = "train.steps=400", "eval.unseen-scenes.data=scenes:refs-test:300"
        compare("mdetr", "demo-mdetr", keys, pretraining, "eval/unseen-scenes/acc50", options.work)


if __name__ == "__main__":
    main()
