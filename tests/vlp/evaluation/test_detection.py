"""The detection task: AP against pycocotools and by hand, and precision, recall and F1 against `ground`."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vlp as library
from data_pipelines.dataset.opening import open_dataset
from grounding.average_precision import MatchedImage, average_precision, bootstrap_weights
from grounding.boxes import iou
from grounding.detection_matching import ImageDetections, TrueBoxes
from tests.support.files import jpeg, write_files
from tests.support.given_boxes import scored
from vlp.evaluation.detection_advice import threshold_warning
from vlp.evaluation.tasks import detection

A, B, C, ELSEWHERE = [0, 0, 20, 20], [30, 0, 50, 20], [60, 0, 80, 20], [0, 50, 20, 70]


def coco_file(folder, categories, annotations, images):
    """An image's id is its width, by which the given boxes know it."""
    index = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": n, "height": 250, **more} for n, more in images.items()],
        "categories": categories,
        "annotations": [{"id": number, **box} for number, box in enumerate(annotations, 1)],
    }
    write_files(folder, {f"{n}.jpg": jpeg(n, (n, 250)) for n in images} | {"boxes.json": json.dumps(index)})
    return str(folder / "boxes.json")


def true_box(image, category, xyxy):
    return {"image_id": image, "category_id": category, "bbox": [*xyxy[:2], xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]]}


def test_ap_is_pycocotools_on_the_users_own_file(tmp_path):
    random, names = np.random.default_rng(0), {3: "cat", 7: "dog", 20: "never"}
    truth = [
        {"image_id": 250 + n % 9, "category_id": (3, 7)[n % 2], "iscrowd": int(n % 7 == 0)}
        | {"bbox": [*random.integers(60, size=2).tolist(), side, side], "area": side**2 * random.uniform(0.4, 1)}
        for n, side in enumerate(random.integers(15, 160, 120).tolist())
    ]
    found = [
        {"image_id": 250 + int(random.integers(10)) if stray else box["image_id"], "score": random.random()}
        | {"category_id": box["category_id"], "bbox": (box["bbox"] + random.uniform(0, 8, 4)).tolist()}
        for box in truth
        for stray in (False, False, True)
    ]
    categories = [{"id": number, "name": name} for number, name in names.items()]
    file = coco_file(tmp_path, categories, truth, {n: {} for n in range(250, 260)})

    def boxes_for(image, name):
        own = [one for one in found if (one["image_id"], names[one["category_id"]]) == (image, name)]
        return [[*one["bbox"][:2], *np.add(one["bbox"][:2], one["bbox"][2:]), one["score"]] for one in own]

    result = scored(detection.evaluate, boxes_for, open_dataset(file))
    coco = COCO(file)
    theirs = COCOeval(coco, coco.loadRes(found), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert len(set(theirs.stats[:6].round(3))) == 6 and theirs.stats[:6].min() > 0.02
    metrics = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]
    assert [result.metrics[metric] for metric in metrics] == pytest.approx(theirs.stats[:6], abs=1e-9)
    for label, name in enumerate(["cat", "dog"]):
        assert result.per_class[name]["ap"] == pytest.approx(theirs.eval["precision"][:, :, label, 0, -1].mean())
    assert result.per_class["never"]["ap"] is None
    assert all(low < value < high for value, low, high in map(result.estimates.get, [*metrics, "f1"]))


def test_a_resample_has_the_ap_of_the_images_that_it_drew():
    random, images = np.random.default_rng(0), []
    targets = TrueBoxes(np.array([A, B], float), np.zeros(2, int), np.full(2, 400), np.zeros(2, bool), ())
    for _ in range(6):
        xyxy = random.permutation([A, B, C]) + random.uniform(0, 4, (3, 4))
        images.append(MatchedImage.of(ImageDetections(xyxy, -np.sort(-random.random(3)), np.zeros(3, int)), targets))
    resampled = average_precision(images, 1, 3).by_iou
    for column, counts in enumerate(bootstrap_weights(6, 3).T):
        drawn = [images[number] for number in np.arange(6).repeat(counts.astype(int))]
        assert resampled[..., column] == pytest.approx(average_precision(drawn, 1, 0).by_iou[..., 0])


def test_lvis_judges_a_class_only_where_it_was_looked_for(tmp_path):
    categories = [{"id": n, "name": name, "frequency": name[0]} for n, name in enumerate(["rare", "common", "freq"], 1)]
    images = {
        100: {"neg_category_ids": [], "not_exhaustive_category_ids": [2]},
        101: {"neg_category_ids": [1], "not_exhaustive_category_ids": []},
        102: {"neg_category_ids": [], "not_exhaustive_category_ids": []},
        103: {"neg_category_ids": [], "not_exhaustive_category_ids": []},
    }
    truth = [true_box(100, 1, A), true_box(100, 2, B), true_box(102, 3, A), true_box(103, 3, A)]
    given = {
        # Nobody looked in image 102, so only the box in 101 is false. One false box, then the true one: AP is 1/2.
        (102, "rare"): [[*A, 0.99]] * 299,
        (101, "rare"): [[*A, 0.9]],
        (100, "rare"): [[*A, 0.8]],
        # The first may be on an object that has no box, so it is ignored: AP is 1.
        (100, "common"): [[*C, 0.9], [*B, 0.8]],
        # The 300th of its image counts, and the 301st does not. That is a precision of 1 at 51 of the 101 recalls.
        (102, "freq"): [[*A, 0.7]],
        (103, "common"): [[*A, 0.99]] * 300,
        (103, "freq"): [[*A, 0.7]],
    }
    data = open_dataset(coco_file(tmp_path, categories, truth, images))
    result = scored(detection.evaluate, lambda *key: given.get(key, []), data)
    expected = {"ap_rare": 1 / 2, "ap_common": 1, "ap_frequent": 51 / 101, "ap": (1.5 + 51 / 101) / 3}
    expected |= {"precision": 4 / 5, "recall": 1, "false_boxes": 1}
    assert {metric: result.metrics[metric] for metric in expected} == pytest.approx(expected)
    assert result.protocol["ap_protocol"] == "LVIS" and "ap_large" not in result.metrics


def test_the_threshold_decides_f1_and_the_confusions_but_not_ap(tmp_path):
    categories = [{"id": n, "name": name} for n, name in enumerate(["cat", "dog", "yak"])]
    truth = [true_box(100, 0, A), true_box(100, 0, B), true_box(100, 1, C)]
    data = open_dataset(coco_file(tmp_path, categories, truth, {100: {}}))
    given = {
        "cat": [[*A, 0.9], [*A, 0.85], [*B, 0.3], [*ELSEWHERE, 0.2]],
        "dog": [[*B, 0.7]],
        "yak": [[*ELSEWHERE, 0.6]],
    }
    own, low, picked = (
        scored(detection.evaluate, lambda _, name: given[name], data, **options)
        for options in ({}, {"threshold": 0.3}, {"picks_threshold": True})
    )
    at_threshold = [[result.metrics[name] for name in ("precision", "recall", "f1")] for result in (own, low, picked)]
    assert np.array(at_threshold) == pytest.approx(np.array([[1 / 3] * 3, *[[1 / 2, 2 / 3, 4 / 7]] * 2]))
    assert own.metrics["ap"] == low.metrics["ap"]
    # From above 0.2 up to 0.3, F1 is the same.
    assert own.protocol["best_threshold"] == picked.protocol["threshold"] == 0.255
    assert "0.5 is too high" in threshold_warning(own) and threshold_warning(low) is None
    assert own.box_confusion.counts == {(0, 0): 1, (0, 1): 1, (1, 3): 1, (3, 2): 1}
    assert own.box_confusion.largest_pairs() == [(0, 1)]
    assert low.box_confusion.counts == {(0, 0): 2, (3, 1): 1, (1, 3): 1, (3, 2): 1}
    assert {"precision": 1, "recall": 0.5, "boxes": 2}.items() <= own.per_class["cat"].items()
    assert {"f1": None, "false_positives": 1}.items() <= own.per_class["yak"].items()
    nothing = scored(detection.evaluate, lambda *_: [], data, picks_threshold=True)
    assert (nothing.protocol["best_threshold"], nothing.protocol["threshold"], nothing.metrics["f1"]) == (None, 0.5, 0)


def test_ap_takes_an_images_best_100_and_a_hopeless_model_is_advised_no_threshold(tmp_path):
    categories = [{"id": 0, "name": "cat"}]
    data = open_dataset(coco_file(tmp_path, categories, [true_box(100, 0, A)], {100: {}}))
    false = [[x, y, x + 1, y + 1, 0.3] for x in range(30, 50, 2) for y in range(30, 50, 2)]
    hundredth, later = (
        scored(detection.evaluate, lambda *_, boxes=boxes: [*boxes, [*A, 0.2]], data) for boxes in (false[1:], false)
    )
    assert (hundredth.metrics["ap"], later.metrics["ap"]) == pytest.approx((1 / 100, 0))
    assert threshold_warning(later).startswith("No threshold gives a useful F1 on this data: the best is 2.0%.")


def test_the_counts_are_those_of_ground(vlp, grounding_run, tmp_path):
    model, names = library.load(grounding_run, device="cpu"), [f"class {number}" for number in range(120)]
    write_files(tmp_path, {"250.jpg": jpeg(250, (250, 250))})
    everything = model.ground(tmp_path / "250.jpg", names, threshold=0)
    threshold, chosen = everything[110].score, everything[3::30]  # More pass than the 100 that AP takes.
    truth = [true_box(250, names.index(one.phrase), one.box) for one in chosen]
    file = coco_file(tmp_path, [{"id": n, "name": name} for n, name in enumerate(names)], truth, {250: {}})
    result = json.loads(vlp("eval", grounding_run, "detection", file, "--threshold", threshold, "--json"))
    detections = model.ground(tmp_path / "250.jpg", names, threshold=threshold)
    counts = {name: row["true_positives"] + row["false_positives"] for name, row in result["per_class"].items()}
    assert Counter(counts) == Counter(one.phrase for one in detections)
    hits = sum(
        any(one.phrase == true.phrase and iou(*torch.tensor([one.box, true.box])) >= 0.5 for one in detections)
        for true in chosen
    )
    assert result["metrics"]["precision"] == pytest.approx(hits / len(detections)) and hits >= 3
    assert "applies to detection" in vlp("eval", grounding_run, "phrases", file, "--threshold", 0, status=2)
