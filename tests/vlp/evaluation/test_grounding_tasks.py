"""The tasks on phrases, on a model whose answers are given."""

import pytest

from tests.support.given_boxes import phrase_rows, scored
from vlp.evaluation.tasks import phrase_grounding


def test_refexp_takes_the_best_box_and_counts_false_ones(tmp_path):
    given = {
        "right": [[0, 0, 10, 10, 0.9], [50, 50, 60, 60, 0.3]],
        "second": [[0, 0, 10, 10, 0.3], [50, 50, 60, 60, 0.4]],
        "askew": [[1.7, 1.7, 11.7, 11.7, 0.1]],  # IoU 0.525, generalised 0.483.
        "ghost": [[0, 0, 5, 5, 0.6]],
        "faint": [[0, 0, 5, 5, 0.4]],
    }
    rows = [(name, [(name, [0, 0, 10, 10])], {}) for name in ("second", "askew")]
    data = phrase_rows(tmp_path, ("right", [("right", [0, 0, 10, 10])], {"absent": ["ghost", "faint"]}), *rows)
    result = scored(phrase_grounding.referring_expressions, lambda _, phrase: given[phrase], data)
    assert result.metrics == pytest.approx({"acc50": 2 / 3, "acc50_giou": 1 / 3, "false_boxes": 1 / 2})


def test_any_box_and_merged_box_are_different_protocols(tmp_path):
    given = {"two men": [[0, 0, 10, 10, 0.9], [0, 0, 50, 10, 0.8]], "a dog": [[60, 60, 90, 90, 0.2]]}
    boxes = [("two men", [0, 0, 10, 10]), ("two men", [40, 0, 50, 10]), ("a dog", [60, 60, 90, 90])]
    data = phrase_rows(tmp_path, ("two men and a dog", boxes, {}))
    metrics = scored(phrase_grounding.sentence_phrases, lambda _, phrase: given[phrase], data).metrics
    assert (metrics["any_box_r1"], metrics["merged_box_r1"], metrics["merged_box_r5"]) == (1, 0.5, 1)
