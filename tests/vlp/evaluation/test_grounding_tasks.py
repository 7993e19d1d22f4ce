"""The grounding tasks, on a model whose answers are given."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_pipelines.dataset.opening import open_dataset
from tests.support.files import jpeg, write_files
from tests.support.given_boxes import phrase_rows, scored
from vlp.evaluation.tasks import detection, phrase_grounding


def test_refexp_takes_the_best_box_and_counts_false_ones(tmp_path):
    given = {
        "right": [[0, 0, 10, 10, 0.9], [50, 50, 60, 60, 0.3]],
        "second": [[0, 0, 10, 10, 0.3], [50, 50, 60, 60, 0.4]],
        "askew": [[1.7, 1.7, 11.7, 11.7, 0.1]],  # IoU 0.525, generalised 0.483.
        "ghost": [[0, 0, 5, 5, 0.6]],
        "faint": [[0, 0, 5, 5, 0.4]],
    }
    rows = [(name, [(name, [0, 0, 10, 10])], {}) for name in ("second", "askew")]
    data = phrase_rows(tmp_path, ("right", [("right", [0, 0, 10, 10])], {"absent": ["ghost", "faint"]}), *rows)
    result = scored(phrase_grounding.referring_expressions, lambda _, phrase: given[phrase], data)
    assert result.metrics == pytest.approx({"acc50": 2 / 3, "acc50_giou": 1 / 3, "false_boxes": 1 / 2})


def test_any_box_and_merged_box_are_different_protocols(tmp_path):
    given = {"two men": [[0, 0, 10, 10, 0.9], [0, 0, 50, 10, 0.8]], "a dog": [[60, 60, 90, 90, 0.2]]}
    boxes = [("two men", [0, 0, 10, 10]), ("two men", [40, 0, 50, 10]), ("a dog", [60, 60, 90, 90])]
    data = phrase_rows(tmp_path, ("two men and a dog", boxes, {}))
    metrics = scored(phrase_grounding.sentence_phrases, lambda _, phrase: given[phrase], data).metrics
    assert (metrics["any_box_r1"], metrics["merged_box_r1"], metrics["merged_box_r5"]) == (1, 0.5, 1)


def test_detection_is_pycocotools_on_the_users_own_file(tmp_path):
    random, names = np.random.default_rng(0), {3: "cat", 7: "dog", 20: "never"}
    truth = [
        {"id": n + 1, "image_id": 100 + n % 9, "category_id": (3, 7)[n % 2], "iscrowd": int(n % 7 == 0), "area": 900}
        | {"bbox": [*random.integers(50, size=2).tolist(), *random.integers(15, 40, size=2).tolist()]}
        for n in range(40)
    ]
    found = [
        {"image_id": 100 + int(random.integers(10)) if stray else box["image_id"], "score": random.random()}
        | {"category_id": box["category_id"], "bbox": (box["bbox"] + random.uniform(0, 4, 4)).tolist()}
        for box in truth
        for stray in (False, True)
    ]
    index = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": n, "height": 100} for n in range(100, 110)],
        "categories": [{"id": number, "name": name} for number, name in names.items()],
        "annotations": truth,
    }
    write_files(tmp_path, {f"{n}.jpg": jpeg(n, (n, 100)) for n in range(100, 110)} | {"boxes.json": json.dumps(index)})

    def boxes_for(image, name):
        own = [
            (*one["bbox"], one["score"])
            for one in found
            if (one["image_id"], names[one["category_id"]]) == (image, name)
        ]
        return [[x, y, x + width, y + height, score] for x, y, width, height, score in own]

    result = scored(detection.evaluate, boxes_for, open_dataset(str(tmp_path / "boxes.json")))
    coco = COCO(str(tmp_path / "boxes.json"))
    theirs = COCOeval(coco, coco.loadRes(found), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert 0.05 < theirs.stats[0] < theirs.stats[1] < 0.95
    assert (result.metrics["ap"], result.metrics["ap50"]) == pytest.approx(tuple(theirs.stats[:2]), abs=1e-6)
    assert result.estimates["ap"].low < result.metrics["ap"] < result.estimates["ap"].high
