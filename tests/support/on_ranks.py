"""Run under a launcher: trains several tiny runs in one launch, switching ZeRO stage between them.

Takes a JSON file that maps each run's folder to its `overrides`, its accelerate `environment`, and optionally a
checkpoint to `resume` from. Leaves launch.json in each folder, to show what the run really ran under.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

from accelerate.state import AcceleratorState

from tests.support import runs
from vlp import ranks
from vlp.train import doctor, launch
from vlp.train.trainer import Trainer


def run(out, overrides, resume=None, gradient=False, nan_at=None, recipe=runs.TINY):
    recipe = runs.tiny(f"out={out}", *overrides, recipe=recipe)
    accelerator = launch.start(recipe.train.precision)
    if ranks.is_first():
        out.mkdir(parents=True, exist_ok=True)
        if resume:
            shutil.copytree(resume, out / "checkpoints" / Path(resume).name)
    ranks.collect(None)
    if gradient:
        facts = {"error": doctor.gradient_error(recipe, accelerator), "stage": launch.zero_stage(accelerator)}
    else:
        trainer = Trainer(recipe, accelerator)
        with runs.infinite_loss_at(nan_at):
            trainer.run()
        wrapped = trainer.engine.forward
        zero = type(wrapped).__name__ == "DeepSpeedEngine"
        facts = {
            "engine": type(wrapped).__name__,
            "stage": int(wrapped.zero_optimization_stage()) if zero else 0,
            "offload": zero
            and wrapped.zero_offload_optimizer() is not None
            and wrapped.zero_offload_optimizer().device == "cpu",
            "dtype": str(next(wrapped.parameters()).dtype),
        }
    if ranks.is_first():
        (out / "launch.json").write_text(json.dumps({"ranks": ranks.count(), **facts}))
    AcceleratorState._reset_state(reset_partial_state=True)


if __name__ == "__main__":
    for folder, job in json.loads(Path(sys.argv[1]).read_text()).items():
        print(f"== {folder}", file=sys.stderr)
        with mock.patch.dict(os.environ, job.pop("environment")):
            run(Path(folder), **job)
