"""Run folders with made-up curves and scores, for the tests of reports. They hold no weights."""

import json
import math

from tests.support import runs
from vlp.config.trainer_state import TrainerState, write_state
from vlp.evaluation.intervals import wilson
from vlp.hub.folder import write_config
from vlp.report.history import History

PACE = (
    "123.4 samples a second: 36% waiting for data, 64% computing, 0% communicating; 14% of the device's matrix rate; "
    "1.0 GB at the peak.\nThe bottleneck is the data. Try data.workers=2 (now 1)."
)
FALLING = (2.7, 2, 1.5, 1, 0.9)


def history(folder, *keys, scores=None, losses=FALLING, chance=0.1, images=1000, finished=True, data="one"):
    """Writes a run that logs every 100 steps, and reads it. `scores` has each evaluation's top1, from step 0 on."""
    scores, last = scores or {}, 100 * len(losses)
    evaluations = {name: {"task": "classification", "data": "scenes:classes"} for name in scores}
    steps = f"train.steps={last if finished else 2 * last}"
    recipe = runs.tiny(steps, f"eval={json.dumps(evaluations)}", *keys).model_dump(mode="json")
    state = TrainerState({}, last, last, recipe=recipe, pace=PACE)
    state.start_evaluations = {name: {"fingerprint": data} for name in scores}
    lines = {
        100 * n: {"loss": loss, "grad_norm": loss, "lr": 1e-3 / n, "samples_per_s": 400 + n}
        for n, loss in enumerate(losses, start=1)
    }
    for name, values in scores.items():
        key, state.start_scores[name] = f"eval/{name}/top1", {"top1": values[0]}
        points = [(100 * math.ceil(len(losses) * n / (len(values) - 1)), value) for n, value in enumerate(values)]
        for step, value in points[1:]:
            lines[step][key] = value
        if images:
            state.estimates[key] = [(step, *wilson(value, images)) for step, value in points]
        if chance:
            state.chance[key] = chance
    write_state(folder / f"checkpoints/step-{last:08d}", state)
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": step} | lines[step]) + "\n" for step in lines))
    if finished:
        (folder / "model").mkdir()
        result = {"step": last, "scores": {name: {"top1": values[-1]} for name, values in scores.items()}}
        started = {"start_scores": state.start_scores, "evaluations": state.start_evaluations}
        write_config(folder / "model", recipe["model"], result | started)
    return History.read(folder)
