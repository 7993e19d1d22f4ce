"""The tasks on phrases, on a model whose answers are given."""

from dataclasses import replace

import pytest

from data_pipelines.dataset.mapped import MappedDataset
from data_pipelines.sample import Box, Span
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


def test_a_threshold_is_picked_on_each_distinct_phrase_and_the_absent_ones(tmp_path):
    left, right, dog, elsewhere = [0, 0, 10, 10], [40, 0, 50, 10], [60, 60, 90, 90], [0, 50, 10, 60]
    given = {
        "a man": [[*left, 0.9], [*left, 0.85], [*right, 0.8], [*elsewhere, 0.2]],
        "a dog": [[*dog, 0.4]],
        "ghost": [[*dog, 0.45]],
        "shade": [[*dog, 0.3]],
    }
    captions = ["a man and a dog", "a man"]
    boxes = [(left, Span(0, 0, 5)), (right, Span(1, 0, 5)), (dog, Span(0, 10, 15))]

    class Relabelled(MappedDataset):
        def _map(self, sample, part, place):
            return replace(sample, captions=captions, boxes=[Box(xyxy, (span,)) for xyxy, span in boxes])

    data = Relabelled(phrase_rows(tmp_path, ("a dog", [("a dog", dog)], {"absent": ["ghost", "shade"]})))
    plain, picked = (
        scored(phrase_grounding.sentence_phrases, lambda _, phrase: given[phrase], data, picks_threshold=picks)
        for picks in (False, True)
    )
    # From above 0.3 up to 0.4, all three boxes are found. NMS drops the second on the left, so only "ghost" is false.
    assert picked.protocol["threshold"] == picked.protocol["best_threshold"] == 0.355
    assert picked.metrics == pytest.approx(plain.metrics | {"f1": 6 / 7, "false_boxes": 1 / 2})
    assert "f1" not in plain.metrics and plain.metrics["false_boxes"] == 0
