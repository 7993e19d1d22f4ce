"""Trains demo-mdetr briefly on wide and tall scenes, squashed or with their aspect ratio kept, and scores unseen ones.

python -m benchmarks.grounding.aspect_ratio [keep_ratio squash]
"""

import io
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

from PIL import Image

import vlp
from data_pipelines.shards.fields import to_members
from data_pipelines.shards.manifest import Manifest
from data_pipelines.shards.writer import write_manifest, write_shard
from data_pipelines.synthetic.splits import scene

STEPS, TRAINING_SCENES, TEST_SCENES = 600, 6000, 300
# About the same number of pixels at inference.
RULES = {
    "keep_ratio": {"model.preprocess": {"resize": "keep_ratio", "size": 56}, "data.augment.min_scale": 0.75},
    "squash": {"model.preprocess": {"resize": "squash", "size": 64}},
}


def elongated(split, number):
    """The scene at a random place on a background that is 1.1 to 1.65 times as wide, or as tall."""
    sample, random = scene(split, number), Random(f"{split} {number}")
    square = Image.open(io.BytesIO(sample.image)).convert("RGB")
    margins = random.sample([0, round(square.width * random.uniform(0.1, 0.65))], 2)
    image = Image.new("RGB", [square.width + margin for margin in margins], square.getpixel((0, 0)))
    corner = tuple(random.randint(0, margin) for margin in margins)
    image.paste(square, corner)
    image.save(file := io.BytesIO(), "PNG")
    boxes = (box._replace(xyxy=tuple(map(sum, zip(box.xyxy, corner * 2, strict=True)))) for box in sample.boxes)
    return replace(sample, image=file.getvalue(), boxes=tuple(boxes))


def shards(folder, split, count):
    folder.mkdir()
    members = (to_members(elongated(split, number), "png") for number in range(count))
    write_manifest(folder, Manifest([write_shard(folder, 0, members)], []))
    return str(folder)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        train = shards(Path(scratch, "train"), "refs", TRAINING_SCENES)
        test = shards(Path(scratch, "test"), "refs-test", TEST_SCENES)
        for rule in sys.argv[1:] or RULES:
            keys = {"data.train": train, "train.steps": STEPS, "eval": {}, "out": f"{scratch}/{rule}", **RULES[rule]}
            model = vlp.fit("demo-mdetr", keys).model
            print(f"RESULT {rule}: {vlp.evaluate(model, 'refexp', test).metrics}", flush=True)


if __name__ == "__main__":
    main()
