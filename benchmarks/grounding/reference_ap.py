"""Our detection AP beside that of pycocotools, or of the LVIS API, on the same detections.

    python -m benchmarks.grounding.reference_ap instances.json --model google/owlvit-base-patch32
    python -m benchmarks.grounding.reference_ap lvis_val_100.json

Without a model it needs no images: it makes up 576 boxes an image, with a score for every class, some of them near the
true ones. An LVIS file needs `pip install --no-deps lvis`. Its repository has data/lvis_val_100.json.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image

import vlp
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.sample import stored_entries
from data_pipelines.transforms.preprocess import Preprocess
from grounding.prompts import Prompt
from vlp.config.evaluation import EvalSettings
from vlp.evaluation.task import TaskData
from vlp.evaluation.tasks import detection
from vlp.modeling.predictions import ScoredBoxes

METRICS = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ap_rare", "ap_common", "ap_frequent"]
QUERIES = 576


def file_name(image):
    """LVIS names an image by the end of its URL, such as val2017/000000266409.jpg."""
    return "/".join(image["coco_url"].split("/")[-2:]) if "neg_category_ids" in image else image["file_name"]


def with_blank_images(index, folder):
    for image in index["images"]:
        (file := folder / file_name(image)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (image["width"], image["height"])).save(file)
    (folder / "instances.json").write_text(json.dumps(index))
    return folder / "instances.json"


def made_up_predictor(samples, classes):
    def boxes_for(sample, size):
        corners = torch.rand(QUERIES, 2, 2).sort(1).values.flatten(1) * torch.tensor(size * 2)
        scores = torch.rand(QUERIES, classes) ** 4 * torch.rand(QUERIES, 1) ** 8 * torch.rand(classes) ** 8
        for query, box in zip(range(QUERIES), sample.boxes * 2, strict=False):
            xyxy = torch.tensor(box.xyxy)
            corners[query] = xyxy + 0.25 * (torch.rand(4) - 0.5) * (xyxy[2:] - xyxy[:2]).repeat(2)
            scores[query, box.label if query % 5 else query % classes] = torch.rand(())
        return [ScoredBoxes(corners, scores)]

    torch.manual_seed(0)
    remaining = iter(samples)
    return SimpleNamespace(
        module=SimpleNamespace(preprocess=Preprocess(size=8, resize="squash")),
        threshold=0.1,
        split=lambda names: [Prompt.of(names)],
        score_boxes=lambda _pixels, sizes, _prompts: (boxes_for(next(remaining), size) for size in sizes),
    )


def recording(score_boxes, image_ids, category_ids, limit, rows):
    """Also adds each image's best (box, class) pairs to `rows`, in COCO's results format."""

    def recorded(*arguments):
        for answers in score_boxes(*arguments):
            columns = [(xyxy, column) for xyxy, scores in answers for column in scores.T]
            best, image_id = torch.cat([scores for _, scores in answers], 1).T.flatten().topk(limit), next(image_ids)
            for score, pair in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                label, query = divmod(pair, len(answers[0].xyxy))
                x0, y0, x1, y1 = columns[label][0][query].tolist()
                box = {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
                rows.append({"image_id": image_id, "category_id": category_ids[label], **box})
            yield answers

    return recorded


def by_pycocotools(file, rows):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(file)
    scorer = COCOeval(truth, truth.loadRes(rows), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[:6]


def by_lvis(file, rows):
    # Its last release imports OpenCV for drawing, and uses an alias that numpy has since removed.
    sys.modules["lvis.vis"] = mock.Mock()
    np.float = float
    from lvis import LVISEval

    scorer = LVISEval(file, rows, "bbox")
    scorer.run()
    return [scorer.results[name] for name in ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    index = json.loads(options.annotations.read_bytes())
    is_lvis = "neg_category_ids" in index["images"][0]
    with tempfile.TemporaryDirectory() as scratch:
        dataset = open_dataset(str(options.annotations if options.model else with_blank_images(index, Path(scratch))))
        samples = [sample.without_files() for sample in stored_entries(dataset)]
        if options.model:
            predictor = vlp.load(options.model, precision=options.precision).predictor
        else:
            predictor = made_up_predictor(samples, len(dataset.classes))
        ids, rows = {Path(file_name(image)).name: image["id"] for image in index["images"]}, []
        image_ids = (ids[Path(sample.key).name] for sample in samples)
        category_ids = sorted(category["id"] for category in index["categories"])
        predictor.score_boxes = recording(predictor.score_boxes, image_ids, category_ids, 300 if is_lvis else 100, rows)
        began = time.process_time()
        result = detection.evaluate(predictor, TaskData(EvalSettings(task="detection", data=dataset.name), dataset), 0)
        seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    theirs = (by_lvis if is_lvis else by_pycocotools)(str(options.annotations), rows)
    print(f"RESULT {len(samples)} images, {len(dataset.classes)} classes: {seconds:.1f} s of CPU, {peak:.2f} GiB")
    differences = []
    for metric, reference in zip(METRICS, theirs, strict=False):
        ours = result.metrics.get(metric, -1)  # Their mark for a metric with no box.
        differences.append(abs(ours - reference))
        print(f"RESULT {metric}: ours {ours:.6f}, theirs {reference:.6f}")
    at_threshold = {key: result.protocol[key] for key in ("threshold", "best_threshold", "best_f1")}
    print(f"RESULT largest difference {max(differences):.1e}; F1 {result.metrics['f1']:.3f}, {at_threshold}")
    return max(differences) < 1e-4


if __name__ == "__main__":
    sys.exit(not main())
