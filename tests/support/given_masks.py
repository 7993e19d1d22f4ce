"""Runs a segmentation task on a model whose masks are given."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.hashing import content_hash
from data_pipelines.images import decoding
from data_pipelines.sample import Sample, stored_entries
from grounding.prompts import Prompt
from vlp import ranks
from vlp.evaluation.task import TaskData
from vlp.evaluation.tasks.segmentation import instance, panoptic, referring, semantic
from vlp.modeling.predictions import ScoredMasks
from vlp.train import launch


def scored(task, masks_for, dataset, threshold=None):
    """`masks_for` takes a sample and a phrase, and gives (mask, score) pairs. Each class is a prompt of its own."""
    samples = [entry for entry in stored_entries(dataset) if isinstance(entry, Sample)]
    by_pixels = {content_hash(decoding.decode(sample.image).tobytes()): sample for sample in samples}

    def reply(image, prompt):
        given = masks_for(by_pixels[content_hash(image.tobytes())], prompt.text)
        masks, scores = zip(*given or [(np.zeros(image.size[::-1], bool), 0.0)], strict=True)

        def logits(indices):
            return torch.from_numpy(np.array([masks[index] for index in indices])) * 40.0 - 20

        return ScoredMasks(torch.tensor(scores)[:, None], logits)

    predictor = SimpleNamespace(
        threshold=0.5,
        split=lambda names: [Prompt.of([name]) for name in names],
        score_masks=lambda images, prompts: (
            [reply(image, prompt) for prompt in own] for image, own in zip(images, prompts, strict=True)
        ),
    )
    return task(predictor, TaskData(SimpleNamespace(threshold=threshold), dataset), 0)


def moved_truth(shift):
    """A `masks_for` that gives each true mask of a class, moved to the right."""
    return lambda sample, name: [
        (np.roll(decode(box.mask), shift, 1), 0.9 - number / 100)
        for number, box in enumerate(sample.boxes)
        if sample.classes[box.label] == name
    ]


def every_task():
    """Each task's dataset and result, for masks that are somewhat off."""

    def first_mask(sample, _):
        return [(np.roll(decode(sample.boxes[0].mask), 1, 0), 0.9)]

    expressions, scenes = open_dataset("scenes:masks-val:18"), open_dataset("scenes:panoptic-val:18")
    tasks = {"semantic": semantic.of_scored_masks, "instance": instance.evaluate, "panoptic": panoptic.evaluate}
    results = {name: (scenes, scored(task, moved_truth(3), scenes)) for name, task in tasks.items()}
    return results | {"referring": (expressions, scored(referring.evaluate, first_mask, expressions))}


def as_text(results):
    return json.dumps([[result.to_json(), result.mistakes] for _, result in results.values()])


if __name__ == "__main__":  # Under a launcher.
    launch.join_ranks()
    text = as_text(every_task())
    Path(sys.argv[1], f"rank-{ranks.index()}-of-{ranks.count()}.json").write_text(text)
