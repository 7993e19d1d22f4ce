"""Runs a segmentation task on a model whose masks are given."""

from types import SimpleNamespace

import numpy as np
import torch

from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.hashing import content_hash
from data_pipelines.images import decoding
from data_pipelines.sample import Sample, stored_entries
from grounding.prompts import Prompt
from vlp.evaluation.task import TaskData
from vlp.modeling.predictions import ScoredMasks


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
