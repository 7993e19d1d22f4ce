"""What `vlp report` prints: a row for each figure or score, and a column for each run."""

from collections.abc import Iterator, Sequence
from typing import Any

from vlp.config.aliases import with_released_metrics
from vlp.config.metrics import shown_score
from vlp.report.findings import all_warnings
from vlp.report.history import EVAL, History
from vlp.report.verdict import verdict

_FIGURES = {
    "step": ("step", "{:,}"),
    "samples": ("samples seen", "{:,}"),
    "loss": ("last loss", "{:.4f}"),
    "samples_per_s": ("samples a second (median)", "{:,.1f}"),
    "bad_samples": ("bad samples", "{:,}"),
}


def summary(run: History) -> dict[str, Any]:
    """A line of `vlp report --json`."""
    return {
        "run": run.name,
        "finished": run.is_finished,
        "verdict": str(verdict(run)),
        "step": run.step,
        "samples": run.samples,
        "loss": run.last_loss,
        "samples_per_s": run.speed,
        "bad_samples": run.bad_samples,
        "scored_step": run.scored_step,
        "scores": with_released_metrics(run.scores),
        "start_scores": with_released_metrics(run.start_scores),
        "warnings": all_warnings(run),
    }


def figure_rows(runs: Sequence[History]) -> Iterator[list[str]]:
    summaries = list(map(summary, runs))
    yield ["status", *("finished" if run.is_finished else "unfinished" for run in runs)]
    for key, (label, template) in _FIGURES.items():
        yield [label, *("" if figures[key] is None else template.format(figures[key]) for figures in summaries)]


def score_rows(runs: Sequence[History]) -> Iterator[list[str]]:
    """A cell has the score at step 0, then the result's or the latest."""
    names = dict.fromkeys(name for run in runs for name in run.scores)
    if not names:
        return
    columns = [{0: run.start_scores, run.scored_step: run.scores} for run in runs]
    yield ["scored at step", *(" → ".join(f"{step:,}" for step in by_step if by_step[step]) for by_step in columns)]
    for name in names:
        metric = name.rpartition("/")[2]
        row = [name.removeprefix(EVAL)]
        for by_step in columns:
            row.append(" → ".join(shown_score(metric, scores[name]) for scores in by_step.values() if name in scores))
        yield row
