"""`vlp report`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from data_pipelines.errors import InputError, explained
from data_pipelines.outputs import output_file
from data_pipelines.progress import console, one_line
from vlp.cli.options import AsJson
from vlp.cli.printing import print_table

if TYPE_CHECKING:
    from vlp.modeling.panels import Panel
    from vlp.report.history import History

_MAX_RUNS, _RUNS_TO_A_TABLE = 50, 5
_DEFAULT_OUT = Path("comparison.html")


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run folders or their URLs, finished or not.")],
    out: Annotated[Path, Option(help="The .html file to write.")] = _DEFAULT_OUT,
    as_json: AsJson = False,
) -> None:
    """Compare runs: their scores, curves, warnings and recipes.

    Given one run, and neither --out nor --json, it also rebuilds that run's own report.html.
    """
    if out.suffix.lower() != ".html" or out.is_dir():
        raise InputError(f"{out}: a report's name ends in .html.")
    if len(runs) > _MAX_RUNS:
        raise InputError(f"A report takes at most {_MAX_RUNS} runs, and these are {len(runs):,}.")
    from vlp.config.run_folder import location_of
    from vlp.report import page, tables
    from vlp.report.history import History
    from vlp.report.rebuilding import redrawn_panels

    path = output_file(out, page.COMPARISON)
    histories = [History.read(run) for run in dict.fromkeys(location_of(str(run)) for run in runs)]
    if len(histories) > 1:
        page.write_comparison(path, histories)
    else:
        panels = [] if as_json else redrawn_panels(histories[0])  # Scripts poll with --json, so it loads no model.
        page.write_run_report(path, histories[0], panels, page.COMPARISON)
        if out == _DEFAULT_OUT and not as_json:
            _rebuild_in_place(histories[0], panels)
    if as_json:
        print(*(json.dumps(tables.summary(run)) for run in histories), sep="\n")
    else:
        _print_runs(histories)
    console.print(f"Wrote {path}.")


def _rebuild_in_place(run: "History", panels: Sequence["Panel"]) -> None:
    from vlp.config.run_folder import RunFolder
    from vlp.report.page import write_run_report

    has_pictures = any(panel.pictures for panel in panels)
    if panels and not has_pictures:
        console.print(one_line(panels[-1].title))
    if run.folder is None:
        return
    path = RunFolder(run.folder).report
    try:
        if not has_pictures and path.is_file() and b"<img" in path.read_bytes():
            console.print(f"Left {path} as it is, so that it keeps its sample predictions.")
        else:
            write_run_report(path, run, panels)
            console.print(f"Rebuilt {path}.")
    except (InputError, OSError) as error:  # Such as another user's run, which can still be read.
        console.print(one_line(f"Did not rebuild the run's own report: {explained(error)}"))


def _print_runs(runs: Sequence["History"]) -> None:
    from vlp.report import tables
    from vlp.report.findings import all_warnings
    from vlp.report.recipes import difference_rows
    from vlp.report.verdict import verdict

    heading = ["", *(run.name for run in runs)]
    rows = [heading, *tables.figure_rows(runs), *tables.score_rows(runs), *difference_rows(runs)]
    for first in range(1, len(heading), _RUNS_TO_A_TABLE):
        print_table([row[0], *row[first : first + _RUNS_TO_A_TABLE]] for row in rows)
        print()
    for run in runs:
        for line in (verdict(run), *all_warnings(run)):
            print(one_line(f"{run.name}: {line}"))
