"""Tiled search on mosaics of 4 x 4 COCO photos, whose objects are small beside the whole.

    python -m benchmarks.grounding.tiles VAL/instances.json

The file has an `images` folder beside it. bf16 is for a processor that has it.
"""

import argparse
import json
import time
from pathlib import Path

from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vlp

ACROSS, THRESHOLD = 4, 0.02


def mosaics(instances):
    """The mosaics, and their true boxes."""
    source = COCO(instances)
    photos = sorted(source.imgs.values(), key=lambda photo: photo["id"])
    cell = max(max(photo["width"], photo["height"]) for photo in photos)
    images = [Image.new("RGB", (ACROSS * cell,) * 2, "grey") for _ in range(len(photos) // ACROSS**2)]
    annotations = []
    for number, photo in enumerate(photos[: len(images) * ACROSS**2]):
        index, place = divmod(number, ACROSS**2)
        left, top = place % ACROSS * cell, place // ACROSS * cell
        images[index].paste(Image.open(instances.parent / "images" / photo["file_name"]), (left, top))
        for one in source.imgToAnns[photo["id"]]:
            x, y, width, height = one["bbox"]
            annotations.append(one | {"image_id": index, "bbox": [left + x, top + y, width, height]})
    truth = COCO()
    truth.dataset = source.dataset | {"images": [{"id": n} for n in range(len(images))], "annotations": annotations}
    truth.createIndex()
    return images, truth


def scores(truth, detections_by_image, classes=None):
    """COCO's metrics, over all classes or over those with these names."""
    ids = {category["name"]: category["id"] for category in truth.cats.values()}
    results = []
    for image_id, detections in detections_by_image.items():
        for one in detections:
            x0, y0, x1, y1 = one.box
            box = [x0, y0, x1 - x0, y1 - y0]
            results.append({"image_id": image_id, "category_id": ids[one.phrase], "bbox": box, "score": one.score})
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.params.imgIds = list(detections_by_image)
    scoring.params.catIds = [ids[name] for name in classes or ids]
    for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
        step()
    names = "ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"
    return {name: round(float(value), 3) for name, value in zip(names, scoring.stats, strict=False)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", type=Path)
    parser.add_argument("--tile", type=int, default=640)
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()
    images, truth = mosaics(options.instances)
    model = vlp.load("google/owlvit-base-patch32", precision=options.precision)
    classes = [category["name"] for category in truth.cats.values()]
    for tile in (None, options.tile):
        began = time.process_time()
        detections = model.ground(images, classes, threshold=THRESHOLD, tile=tile)
        seconds = (time.process_time() - began) / len(images)
        metrics = json.dumps(scores(truth, dict(enumerate(detections))))
        print(f"RESULT tile {tile}, {len(truth.anns)} true boxes: {metrics}, {seconds:.1f} CPU-seconds an image")


if __name__ == "__main__":
    main()
