"""What holds of boxes in every format: frames, spans, fingerprints, inspecting and filtering."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from data_pipelines.curation.measuring import measure
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.images.decoding import decode
from data_pipelines.sample import Box, Sample, Span, stored_entries, stored_runs
from data_pipelines.shards.fields import to_members
from data_pipelines.sources.boxes.phrase_spans import find_phrases
from data_pipelines.tools.filtering import Filtered, Rules
from data_pipelines.tools.inspection import inspect
from tests.support.files import encoded, entries, jpeg, write_files, write_tar


def one_box(folder, image, xyxy, **size):
    row = {"image": "a.png", "boxes": [{"phrase": "it", "box": xyxy}], **size}
    return write_files(folder, {"a.png": image, "a.jsonl": json.dumps(row)}) / "a.jsonl"


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
@pytest.mark.parametrize("scale", [1, 2.5])
def test_boxes_drawn_on_the_stored_pixels_follow_the_image(tmp_path, orientation, scale):
    stored, exif = Image.new("RGB", (40, 30)), Image.Exif()
    stored.paste("white", (2, 4, 12, 20))
    exif[ExifTags.Base.Orientation] = orientation
    xyxy = (np.array([2, 4, 12, 20]) * scale).tolist()
    (sample,) = entries(one_box(tmp_path, encoded(stored, "PNG", exif=exif), xyxy, width=40 * scale, height=30 * scale))
    assert sample.boxes[0].xyxy == decode(sample.image).getbbox()


@pytest.mark.parametrize("size", [{}, {"width": 30, "height": 40}, {"width": 0, "height": 0}])
def test_other_boxes_are_on_the_upright_image(tmp_path, size):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (sample,) = entries(one_box(tmp_path, encoded(Image.new("RGB", (40, 30)), exif=exif), [2, 4, 31, 38], **size))
    assert sample.boxes[0].xyxy == (2, 4, 30, 38)


@pytest.mark.parametrize("size", [{}, {"width": 100, "height": 100}, {"width": 60, "height": 80}])
def test_boxes_of_another_image_size_are_refused(tmp_path, size):
    (skipped,) = entries(one_box(tmp_path, jpeg(size=(40, 30)), [20, 20, 60, 60], **size))
    assert skipped.cause == "boxes of another image size"


def test_the_fingerprint_follows_the_boxes(tmp_path):
    places = [("a", 9), ("b", 9), ("c", 8)]
    marks = [open_dataset(str(one_box(tmp_path / n, jpeg(), [1, 1, x, 9]))).fingerprint for n, x in places]
    assert marks[0] == marks[1] != marks[2]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A bobcat, cats and a CAT.", {"cat": [(21, 24)], "bob": []}),
        ("a dog chases a\n dog", {"a dog": [(0, 5), (13, 19)]}),
        ("a cat in a cat bed", {"a cat": [(0, 5)], "a cat bed": [(9, 18)], "bed": [(15, 18)]}),
        ("Straße , cafe\u0301 (1+1)", {"STRASSE,": [(0, 8)], "café": [(9, 14)], "cafe": [], "(1+1)": [(15, 20)]}),
        ("黒い猫が寝ている", {"黒い猫": [(0, 3)], " ": []}),
    ],
)
def test_where_a_phrase_is_found(caption, expected):
    by_phrase = find_phrases([caption], expected)
    assert {phrase: [span[1:] for span in spans] for phrase, spans in by_phrase.items()} == expected


CAT, MAT = Box((1, 1, 9, 9), (Span(0, 0, 3), Span(1, 0, 5))), Box((2, 2, 9, 9), (Span(0, 0, 3),))
SAMPLES = [
    Sample("empty", jpeg(0), boxes=(), absent=("a dog", "a bus")),
    Sample("phrases", jpeg(1), ("cat", "a cat that sleeps on a mat"), boxes=(CAT, MAT), boxes_by_model="owl"),
    Sample("classes", jpeg(2), ("cat",), boxes=(Box((1, 1, 9, 9), (), 0),), labels=(0,), classes=["cat"]),
    Sample("bad box", jpeg(3), ("cat",), boxes=(MAT._replace(xyxy=(50, 1, 60, 9)),)),
    Sample("bad span", jpeg(4), ("cat",), boxes=(CAT,)),
    Sample("bare", jpeg(5)),
]


@pytest.fixture
def shards(tmp_path):
    members = {f"{n}.{kind}": data for n, s in enumerate(SAMPLES) for kind, data in to_members(s, "jpg").items()}
    write_tar(write_files(tmp_path / "in", {"classnames.txt": "cat"}) / "a.tar", members)
    return open_dataset(str(tmp_path / "in"))


def test_inspect_counts_boxes_only_where_there_are_some(shards, tmp_path):
    report = inspect(shards, 0)
    assert [report[key] for key in ("samples", "boxes", "absent_phrases", "model_labelled")] == [3, 3, 2, 1]
    assert report["skipped_by_cause"] == {"bad box": 1, "bad span": 1, "no captions": 1}
    plain = write_files(tmp_path / "plain", {"a.jpg": jpeg(), "a.txt": "1 2 3 4 5 go"})
    assert "boxes" not in inspect(open_dataset(str(plain)), 0)


@pytest.mark.parametrize("rules", [Rules(min_characters=9), Rules(min_score=9)])
def test_filtering_keeps_annotated_samples_and_their_spans(shards, rules):
    measured = measure(shards, list(stored_runs(shards)), 0)
    measured.captions["score"] = measured.captions["length"]
    empty, phrases, classes, *_ = stored_entries(Filtered(shards, measured, rules))
    assert (empty, classes) == (SAMPLES[0], SAMPLES[2])
    assert phrases.captions == ("a cat that sleeps on a mat",)
    assert phrases.boxes == (Box((1, 1, 9, 9), (Span(0, 0, 5),)),)
