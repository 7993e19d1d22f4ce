"""What an evaluation's report says: its verdict, and the mistakes that it picks."""

import json

import pytest
import torch

from data_pipelines.dataset.opening import open_dataset
from tests.support import runs
from tests.support.files import jpeg, write_files
from tests.support.given_boxes import phrase_rows, scored
from vlp.evaluation.comparison import ModelScores
from vlp.evaluation.confusion import Confusion
from vlp.evaluation.intervals import Estimate, wilson
from vlp.evaluation.report.verdict import verdict
from vlp.evaluation.result import Result
from vlp.evaluation.tasks import detection, phrase_grounding
from vlp.evaluation.tasks.box_mistakes import FALSE, MISSED, WRONG


def verdict_on(values, metric="top1", chance=0.1, confusion=None):
    levels = {metric: chance} if chance else {}
    results = [Result({metric: wilson(value, 100)}, {}, (), confusion, levels) for value in values]
    return verdict([ModelScores(f"m{number}", result, []) for number, result in enumerate(results)])


@pytest.mark.parametrize(
    ("values", "options", "tone", "words"),
    [
        ([0.6], {}, "good", "The model is clearly better than guessing."),
        ([0.14], {}, "bad", "not clearly better than guessing"),
        ([0.01], {}, "bad", "worse than guessing"),
        ([1], {"chance": 1}, "warning", "Every guess is right"),
        ([0.33], {"metric": "acc50", "chance": None}, "neutral", "expect 24.6% to 42.7%"),
        ([0.1, 0.9], {}, "warning", "m1 is clearly the best. m0 is not clearly better"),
        ([0.62, 0.6], {}, "neutral", "m0 leads, but its interval overlaps"),
        ([0.6, 0.6], {}, "neutral", "tie. Every model is"),
        ([0.9, 0.1], {"metric": "false_boxes", "chance": None}, "neutral", "m1 is clearly the best"),
        ([0.1], {"metric": "false_boxes", "chance": 0.5}, "good", "Above chance. "),
        ([0.9], {"metric": "false_boxes", "chance": 0.5}, "bad", "Worse than chance. "),
    ],
)
def test_the_verdict_rests_on_the_intervals(values, options, tone, words):
    conclusion = verdict_on(values, **options)
    assert conclusion.tone == tone and words in str(conclusion)


def test_always_answering_the_largest_class_is_not_praised():
    confusion = Confusion(["rare", "common"], torch.tensor([0] * 10 + [1] * 90), torch.ones(100).long())
    conclusion = verdict_on([0.9], chance=0.5, confusion=confusion)
    assert conclusion.tone == "warning" and "“common”, which scores 90.0%" in str(conclusion)


def test_images_of_one_class_get_no_verdict():
    confusion = Confusion(["cat", "dog"], torch.ones(100).long(), torch.ones(100).long())
    assert str(verdict_on([1], chance=0.5, confusion=confusion)).startswith("No verdict. Every image is of the class")


def test_an_interval_of_no_width_promises_nothing():
    result = Result({"cider": Estimate(1.7, 1.7, 1.7)}, {})
    assert str(verdict([ModelScores("m", result, [])])).startswith("No baseline. This metric has no chance level.")


def test_pictures_cover_the_largest_pairs_even_where_others_are_more_confident():
    pairs = [(0, 1)] * 5 + [(1, 0)] * 9 + [(2, 2)] * 20 + [(label, 0) for label in range(3, 40)]
    confusion = Confusion(list(map(str, range(40))), *torch.tensor(pairs).T)
    ranked = [(pair.label, pair.prediction, len(pair.images)) for pair in confusion.largest_pairs()]
    assert ranked == [(1, 0, 9), (0, 1, 5), *((label, 0, 1) for label in range(3, 13))]
    assert confusion.examples(torch.arange(len(pairs)).float(), 16) == [13, 12, 11, 4, 3, 2, *range(34, 44)]


def boxes_of(mistake):
    return [("true" if box.dashed else round(box.score, 2), list(box.xyxy)) for box in mistake.boxes]


def test_a_phrases_mistake_has_both_boxes_and_only_the_worst_are_kept(tmp_path):
    rows = [(f"p{n}", [(f"p{n}", [0, 0, 10, 10])], {"absent": ["ghost"]} if n == 0 else {}) for n in range(40)]

    def boxes_for(_, phrase):
        score = 0.6 if phrase == "ghost" else (int(phrase[1:]) + 1) / 100
        return [[0, 0, 10, 10, score]] if phrase == "p39" else [[50, 50, 60, 60, score], [0, 0, 10, 10, 0.001]]

    *wrong, false = scored(phrase_grounding.referring_expressions, boxes_for, phrase_rows(tmp_path, *rows)).mistakes
    assert [(mistake.heading, mistake.note[:5]) for mistake in wrong] == [(WRONG, f"“p{n}”") for n in range(38, 26, -1)]
    assert boxes_of(wrong[0]) == [(0.39, [50, 50, 60, 60]), ("true", [0, 0, 10, 10])]
    assert (false.heading, boxes_of(false)) == (FALSE, [(0.6, [50, 50, 60, 60])])


CAT, CROWD = [10, 10, 50, 50], [60, 60, 100, 100]
PAST_NMS = [10, 10, 50, 32]  # Its IoU with CAT is 0.55.


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"cat": [[*CAT, 0.9], [70, 70, 80, 80, 0.9]]}, []),
        ({}, [(MISSED, "No box of this class", [("true", CAT)])]),
        ({"cat": [[*CAT, 0.3]]}, [(MISSED, "0.3, under the threshold", [(0.3, CAT), ("true", CAT)])]),
        ({"cat": [[*CAT, 0.9], [*CAT, 0.8]]}, []),
        ({"cat": [[*CAT, 0.9], [*PAST_NMS, 0.8]]}, [(FALSE, "a second box", [(0.8, PAST_NMS), ("true", CAT)])]),
        ({"cat": [[*CAT, 0.9]], "dog": [[*CROWD, 0.7]]}, [(FALSE, "0 of 1 missed, 1 false", [(0.7, CROWD)])]),
        (
            {"dog": [[*CAT, 0.9]]},
            [(MISSED, "Taken for: dog", [(0.9, CAT), ("true", CAT)]), (FALSE, "is: cat", [(0.9, CAT), ("true", CAT)])],
        ),
        (
            {"cat": [[10, 10, 30, 30, 0.9]]},
            [(heading, "only 0.25", [(0.9, [10, 10, 30, 30]), ("true", CAT)]) for heading in (MISSED, FALSE)],
        ),
    ],
)
def test_detection_names_the_cause_of_each_mistake(tmp_path, given, expected):
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 100}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "faint"}],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 10, 40, 40]},
            {"id": 2, "image_id": 1, "category_id": 1, "bbox": [60, 60, 40, 40], "iscrowd": 1},
        ],
    }
    write_files(tmp_path, {"a.jpg": jpeg(size=(100, 100)), "boxes.json": json.dumps(coco)})
    given = {"faint": [[0, 90, 5, 95, 0.01]], **given}
    result = scored(detection.evaluate, lambda _, name: given.get(name, []), open_dataset(str(tmp_path / "boxes.json")))
    for mistake, (heading, words, boxes) in zip(result.mistakes, expected, strict=True):
        assert (mistake.heading, boxes_of(mistake)) == (heading, boxes) and words in mistake.note


def test_two_ranks_write_one_ranks_report(vlp, grounding_run, tmp_path):
    command = ["eval", grounding_run, "phrases", "scenes:refs-test:32", "--report"]
    launcher = [*runs.launcher("--multi_gpu", forks=True), "-m", "tests.support.shared_command"]
    job = runs.start([*launcher, *command, tmp_path / "two.html"])
    vlp(*command, tmp_path / "one.html")
    assert "shared by 2 ranks" in runs.finish(job)[1]
    page = (tmp_path / "one.html").read_text()
    assert page.count("<figure>") >= 12 and (tmp_path / "two.html").read_text() == page
