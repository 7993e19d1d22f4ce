"""Our mask AP, PQ and mIoU beside those of pycocotools, panopticapi and scikit-learn, on perturbed true masks.

    python -m benchmarks.masks.reference_metrics coco/val/masks.json
    python -m benchmarks.masks.reference_metrics CamVid/ --split test --class-names names.txt --every 4

Put a copy of github.com/cocodataset/panopticapi on PYTHONPATH. Mask AP needs a COCO file of instances, which
pycocotools reads for itself. The other two are given the maps that vlp made, so they check the counting alone.
"""

import argparse
import contextlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.fields.masks.run_lengths import area, decode, encode, to_coco
from data_pipelines.fields.masks.tensors import label_map
from data_pipelines.images.decoding import open_image, upright_size
from data_pipelines.sample import Sample, stored_entries
from data_pipelines.sources.record import Options
from grounding.prompts import Prompt
from vlp.evaluation.task import TaskData
from vlp.evaluation.tasks.segmentation import instance, panoptic, semantic
from vlp.modeling.predictions import ScoredMasks
from vlp.modeling.segmentation.maps import panoptic_map, semantic_map

THRESHOLD, MAX_MASKS = 0.3, 40


def perturbed(sample, random):
    """Each true mask twice, shifted and at times of a wrong class, and its crowds cut down to one part."""
    masks, labels = [], []
    for box in (sample.boxes * 2)[:MAX_MASKS]:
        pixels = decode(box.mask)
        shift = random.normal(0, 0.08 * area(box.mask) ** 0.5, 2).round().astype(int)
        pixels = np.roll(pixels, shift, (0, 1))
        if box.crowd:
            pixels[:, int(box.xyxy[0] + box.xyxy[2]) // 2 :] = False
        masks.append(encode(pixels))
        labels.append(
            box.label if random.random() < 0.85 else int(random.choice([other.label for other in sample.boxes]))
        )
    scores = torch.zeros(max(1, len(masks)), len(sample.classes))
    scores[range(len(masks)), labels] = torch.from_numpy(random.random(len(masks))).float()

    def logits(indices):
        if not masks:
            return torch.full((len(indices), 1, 1), -8.0)
        return torch.from_numpy(np.array([decode(masks[index]) for index in indices])) * 16.0 - 8

    return SimpleNamespace(masks=masks, labels=labels, scored=[ScoredMasks(scores, logits)])


def ours(task, samples, predictions):
    remaining = iter(predictions)
    dataset = SimpleNamespace(
        name="data",
        counts=[len(samples)],
        classes=samples[0].classes,
        read=lambda _, start, stop: samples[start:stop],
        locate=lambda _, key: key,
    )
    predictor = SimpleNamespace(
        threshold=THRESHOLD,
        split=lambda names: [Prompt.of(names)],
        score_masks=lambda images, _: [next(remaining).scored for _ in images],
    )
    result = task(predictor, TaskData(SimpleNamespace(threshold=None), dataset), 0)
    assert not result.protocol["skipped"], result.protocol
    return result.metrics


def by_pycocotools(file, samples, predictions):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(file)
    ids, categories = {Path(image["file_name"]).name: n for n, image in truth.imgs.items()}, sorted(truth.cats)
    rows = [
        {"image_id": ids[Path(sample.key).name], "category_id": categories[label]}
        | {"segmentation": to_coco(mask), "score": float(scores.max())}
        for sample, given in zip(samples, predictions, strict=True)
        for mask, label, scores in zip(given.masks, given.labels, given.scored[0].scores, strict=False)
    ]
    scorer = COCOeval(truth, truth.loadRes(rows), "segm")
    scorer.params.imgIds = [ids[Path(sample.key).name] for sample in samples]
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return dict(zip(["mask_ap", "mask_ap50", "mask_ap75"], scorer.stats, strict=False))


def size_of(sample):
    return upright_size(open_image(sample.image))


def by_panopticapi(samples, predictions):
    """It takes every unlabelled pixel for void, so a background becomes a class that is left out of the means."""
    from panopticapi.evaluation import pq_compute_single_core
    from panopticapi.utils import id2rgb

    classes = len(samples[0].classes)
    stuff = {box.label for sample in samples for box in sample.boxes if box.stuff}
    categories = {label: {"isthing": int(label not in stuff)} for label in range(classes)}
    with tempfile.TemporaryDirectory() as folder:

        def written(name, ids, labels, crowds=()):
            Image.fromarray(id2rgb(ids)).save(Path(folder, name), compress_level=1)
            segments = [
                {"id": number, "category_id": labels[number - 1], "iscrowd": int(number in crowds), "area": pixels}
                for number, pixels in enumerate(np.bincount(ids.ravel()).tolist())
                if number and pixels
            ]
            return {"image_id": name, "file_name": name, "segments_info": segments}

        pairs = []
        for key, (sample, given) in enumerate(zip(samples, predictions, strict=True)):
            size = size_of(sample)
            ids = np.full(size[::-1], 0 if sample.labels_every_pixel else len(sample.boxes) + 1)
            for number, box in sorted(enumerate(sample.boxes, 1), key=lambda entry: -area(entry[1].mask)):
                ids[decode(box.mask)] = number
            crowds = [number for number, box in enumerate(sample.boxes, 1) if box.crowd]
            true = written(f"true-{key}.png", ids, [*(box.label for box in sample.boxes), classes], crowds)
            segments, labels, _ = panoptic_map(given.scored, size, THRESHOLD, stuff)
            pairs.append((true, written(f"{key}.png", segments.numpy() + 1, labels.tolist())))
        counts = pq_compute_single_core(0, pairs, folder, folder, categories)
    means = {metric: counts.pq_average(categories, None)[0][metric] for metric in ("pq", "sq", "rq")}
    if stuff and not all(box.stuff for sample in samples for box in sample.boxes):
        present = {box.label: categories[box.label] for sample in samples for box in sample.boxes}
        means |= {"pq_things": counts.pq_average(present, True)[0]["pq"]}
        means |= {"pq_stuff": counts.pq_average(present, False)[0]["pq"]}
    return means


def by_scikit_learn(samples, predictions):
    from sklearn.metrics import accuracy_score, jaccard_score

    rows, classes = [], len(samples[0].classes)
    for sample, given in zip(samples, predictions, strict=True):
        size = size_of(sample)
        true, predicted = label_map(sample, *size[::-1]), semantic_map(given.scored, size)
        pairs, pixels = (true * classes + predicted)[true >= 0].unique(return_counts=True)
        rows.append(torch.stack([pairs // classes, pairs % classes, pixels]))
    true, predicted, pixels = torch.cat(rows, 1).numpy()
    return {
        "miou": jaccard_score(true, predicted, average="macro", sample_weight=pixels),
        "pixel_accuracy": accuracy_score(true, predicted, sample_weight=pixels),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--split")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--class-names", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth image")
    options = parser.parse_args()
    reading = Options(images=options.images, split=options.split, class_names=options.class_names, masks=True)
    entries = stored_entries(open_dataset(options.data, reading))
    samples = [entry for entry in entries if isinstance(entry, Sample)][:: options.every]
    random = np.random.default_rng(0)
    predictions = [perturbed(sample, random) for sample in samples]
    # Instances become a label map whose background is void.
    maps = [replace(sample, labels_every_pixel=True) for sample in samples]
    with contextlib.redirect_stdout(sys.stderr):
        metrics = ours(panoptic.evaluate, samples, predictions) | ours(semantic.of_scored_masks, maps, predictions)
        references = by_panopticapi(samples, predictions) | by_scikit_learn(maps, predictions)
        if not samples[0].labels_every_pixel:
            metrics |= ours(instance.evaluate, samples, predictions)
            references |= by_pycocotools(options.data, samples, predictions)
    boxes = [box for sample in samples for box in sample.boxes]
    print(f"RESULT {len(samples)} images, {len(boxes)} masks, {sum(box.crowd for box in boxes)} crowds")
    for metric, reference in references.items():
        print(f"RESULT {metric}: ours {metrics[metric]:.6f}, theirs {reference:.6f}")
    difference = max(abs(metrics[metric] - reference) for metric, reference in references.items())
    print(f"RESULT largest difference {difference:.1e}")
    return difference < 1e-9


if __name__ == "__main__":
    sys.exit(not main())
