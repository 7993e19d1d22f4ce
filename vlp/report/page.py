"""Writes a run's report, or a comparison of runs, as one HTML file with no script and no link."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_pipelines.outputs import FileKind, page_mark
from data_pipelines.pages import write_page
from vlp.config.metrics import is_fraction
from vlp.config.run_folder import RUN_REPORT
from vlp.modeling.family import family_of
from vlp.modeling.panels import Panel
from vlp.report.bottleneck import bottleneck
from vlp.report.comparison import compared, leader, main_titles, shared_folder, shared_titles
from vlp.report.curves import result_charts, training_charts
from vlp.report.findings import all_warnings
from vlp.report.history import History
from vlp.report.recipes import difference_rows, recipe_rows
from vlp.report.scores import all_scores, main_scores
from vlp.report.verdict import verdict

COMPARISON = FileKind.opening_with("a comparison", re.escape(page_mark("report")).encode())
_COMMANDS = {RUN_REPORT: "train", COMPARISON: "report"}
_SCORE_COLUMNS = 2


def write_run_report(path: Path, run: History, panels: Sequence[Panel], kind: FileKind = RUN_REPORT) -> None:
    values = {
        "name": Path(run.name).resolve().name,
        "run": run,
        "description": family_of(run.recipe.model).description,
        "verdict": verdict(run),
        "main_scores": main_scores(run),
        "is_fraction": is_fraction,
        "bottleneck": bottleneck(run),
        "warnings": all_warnings(run),
        "result_charts": list(result_charts([run])),
        "panels": panels,
        "all_scores": all_scores(run),
        "training_charts": list(training_charts([run])),
        "skipped_data": list(_skipped_data(run)),
        "recipe_rows": list(recipe_rows(run)),
    }
    write_page(path, kind, _COMMANDS[kind], "vlp.report", "report.html", **values)


def write_comparison(path: Path, runs: Sequence[History]) -> None:
    rows, titles = compared(runs), main_titles(runs)
    columns = shared_titles(rows, titles)[:_SCORE_COLUMNS]
    values = {
        "folder": shared_folder(runs),
        "rows": rows,
        "leader": leader(rows, titles),
        "columns": columns,
        "other_scores": [row.score_outside(columns) for row in rows],
        "all_titles": list(dict.fromkeys(title for row in rows for title in row.scores)),
        "result_charts": list(result_charts(runs)),
        "training_charts": list(training_charts(runs)),
        "differences": list(difference_rows(runs)),
        "skipped_data": [list(_skipped_data(run)) for run in runs],
    }
    write_page(path, COMPARISON, _COMMANDS[COMPARISON], "vlp.report", "comparison.html", **values)


def _skipped_data(run: History) -> Iterator[str]:
    state = run.state
    if run.bad_samples:
        causes = "".join(f" {count:,}: {cause}." for cause, count in Counter(state.bad_causes).most_common())
        yield f"Bad samples that training replaced: {run.bad_samples:,}.{causes}"
    yield from (f"For example, {example}" for example in state.bad_examples)
    for name, skipped in state.skipped_in_evaluations.items():
        yield from (f"The evaluation {name} skipped {count:,}: {cause}." for cause, count in skipped.items())
