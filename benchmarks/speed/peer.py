"""Runs open_clip's own trainer, and prints when each of its steps ended, as JSON.

python -m benchmarks.speed.peer [MODEL.json] OPEN_CLIP_TRAIN_FLAGS...
"""

import json
import sys
import time

import open_clip
import torch
from open_clip_train.main import main
from torch.optim.optimizer import register_optimizer_step_post_hook


def seconds_at_each_step(flags):
    """On a GPU the times are the device's, so that taking them holds nothing up."""
    marks = []

    def mark(*_):
        if torch.cuda.is_available():
            marks.append(torch.cuda.Event(enable_timing=True))
            marks[-1].record()
        else:
            marks.append(time.perf_counter())

    register_optimizer_step_post_hook(mark)
    main(flags)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return [marks[0].elapsed_time(event) / 1000 for event in marks]
    return [clock - marks[0] for clock in marks]


if __name__ == "__main__":
    if sys.argv[1].endswith(".json"):
        open_clip.add_model_config(sys.argv.pop(1))
    print(json.dumps(seconds_at_each_step(sys.argv[1:])))
