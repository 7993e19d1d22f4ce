"""Where a run's numbers go: metrics.jsonl, the terminal and the trackers. Only the first rank writes."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from accelerate import Accelerator

from data_pipelines.files import atomic
from data_pipelines.progress import console, progress_bar
from vlp import ranks
from vlp.evaluation.result import Result, shown_score
from vlp.train.run_folder import RunFolder

_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    if ranks.is_first():
        console.print(message)


def say_result(name: str, when: str, result: Result) -> None:
    figures = "  ".join(f"{metric} {shown_score(metric, value)}" for metric, value in result.metrics.items())
    skipped = sum(result.protocol["skipped"].values())
    counts = f"{result.protocol['images']:,} images" + (f", {skipped:,} skipped" if skipped else "")
    say(f"{when}  {name} ({counts}):  {figures}")


class Reporter:
    def __init__(self, folder: RunFolder, accelerator: Accelerator, resumed_at: int, steps: int) -> None:
        self._folder, self._accelerator, self._steps = folder, accelerator, steps
        self._bar = progress_bar(ranks.is_first())
        self._task = self._bar.add_task("Training", total=steps, completed=resumed_at)
        self._last_line = -math.inf
        if ranks.is_first():
            _forget_after(folder.metrics, resumed_at or -1)  # A fresh start evaluates step 0 again.

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._bar.stop()

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if not ranks.is_first():
            return
        # JSON has no NaN.
        line = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}
        with self._folder.writing(self._folder.metrics), self._folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **line}) + "\n")
        self._accelerator.log({name: v for name, v in line.items() if isinstance(v, int | float)}, step=step)
        if not step:
            return
        rate = values["samples_per_s"]
        summary = f"loss {values['loss']:.4f}  lr {values['lr']:.2e}  {rate:,.{2 if rate < 10 else 0}f} samples/s"
        self._bar.update(self._task, description=summary)
        is_due = step == self._steps or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES
        if is_due and not console.is_terminal:
            self._last_line = time.monotonic()
            say(f"step {step}/{self._steps}  {summary}")


def _forget_after(path: Path, step: int) -> None:
    """Steps past the checkpoint will be run again, and each must appear once."""
    if path.exists():
        with path.open("rb") as old, atomic(path) as scratch, scratch.open("wb") as new:
            for line in old:
                if not line.endswith(b"}\n") or json.loads(line)["step"] > step:
                    break
                new.write(line)
