"""What a report concludes and suggests, on made-up runs."""

import math
import re
from dataclasses import replace

import pytest

from tests.support import runs
from tests.support.made_up_runs import FALLING, history
from vlp.config.trainer_state import TrainerState
from vlp.evaluation.checkpoint_scores import CheckpointScores, scores_file, write_scores
from vlp.report.bottleneck import bottleneck
from vlp.report.chart import Chart, Series
from vlp.report.comparison import compared, leader, main_titles
from vlp.report.findings import findings
from vlp.report.history import History
from vlp.report.recipes import difference_rows
from vlp.report.scores import main_scores
from vlp.report.verdict import verdict
from vlp.train.health import BadSamples, SkippedSteps

STUCK = [math.log(16)] * 5


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (
            {"scores": {"a": [0.1, 0.8]}},
            "The model learned. On a, top1 went from 10.0% to 80.0%, where chance is 10.0%.",
        ),
        ({"scores": {"a": [0.1, 0.8]}, "finished": False}, "Learning. "),
        ({"scores": {"a": [0.1, 0.8]}, "images": None, "chance": None}, "The model learned. "),
        ({"scores": {"a": [0.501, 0.5]}, "chance": 0.5}, "At chance. On a, top1 is 50.0%, too close to chance (50.0%)"),
        ({"scores": {"a": [0.0, 0.11]}}, "At chance. "),
        ({"scores": {"a": [0.0, 0.11]}, "images": 100_000}, "The model learned. "),
        ({"scores": {"a": [0.1, 0.02]}}, "Worse than chance. "),
        ({"scores": {"a": [0.7, 0.71]}}, "No clear change. On a, top1 went from 70.0% to 71.0%"),
        ({"scores": {"a": [0.7, 0.6]}}, "Worse than at the start. On a, top1 went from 70.0% to 60.0%"),
        ({"scores": {"a": [0.1, 0.8], "b": [0.7, 0.6]}}, "Mixed. On a, top1 went from 10.0% to 80.0%"),
        ({"scores": {"a": [0.1, 0.1], "b": [0.1, 0.6]}}, "Mixed. On b, top1 went from 10.0% to 60.0%"),
        ({"scores": {"a": [0.1, 0.8, 0.6]}}, "Overfitting. On a, top1 went from 80.0% at step 300 to 60.0%, while"),
        ({"scores": {"a": [0.1, 0.8, 0.6]}, "losses": [1, 0.9, 0.9, 1, 1.2]}, "Past its best. "),
        ({"scores": {"a": [0.1, 0.8, 0.7]}, "images": 20}, "The model learned. "),
        ({"scores": {"a": [0.1, 0.8]}, "losses": [2, 1, 1, 2, 9]}, "Diverging. The loss has risen from 1.00 to 9.00."),
        ({"losses": [*FALLING, None], "finished": False}, "Diverged. The loss was not finite at step 600"),
        ({"scores": {"a": [1, 1]}, "chance": 1}, "No verdict. On a, every guess is right."),
        ({"losses": STUCK}, "At chance. The loss is stuck at 2.77"),
        ({"losses": [5] * 5}, "Not learning. "),
        ({}, "No evaluation. The training loss went from 2.7 to 0.9."),
    ],
)
def test_the_verdict_follows_the_scores_their_intervals_and_the_loss(tmp_path, run, expected):
    assert str(verdict(history(tmp_path, **run))).startswith(expected)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({"scores": {"a": [0.1, 0.9]}}, "y leads. On a, top1 is 90.0% for y and 80.0% for x."),
        ({"scores": {"a": [0.1, 0.9]}, "finished": False}, "y leads. On a, top1 is 90.0% for y (unfinished) and"),
        ({"scores": {"a": [0.1, 0.81]}}, "No clear leader. "),
        ({"scores": {"a": [0.1, 0.9]}, "data": "other"}, "No ranking. The runs' evaluations named a differ"),
        ({}, "No ranking. No two"),
    ],
)
def test_a_run_leads_only_by_a_clear_margin_on_the_same_data(tmp_path, second, expected):
    both = [history(tmp_path / "x", scores={"a": [0.1, 0.8]}), history(tmp_path / "y", **second)]
    assert str(leader(compared(both), main_titles(both))).startswith(expected)


@pytest.mark.parametrize(
    ("shares", "stored", "name", "advice"),
    [
        ((12, 88, 0), "the data. Try a.", "computing", "Waiting for data also takes 12%. Try a."),
        ((2, 68, 30), "communication. Try a.", "computing", "Communicating also takes 30%. Try a."),
        ((50, 50, 0), "the data. Try a.", "the data", "Try a."),
        ((12, 88, 0), "computing. Waiting for data also takes 12%.", "computing", "Waiting for data also takes 12%."),
        (
            (15, 25, 60),
            "communication. Waiting for data also takes 15%.",
            "communication",
            "Waiting for data also takes 15%.",
        ),
    ],
)
def test_the_bottleneck_is_the_largest_part_of_a_step_in_older_runs_too(shares, stored, name, advice):
    split = "{}% waiting for data, {}% computing, {}% communicating".format(*shares)
    run = stepped({}, pace=f"9.0 samples a second: {split}; 1.0 GB at the peak.\nThe bottleneck is {stored}")
    assert bottleneck(run)[:2] == (name, advice)


def test_a_run_that_is_scored_only_by_a_watching_job_has_a_verdict(tmp_path):
    history(tmp_path)
    scored = {"metrics": {"top1": 0.6}, "intervals": {"top1": [0.55, 0.65]}, "chance": {"top1": 0.1}}
    steps = {500: {"training": "", "protocol": {}, **scored}}
    write_scores(scores_file(str(tmp_path), "a"), CheckpointScores(title="pets", main_metric="top1", steps=steps))
    run = History.read(tmp_path)
    assert str(verdict(run)) == "Above chance. On pets, top1 is 60.0%, where chance is 10.0%."
    assert main_scores(run)[0].result.interval == (0.55, 0.65)


def stepped(curves, *keys, **state):
    points = {name: [(100 * n, value) for n, value in enumerate(values, 1)] for name, values in curves.items()}
    return History("run", runs.tiny("train.steps=5000", *keys), TrainerState({}, **state), points, {})


def assert_suggests(warning, recipe, *expected):
    """Each suggestion can be typed as it stands, and its present value is the recipe's."""
    suggestions = re.findall(r"([\w.]+)=(\S+) \(now (\S+)\)", warning)
    assert [f"{key}={new}" for key, new, _ in suggestions] == list(expected)
    for key, new, now in suggestions:
        assert recipe(f"{key}={now}") == recipe() != recipe(f"{key}={new}")


DINO = ("model={family: self_distillation, objective: {kind: dino}}",)
LOWER_LR = "optim.lr=0.0003"


@pytest.mark.parametrize(
    ("curves", "keys", "state", "expected"),
    [
        ({"loss": STUCK}, (), {}, [LOWER_LR]),
        ({"loss": [5] * 5}, ("optim.lr=1e-4",), {}, ["optim.lr=3e-05"]),
        ({"loss": [2.8, 1, 1, 2, 9]}, ("optim.lr=5",), {}, ["optim.lr=0.01"]),
        ({"loss": [2] * 10 + [1] * 30 + [3] + [1] * 9}, (), {}, [LOWER_LR, "optim.betas=[0.9,0.95]"]),
        ({"spread": [0.001] * 5}, DINO, {}, [LOWER_LR]),
        ({"teacher_entropy": [1] * 5}, DINO, {}, ["model.objective.teacher_temperature=0.02"]),
        ({"eval/a/top1": [0.8, 0.6]}, (), {}, ["result.keep=best"]),
        ({"eval/a/top1": [0.8, 0.8], "eval/b/top1": [0.8, 0.6]}, (), {}, ["train.steps=100"]),
        ({"eval/a/top1": [0.6]}, ("init=start",), {}, [LOWER_LR, "result.start_fraction=0.5"]),
        ({}, (), {"step": 10, "updates": 5}, [LOWER_LR]),
        ({"lr": [1e-3]}, (), {}, [LOWER_LR]),
        ({}, (), {"step": 10, "updates": 10, "bad_samples": 8}, ["data.max_bad_fraction=0.01"]),
    ],
)
def test_a_warning_gives_a_setting_to_try_and_its_present_value(curves, keys, state, expected):
    run = stepped(curves, *keys, **state)
    if run.recipe.init:
        run.curves["eval/a/top1"].insert(0, (0, 0.8))
    (warning,) = findings(run)
    assert_suggests(warning, lambda *more: runs.tiny("train.steps=5000", *keys, *more), *expected)


def test_lost_phrases_suggest_a_longer_text():
    def recipe(*keys):
        return runs.tiny("model.tokenizer.length=20", *keys, recipe=runs.GROUNDING)

    (warning,) = findings(replace(stepped({}, counts={"lost_spans": 3}), recipe=recipe()))
    assert_suggests(warning, recipe, "model.tokenizer.length=40")


def test_the_trainers_own_warnings_give_a_setting_too(capsys):
    def in_fp16(*keys):
        return runs.tiny("train.precision=fp16", *keys)

    skipped = SkippedSteps(in_fp16(), fp16=True)
    assert skipped.problem_after(1, 1.0, math.inf) is None
    for text in (" ".join(capsys.readouterr().err.split()), skipped.advice):
        assert_suggests(text, in_fp16, LOWER_LR, "train.precision=fp32")
    bad = BadSamples(runs.tiny(), TrainerState({}))
    assert_suggests([bad.problem_after(4) for _ in range(30)][-1], runs.tiny, "data.max_bad_fraction=0.5")


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [-1e-9, 1e30], [5e-4, 4.9999e-4], list(range(100_000))])
def test_a_chart_keeps_its_line_inside_and_small(values):
    points = Chart("title", [Series([]), Series(list(enumerate(values)))]).lines[1].points
    assert 0 < len(points) <= 300 and all(0 <= x <= 100 and 0 <= y <= 100 for x, y in points)


@pytest.mark.parametrize(
    ("values", "as_percent", "ends"),
    [
        ([0, 0], True, ("0%", "10%")),
        ([1, 0.999], True, ("90%", "100%")),
        ([0, 1], True, ("0%", "100%")),
        ([0.501, 0.5], True, ("44%", "56%")),
        ([0, 0], False, ("0", "1")),
        ([2.771, 2.770], False, ("2.6", "3")),
    ],
)
def test_an_axis_neither_magnifies_a_tiny_change_nor_shows_impossible_values(values, as_percent, ends):
    ticks = Chart("title", [Series(list(enumerate(values)))], as_percent).y_ticks
    assert (ticks[0][1], ticks[-1][1]) == ends


def test_long_values_show_where_each_differs_from_each_other():
    paths = [f"{'a/' * 150}{middle}{'/b' * 150}{end}" for middle, end in (("one", ""), ("one", "2"), ("two", ""))]
    ((key, *cells),) = difference_rows([stepped({}, f"data.train={path}") for path in paths])
    assert key == "data.train" and len(set(cells)) == 3 and max(map(len, cells)) < 150
    assert "a/one/b" in cells[0] and "/b/b2 (" in cells[1] and "a/two/b" in cells[2]


@pytest.mark.parametrize(("scores", "is_warned_of"), [([0.0004, 0.0001], False), ([0.5, 0.49], True)])
def test_a_fall_too_small_to_show_is_not_warned_of(tmp_path, scores, is_warned_of):
    run = history(tmp_path, scores={"a": scores}, chance=None)
    run = replace(run, recipe=run.recipe.model_copy(update={"init": "start"}))
    assert any("worse than its start" in str(finding) for finding in findings(run)) == is_warned_of
