"""The training loop."""

import copy
import math
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from data_pipelines.batch import Batch
from data_pipelines.files import atomic, remove_partial
from data_pipelines.hashing import stable_hash
from data_pipelines.progress import console
from vlp import ranks
from vlp.evaluation.tasks import Evaluation
from vlp.hub.folder import read_model, write_model
from vlp.model import Model
from vlp.train import launch, setup
from vlp.train.checkpoint import restore_optimiser, save_checkpoint
from vlp.train.gradient_cache import accumulate_gradient
from vlp.train.optimiser import AVERAGE, learning_rate, schedule
from vlp.train.readout import Readout
from vlp.train.recipe import to_yaml
from vlp.train.recipe_files import flattened
from vlp.train.reporting import Reporter, say, say_result
from vlp.train.resuming import find_start
from vlp.train.run_folder import RunFolder
from vlp.train.settings import Recipe


class Trainer:
    def __init__(self, recipe: Recipe, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.folder = RunFolder(Path(recipe.out).expanduser())
        stream = setup.open_stream(recipe)
        checkpoint, self.state = find_start(self.folder, recipe, stream)
        self.method = read_model(checkpoint) if checkpoint else setup.starting_method(recipe)
        self.recipe = recipe.model_copy(update={"model": self.method.settings})
        self.loader = setup.build_loader(recipe, stream, self.method, accelerator.device)
        launch.leave_cores_to(self.loader.workers)
        wanted = recipe.eval if recipe.train.eval_every else {}
        self.evaluations = {name: Evaluation(settings) for name, settings in wanted.items()}
        # Evaluation runs on a plain copy: the ranks' work differs in length, which ZeRO-3 cannot follow.
        self._plain_copy = copy.deepcopy(self.method) if self.evaluations else None
        setup.announce(recipe, self.method, self.loader, accelerator)
        self.engine = setup.build_engine(recipe, self.method, accelerator, len(self.loader.slots))
        if checkpoint:
            restore_optimiser(checkpoint, self.engine, self.state)
            say(f"Resuming from step {self.state.step:,}.")
        self._timed_from = self.state.step, time.perf_counter()

    def run(self) -> None:
        first, last = self.state.step + 1, self.recipe.train.steps
        self._open_folder()
        reporter = Reporter(self.folder.metrics, self.accelerator, self.state.step, last)
        with reporter, closing(self.loader.steps(first, last)) as steps:
            behind = None
            for step, batches in enumerate(steps, start=first):
                readout = self._queue_step(step, batches)
                if behind:
                    self._settle(behind, reporter)
                behind = readout
                # What reads the weights cannot lag behind them.
                if self._is_due(step, self.recipe.train.save_every) or self._evaluates(step):
                    self._settle(readout, reporter)
                    behind = None
        self._save_result()

    def _queue_step(self, step: int, batches: Sequence[Batch]) -> Readout:
        """Nothing in here waits for the device."""
        schedule(self.engine.optimiser, self.recipe, step)
        readings = accumulate_gradient(self.engine, batches, stable_hash(self.recipe.seed, step))
        readings["grad_norm"] = self.engine.step() / ranks.count()
        replaced = [bad for batch in batches for bad in batch.replaced]
        for bad in replaced:
            console.print(f"Replaced {bad}")
        placed = (
            pair
            for slots, batch in zip(self.loader.slots, batches, strict=True)
            for pair in zip(slots, batch.keys, strict=True)
        )
        digest = sum(stable_hash(*pair) % 2**32 for pair in placed)
        return Readout(step, readings, {"bad_samples": len(replaced), "samples_digest": digest})

    def _settle(self, readout: Readout, reporter: Reporter) -> None:
        step, values, settings = readout.step, dict[str, Any](readout.wait()), self.recipe.train
        self.state.step = step
        self.state.updates += math.isfinite(values["grad_norm"])
        self.state.bad_samples += int(values["bad_samples"])
        reporter.advance(step)
        if self._is_due(step, settings.log_every) or self._evaluates(step):
            since_step, since = self._timed_from
            values.update(
                lr=learning_rate(self.recipe, step),
                samples_per_s=(step - since_step) * settings.batch_size / (time.perf_counter() - since),
                bad_samples=self.state.bad_samples,
                samples_digest=f"{int(values['samples_digest']) % 2**32:08x}",
            )
            reporter.log(step, values | (self._evaluate(step) if self._evaluates(step) else {}))
            self._timed_from = step, time.perf_counter()
        if self._is_due(step, settings.save_every):
            reporter.sync()
            save_checkpoint(self.folder.checkpoint(step), self.engine, self.method, self.state)

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.recipe.train.steps or (every > 0 and step % every == 0)

    def _evaluates(self, step: int) -> bool:
        return bool(self.evaluations) and self._is_due(step, self.recipe.train.eval_every)

    def _evaluate(self, step: int) -> dict[str, float]:
        assert self._plain_copy is not None
        self._plain_copy.load_state_dict(self._result_weights(everywhere=True))
        model, figures = Model(self._plain_copy.to(self.accelerator.device)), {}
        for name, evaluation in self.evaluations.items():
            result = evaluation.run(model, self.loader.workers)
            say_result(name, step, result)
            figures.update({f"eval/{name}/{metric}": value for metric, value in result.metrics.items()})
        self._plain_copy.cpu()
        return figures

    def _result_weights(self, everywhere: bool = False) -> dict[str, Any]:
        return self.engine.weights(AVERAGE if self.recipe.optim.ema else None, everywhere) | self.engine.buffers()

    def _open_folder(self) -> None:
        if ranks.is_first():
            self.folder.checkpoint_folder.mkdir(parents=True, exist_ok=True)
            remove_partial(self.folder.path)
            remove_partial(self.folder.checkpoint_folder)
            with atomic(self.folder.recipe) as scratch:
                scratch.write_text(to_yaml(self.recipe), encoding="utf-8")
        settings = {key: str(value) for key, value in flattened(self.recipe.model_dump(mode="json")).items()}
        self.accelerator.init_trackers(
            "vlp", settings, {"wandb": {"dir": self.folder.path, "name": self.folder.path.name}}
        )

    def _save_result(self) -> None:
        weights = self._result_weights()
        if ranks.is_first():
            with atomic(self.folder.model) as scratch:
                write_model(scratch, self.method, weights)
        say(f"Saved the model in {self.folder.model}.")
