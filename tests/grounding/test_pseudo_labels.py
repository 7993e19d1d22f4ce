from PIL import Image, ImageDraw

from data_pipelines.fields.boxes import box_names
from data_pipelines.sample import Sample
from grounding.labelling.composing import composed_phrases
from grounding.labelling.pseudo_labels import phrases_to_ask, with_class_boxes, with_pseudo_labels

LEFT, RIGHT, LARGE = (0, 40, 20, 60), (80, 40, 100, 60), (30, 25, 70, 75)


def painted(*fills):
    image = Image.new("RGB", (100, 100), (120, 140, 130))
    for box, fill in zip((LEFT, RIGHT, LARGE), fills, strict=False):
        ImageDraw.Draw(image).rectangle(box, fill)
    return image


def test_function_words_and_marks_end_a_candidate():
    sample = Sample("a", b"", ("Two Red cups, on a child's table", "the cups 2020"))
    assert phrases_to_ask(sample, False) == ["red cups", "cups", "child's table", "table"]


def test_the_best_stretch_names_the_boxes_and_captions_share_them():
    sample = Sample("a", b"", ("Two red cups on a table", "A mug."))
    found = {
        "red": [(0.2, LARGE, None)],
        "red cups": [(0.8, LEFT, None), (0.5, RIGHT, None), (0.3, LARGE, None)],
        "mug": [(0.3, (1, 40, 20, 60), None)],
    }
    labelled = with_pseudo_labels(sample, found, "teacher", None)
    names = {box.xyxy: box_names(labelled, box) for box in labelled.boxes}
    assert names == {LEFT: ["red cups", "mug"], RIGHT: ["red cups"]}
    assert (labelled.captions, labelled.boxes_by_model) == (sample.captions, "teacher")
    composed = with_pseudo_labels(sample, found, "teacher", painted("blue"))
    assert box_names(composed, composed.boxes[0])[2:] == ["the leftmost one of the red cups", "the blue mug"]


def test_a_composed_phrase_fits_one_box_alone():
    assert sorted(composed_phrases("cup", [LEFT, RIGHT, LARGE], painted("red", "red", "white"), False)) == [
        ("the largest cup", 2),
        ("the leftmost cup", 0),
        ("the middle cup", 2),
        ("the rightmost cup", 1),
        ("the white cup", 2),
    ]
    assert not list(composed_phrases("woman", [LEFT], painted("black"), False))
    assert not list(composed_phrases("cup", [LEFT], painted(), False))


def test_neighbouring_words_name_their_own_things_but_not_one_thing_twice():
    sample = Sample("a", b"", ("a tall man throwing frisbee",))
    found = {"man": [(0.8, LARGE, None)], "tall": [(0.3, LARGE, None)], "frisbee": [(0.4, LEFT, None)]}
    labelled = with_pseudo_labels(sample, found, "teacher", None)
    assert [box_names(labelled, box) for box in labelled.boxes] == [["man"], ["frisbee"]]


def test_what_the_teacher_takes_for_a_person_gets_no_colour():
    sample, found = Sample("a", b"", ("an officer",)), {"officer": [(0.5, LEFT, None)]}
    assert phrases_to_ask(sample, True) == ["officer", "person"]
    assert len(with_pseudo_labels(sample, found, "teacher", painted("blue")).captions) == 2
    assert (
        len(with_pseudo_labels(sample, found | {"person": [(0.1, LEFT, None)]}, "teacher", painted("blue")).captions)
        == 1
    )


def test_nothing_is_composed_on_an_adjective_or_on_a_part():
    sample, found = Sample("a", b"", ("some healthy vegetables",)), {"healthy": [(0.5, LEFT, None), (0.5, RIGHT, None)]}
    labelled = with_pseudo_labels(sample, found, "teacher", painted())
    assert (labelled.captions, labelled.boxes) == (sample.captions, ())
    assert not list(composed_phrases("toilet", [LARGE, (35, 55, 50, 74)], painted(), False))


def test_an_object_takes_its_best_class_and_old_annotations_go():
    sample = Sample("a", b"", labels=(7,), absent=("cat",), negative_labels=(5,), not_exhaustive_labels=(7,))
    found = {"cat": [(0.3, (1, 40, 20, 60), None)], "dog": [(0.6, LEFT, None), (0.2, RIGHT, None)]}
    labelled = with_class_boxes(sample, found, ["cat", "dog", "cow"], "teacher")
    assert [(box.xyxy, box.label, box.score) for box in labelled.boxes] == [(LEFT, 1, 0.6), (RIGHT, 1, 0.2)]
    assert (labelled.labels, labelled.absent_labels, labelled.absent) == ((1,), [0, 2], ())
    assert with_class_boxes(sample, {}, ["cat"], "teacher").boxes == ()
