"""OWL-ViT with SAM on COCO photos: its masks against those of transformers' own classes, and its mask AP.

    python -m benchmarks.masks.grounded_sam parity VAL/masks.json
    python -m benchmarks.masks.grounded_sam ap VAL/masks.json --precision bf16

The file is COCO's instances with their masks, with an `images` folder beside it. AP is pycocotools', on each image's
best 100 (box, class) pairs, with the bare class names as phrases.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vlp
from data_pipelines.fields.masks.run_lengths import encode, to_coco
from data_pipelines.images.inputs import to_rgb
from vlp.modeling.predictions import box_phrase_pairs

DETECTOR, SAM = "google/owlvit-base-patch32", "facebook/sam-vit-base"


def parity(model, coco, photos):
    """transformers runs in fp32, whatever our precision."""
    from transformers import SamModel, SamProcessor

    theirs, processor = SamModel.from_pretrained(SAM), SamProcessor.from_pretrained(SAM)
    ious, different, pixels = [], 0, 0
    for _, image in photos:
        began = time.process_time()
        detections = model.ground(image, [category["name"] for category in coco.cats.values()])
        print(f"{len(detections)} masks in {time.process_time() - began:.1f} CPU seconds", flush=True)
        if not detections:
            continue
        inputs = processor(image, input_boxes=[[list(one.box) for one in detections]], return_tensors="pt")
        with torch.no_grad():
            logits = theirs(**inputs, multimask_output=False).pred_masks
        (masks,) = processor.post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])
        for detection, mask in zip(detections, masks[:, 0].numpy(), strict=True):
            ious.append((detection.mask & mask).sum() / (detection.mask | mask).sum())
            different, pixels = different + (detection.mask != mask).sum(), pixels + mask.size
    print(f"RESULT {len(ious)} masks: {different} of {pixels} pixels differ; the least IoU is {min(ious):.5f}")


def ap(model, coco, photos):
    predictor, categories = model.predictor, list(coco.cats.values())
    prompts = predictor.split([category["name"] for category in categories])
    boxes, masks, image_ids = [], [], []
    for image_id, image in photos:
        image_ids.append(image_id)
        (scored,) = predictor.score_boxes(model.module.preprocess(image)[None], [image.size], [prompts])
        xyxy, scores, labels = box_phrase_pairs(scored)
        best = scores.topk(100).indices
        rows = [
            ({"image_id": image_id, "category_id": categories[label]["id"], "score": score}, tuple(box))
            for box, score, label in zip(xyxy[best].tolist(), scores[best].tolist(), labels[best].tolist(), strict=True)
        ]
        # A detection of a class that the image lacks is a false positive whatever its mask, so SAM is spared it.
        present = {annotation["category_id"] for annotation in coco.imgToAnns[image_id]}
        wanted = [box for row, box in rows if row["category_id"] in present]
        of_box = dict(zip(wanted, predictor.masks_of(image, wanted), strict=True))
        blank = encode(np.zeros(image.size[::-1], bool))
        for row, (left, top, right, bottom) in rows:
            boxes.append(row | {"bbox": [left, top, right - left, bottom - top]})
            masks.append(row | {"segmentation": to_coco(of_box.get((left, top, right, bottom), blank))})
        print(f"{len(image_ids)} images, {time.process_time():.0f} CPU seconds", flush=True)
    for kind, results in (("bbox", boxes), ("segm", masks)):
        evaluation = COCOeval(coco, coco.loadRes(results), kind)
        evaluation.params.imgIds = image_ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        print(f"RESULT {kind} on {len(image_ids)} images: AP {evaluation.stats[0]:.4f}, AP50 {evaluation.stats[1]:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["parity", "ap"])
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--images", type=int, help="Only the first ones. By default, 3 for parity and all for AP.")
    options = parser.parse_args()
    coco, model = COCO(options.annotations), vlp.load(DETECTOR, precision=options.precision, mask_model=SAM)
    entries = coco.dataset["images"][: options.images or (3 if options.part == "parity" else None)]
    photos = ((entry["id"], to_rgb(options.annotations.parent / "images" / entry["file_name"])) for entry in entries)
    {"parity": parity, "ap": ap}[options.part](model, coco, photos)


if __name__ == "__main__":
    main()
