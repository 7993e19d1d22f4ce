"""OWL-ViT queried by example crops from one set of COCO photos, and scored on another, beside the class names.

    python -m benchmarks.grounding.example_crops TRAIN/instances.json VAL/instances.json

Each file has an `images` folder beside it. The classes are those that occur in the most training photos.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import torch
from PIL import Image
from pycocotools.coco import COCO
from torch.nn.functional import normalize
from torchvision.ops import box_iou

import vlp
from benchmarks.grounding.tiles import scores
from data_pipelines.images.input_batches import for_each

CLASSES, SHOTS, SHORTEST_SIDE, THRESHOLD = 15, 3, 40, 0.02


def random_crops(instances):
    train, random, crops = COCO(instances), Random(1), {}
    for category, _ in Counter({key: len(set(ids)) for key, ids in train.catToImgs.items()}).most_common():
        boxes = train.loadAnns(train.getAnnIds(catIds=category, iscrowd=False))
        boxes = [one for one in boxes if min(one["bbox"][2:]) >= SHORTEST_SIDE]
        if len(boxes) >= SHOTS and len(crops) < CLASSES:
            for one in random.sample(boxes, SHOTS):
                photo = Image.open(instances.parent / "images" / train.imgs[one["image_id"]]["file_name"])
                x, y, width, height = one["bbox"]
                crop = photo.convert("RGB").crop((x, y, x + width, y + height))
                crops.setdefault(train.cats[category]["name"], []).append(crop)
    return crops


def precision_and_recall(truth, detections_by_image, classes, threshold):
    """At an IoU of 0.5. Crowd boxes are left out."""
    hits = found = true = 0
    for image_id, detections in detections_by_image.items():
        for name in classes:
            ids = truth.getAnnIds(image_id, truth.getCatIds([name]), iscrowd=False)
            boxes = torch.tensor([one["bbox"] for one in truth.loadAnns(ids)]).reshape(-1, 4).float()
            boxes[:, 2:] += boxes[:, :2]
            true += len(boxes)
            for one in detections:
                if one.phrase == name and one.score >= threshold:
                    found += 1
                    ious = box_iou(torch.tensor([one.box]), boxes)[0]
                    if len(ious) and ious.max() >= 0.5:
                        hits += 1
                        boxes[ious.argmax()] = 0
    return round(hits / max(found, 1), 3), round(hits / true, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()
    crops, truth = random_crops(options.train), COCO(options.val)
    files = [options.val.parent / "images" / image["file_name"] for image in truth.imgs.values()]
    model = vlp.load("google/owlvit-base-patch32", precision=options.precision)
    predictor = model.predictor

    def report(title, results, threshold):
        by_image = dict(zip(truth.imgs, results, strict=True))
        metrics = json.dumps(scores(truth, by_image, crops))
        print(f"RESULT {title}: {metrics}, at {threshold}: {precision_and_recall(truth, by_image, crops, threshold)}")

    queries = {}  # All in one pass over the photos.
    for name, of_class in crops.items():
        each = torch.stack([predictor.embed_examples([crop]) for crop in of_class])
        filling = torch.stack([predictor.embed_region(crop, (0, 0, *crop.size)) for crop in of_class])
        queries["one crop", name], queries[f"{SHOTS} crops", name] = each[0], each.mean(0)
        queries["one crop that fills the input", name] = filling[0]
        queries[f"{SHOTS} crops that fill the input", name] = normalize(filling, dim=1).mean(0)
    search = partial(predictor.ground_examples, queries=queries, threshold=10 * THRESHOLD)
    results = list(for_each(files, predictor.module.preprocess, search))
    for title in dict.fromkeys(title for title, _ in queries):
        named = [[replace(one, phrase=one.phrase[1]) for one in found if one.phrase[0] == title] for found in results]
        report(title, named, predictor.example_threshold)
    report("class names", model.ground(files, list(crops), threshold=THRESHOLD), predictor.threshold)


if __name__ == "__main__":
    main()
