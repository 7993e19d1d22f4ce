"""What the comparison of several runs says first: a row for each run, and which of them leads."""

from collections.abc import Sequence
from typing import NamedTuple

from data_pipelines.pages import Verdict
from vlp.report.bottleneck import Bottleneck, bottleneck
from vlp.report.findings import all_warnings
from vlp.report.history import EVAL, History
from vlp.report.scores import ScoreCurve, all_scores, main_scores
from vlp.report.verdict import verdict


class ComparedRun(NamedTuple):
    """A run's row in the comparison."""

    name: str
    """Without the folder that holds all the runs."""
    history: History
    verdict: Verdict
    scores: dict[str, ScoreCurve]
    """By their titles."""
    bottleneck: Bottleneck | None
    warnings: list[str]

    def score_outside(self, titles: Sequence[str]) -> ScoreCurve | None:
        """Its first score, if it has none of those that `titles` names."""
        return None if self.scores.keys() & titles else next(iter(self.scores.values()), None)


def shared_folder(runs: Sequence[History]) -> str:
    """With its last slash, or empty."""
    folder = runs[0].name
    while folder and not (folder.endswith("/") and all(run.name.startswith(folder) for run in runs)):
        folder = folder[:-1]
    return folder


def compared(runs: Sequence[History]) -> list[ComparedRun]:
    folder = shared_folder(runs)
    return [
        ComparedRun(
            run.name.removeprefix(folder),
            run,
            verdict(run),
            {curve.title: curve for curve in all_scores(run)},
            bottleneck(run),
            all_warnings(run),
        )
        for run in runs
    ]


def main_titles(runs: Sequence[History]) -> list[str]:
    """Those of the main scores. The ones that most runs have come first."""
    titles = [curve.title for run in runs for curve in main_scores(run)]
    return sorted(dict.fromkeys(titles), key=titles.count, reverse=True)


def shared_titles(rows: Sequence[ComparedRun], titles: Sequence[str]) -> list[str]:
    """Those of `titles` that at least two runs have."""
    return [title for title in titles if sum(title in row.scores for row in rows) > 1]


def leader(rows: Sequence[ComparedRun], titles: Sequence[str]) -> Verdict:
    """By the first of the scores that `titles` names. Runs that were scored on different data are not ranked."""
    scored = [(row, row.scores[titles[0]]) for row in rows if titles and titles[0] in row.scores]
    if len(scored) < 2 or not scored[0][1].has_direction:
        return Verdict("neutral", "No ranking", "No two of these runs have a score that can be compared.")
    curve = scored[0][1]
    settings = [row.history.evaluation_settings(curve.evaluation) for row, _ in scored if curve.name.startswith(EVAL)]
    if any(other != settings[0] for other in settings):
        reason = f"The runs' evaluations named {curve.evaluation} differ in their data or settings."
        return Verdict("warning", "No ranking", reason)
    ranked = sorted(((row, curve.result) for row, curve in scored), key=lambda pair: pair[1].signed, reverse=True)
    (first, best), (second, next_best) = ranked[:2]
    evidence = (
        f"On {curve.evaluation}, {curve.metric} is {best} for {_named(first)} and {next_best} for {_named(second)}"
    )
    if len(ranked) > 2:
        evidence += f", the best two of {len(ranked)}"
    if best.clearly_beats(next_best):
        return Verdict("good", f"{first.name} leads", f"{evidence}.")
    return Verdict("neutral", "No clear leader", f"{evidence}. That is too close to tell them apart.")


def _named(row: ComparedRun) -> str:
    return row.name if row.history.is_finished else f"{row.name} (unfinished)"
