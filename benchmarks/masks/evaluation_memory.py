"""The memory and CPU time that the segmentation tasks add to a model's own, for 100 queries and 150 classes.

    python -m benchmarks.masks.evaluation_memory --side 1024

The logits are made up, at a quarter of the image's side or at its full size. Each case runs in a process of its own.
"""

import argparse
import io
import multiprocessing
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from data_pipelines.fields.masks.run_lengths import bounding_box, encode
from data_pipelines.sample import Box, Sample
from grounding.prompts import Prompt
from vlp.evaluation.task import TaskData
from vlp.evaluation.tasks.segmentation import instance, panoptic, semantic
from vlp.modeling.predictions import ScoredMasks, resized_logits

QUERIES, CLASSES, OBJECTS = 100, 150, 20
TASKS = {"instance": instance.evaluate, "semantic": semantic.of_scored_masks, "panoptic": panoptic.evaluate}


def resident(key):
    """MiB, from Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def run(task, side, stride):
    torch.manual_seed(0)
    coarse, scores = torch.randn(QUERIES, 6, 6) * 8 - 8, torch.rand(QUERIES, CLASSES)
    masks = [encode((resized_logits(logits[None], (side, side))[0] > 0).numpy()) for logits in coarse[:OBJECTS]]
    boxes = [Box(bounding_box(mask), label=label, mask=mask) for label, mask in enumerate(masks)]
    Image.fromarray(np.zeros((side, side, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
    names = [f"class {label}" for label in range(CLASSES)]
    sample = Sample("0", file.getvalue(), boxes=tuple(boxes), classes=names, labels_every_pixel=True)
    dataset = SimpleNamespace(name="data", counts=[1], classes=names, read=lambda *_: [sample])
    scored = ScoredMasks(scores, lambda indices: resized_logits(coarse[indices], (side // stride,) * 2))
    predictor = SimpleNamespace(threshold=0, split=lambda names: [Prompt.of(names)], score_masks=lambda *_: [[scored]])
    before, began = resident("VmRSS"), time.process_time()
    TASKS[task](predictor, TaskData(SimpleNamespace(threshold=None), dataset), 0)
    return resident("VmHWM") - before, time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=1024)
    side = parser.parse_args().side
    for task in TASKS:
        for stride in (4, 1):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                memory, seconds = pool.apply(run, (task, side, stride))
            print(f"RESULT {task}, logits of {side // stride} px: {memory:.0f} MiB more, {seconds:.1f} s of CPU")


if __name__ == "__main__":
    main()
