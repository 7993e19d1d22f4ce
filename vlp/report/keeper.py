"""Keeps a run's report.html current."""

from collections.abc import Sequence

from accelerate import Accelerator

from data_pipelines.errors import first_words
from data_pipelines.sample import Collection
from vlp import ranks
from vlp.methods.method import Method
from vlp.report.findings import findings
from vlp.report.history import History
from vlp.report.page import write_run_report
from vlp.report.showcase import Showcase
from vlp.train.checkpoint import TrainerState
from vlp.train.judge import evaluation_precision
from vlp.train.reporting import say
from vlp.train.run_folder import RunFolder
from vlp.train.settings import Recipe


class ReportKeeper:
    """All ranks must call it. The first does the work."""

    def __init__(
        self,
        folder: RunFolder,
        method: Method,
        evaluated: Sequence[Collection],
        trained_on: Sequence[Collection],
        accelerator: Accelerator,
    ) -> None:
        self._folder, self._device, self._precision = folder, accelerator.device, evaluation_precision(accelerator)
        self._showcase = Showcase(method, evaluated, trained_on) if ranks.is_first() else None

    def update(self, recipe: Recipe, state: TrainerState) -> None:
        """With the predictions of the result, or else of the newest checkpoint. Prints the report's warnings."""
        ranks.on_first(lambda: self._write(recipe, state))

    def _write(self, recipe: Recipe, state: TrainerState) -> None:
        assert self._showcase
        folder = self._folder
        newest = next((one for one in (folder.model, *reversed(folder.checkpoints())) if one.exists()), None)
        exhibits = self._showcase.exhibits(newest, self._device, self._precision) if newest else []
        try:
            write_run_report(folder.report, history := History.of(folder, recipe, state), exhibits)
            warnings = findings(history)
        except Exception as error:  # It must neither stop a run, nor hide why one is stopping.
            warnings = [f"{folder.report} could not be written: {first_words(error)}"]
        for warning in warnings:
            say(f"Warning: {warning}")
