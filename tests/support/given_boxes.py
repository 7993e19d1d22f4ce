"""Runs a grounding task on a model whose boxes are given."""

import json
from types import SimpleNamespace

import torch

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.transforms.preprocess import Preprocess
from grounding.prompts import Prompt
from tests.support.files import jpeg, write_files
from vlp.evaluation.task import TaskData
from vlp.modeling.predictions import ScoredBoxes


def scored(task, boxes_for, dataset, threshold=None, picks_threshold=False):
    """`boxes_for` takes an image's width and a phrase, and gives rows of corners and a score."""

    def reply(width, prompt):
        rows = [torch.tensor(boxes_for(width, prompt.text[a:b])).float().view(-1, 5) for a, b in prompt.phrases]
        return ScoredBoxes(torch.cat(rows)[:, :4], torch.block_diag(*(own[:, 4:] for own in rows)))

    def answer(_pixels, sizes, prompts):
        return [[reply(width, one) for one in own] for (width, _), own in zip(sizes, prompts, strict=True)]

    predictor = SimpleNamespace(
        module=SimpleNamespace(preprocess=Preprocess(size=8, resize="squash")),
        threshold=0.5,
        classes=[],
        before_nms=lambda candidates, _: candidates,
        score_boxes=answer,
        split=lambda names: [Prompt.of([name]) for name in names],
    )
    return task(predictor, TaskData(SimpleNamespace(threshold=threshold), dataset, picks_threshold=picks_threshold), 0)


def phrase_rows(folder, *rows):
    lines = [
        json.dumps({"image": "a.jpg", "caption": text, "boxes": [{"phrase": p, "box": b} for p, b in boxes], **more})
        for text, boxes, more in rows
    ]
    write_files(folder, {"a.jpg": jpeg(size=(100, 100)), "rows.jsonl": "\n".join(lines)})
    return open_dataset(str(folder / "rows.jsonl"))
