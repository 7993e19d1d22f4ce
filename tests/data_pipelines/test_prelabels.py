"""Pre-labels, read back by vlp's own readers and by pycocotools."""

import json
import os
import tempfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.images.decoding import decode
from data_pipelines.prelabels.table import WRITERS
from data_pipelines.prelabels.writer import Prelabel
from tests.support.files import encoded, entries, jpeg, picture, write_files

OUT = {"coco": "boxes.json", "yolo": "yolo", "label-studio": "tasks.json"}
CLASSES = ["cat", "no", "007", "a: #b", '<b a="1">&', "猫", "$5 note", "unused"]
NAMES = ["a.jpg", "A.png", "x/a.jpg", "y/a.jpg", "x_a.jpg", "b c&d#1+%20.jpg", "猫.webp", "classes.gif", "a.b.jpg"]
BOX = Prelabel(0, 0.75, (1, 2, 30, 20))


def image_file(name, size, orientation=1):
    """`size` is the upright one."""
    exif, kind = Image.Exif(), Image.registered_extensions()[Path(name).suffix]
    exif[ExifTags.Base.Orientation] = orientation
    if kind == "GIF":
        return encoded(Image.new("RGB", size), kind)
    return encoded(Image.new("RGB", size[::-1] if orientation > 4 else size), kind, exif=exif)


def written(folder, kind, boxes_by_name, classes=CLASSES):
    files = [str(folder / "photos" / name) for name in boxes_by_name]
    writer = WRITERS[kind](folder / OUT[kind], [str(folder / "photos")], files)
    writer.write(enumerate(boxes_by_name.values()), classes, "org/teacher")
    return writer


@st.composite
def labelled_images(draw):
    """By name: (size, orientation, boxes). The widths differ, so that an image is known by its width."""
    images = {}
    for number, name in enumerate(draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=5, unique=True))):
        size = draw(st.sampled_from([20, 300, 9000])) + number, draw(st.integers(10, 40))
        boxes = []
        for label in draw(st.lists(st.integers(0, len(CLASSES) - 2), min_size=not number, max_size=3, unique=True)):
            left, top = (draw(st.floats(0, side - 2)) for side in size)
            right, bottom = draw(st.floats(left + 1.5, size[0])), draw(st.floats(top + 1.5, size[1]))
            if (xyxy := (left, top, right, bottom)) not in [box.xyxy for box in boxes]:  # A box keeps one class.
                boxes.append(Prelabel(label, draw(st.floats(0.01, 1)), xyxy))
        images[name] = size, draw(st.integers(1, 8)), boxes
    return images


@pytest.mark.parametrize("kind", OUT)
@settings(max_examples=20)
@given(images=labelled_images())
def test_boxes_come_back_the_same_and_marked_as_the_models(kind, images):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder / "photos", {name: image_file(name, *image[:2]) for name, image in images.items()})
        written(folder, kind, {name: boxes for name, (_, _, boxes) in images.items()})
        dataset = open_dataset(str(folder / OUT[kind]))
        samples = {decode(sample.image).size: sample for sample in entries(folder / OUT[kind])}
    assert samples.keys() == {size for size, _, _ in images.values()}
    for size, _, boxes in images.values():
        read = {dataset.classes[box.label]: box for box in samples[size].boxes}
        assert read.keys() == {CLASSES[box.label] for box in boxes}
        assert not boxes or samples[size].boxes_by_model == "org/teacher"
        for box in boxes:
            np.testing.assert_allclose(read[CLASSES[box.label]].xyxy, box.xyxy, atol=0.01)
            assert kind == "yolo" or read[CLASSES[box.label]].score == pytest.approx(box.score, abs=1e-6)


@pytest.mark.parametrize(("names", "ids"), [(("0139.jpg", "7.jpg"), [139, 7]), (("7.jpg", "x/07.jpg"), [1, 2])])
def test_pycocotools_reads_the_file_and_scores_its_annotations(tmp_path, names, ids):
    write_files(tmp_path / "photos", dict.fromkeys(names, jpeg()))
    written(tmp_path, "coco", dict(zip(names, ([BOX], []), strict=True)))
    truth = COCO(tmp_path / "boxes.json")
    assert {image["id"]: image["file_name"] for image in truth.imgs.values()} == dict(zip(ids, names, strict=True))
    assert [(one["bbox"], one["area"], one["score"]) for one in truth.anns.values()] == [([1, 2, 29, 18], 522, 0.75)]
    scoring = COCOeval(truth, truth.loadRes(json.loads((tmp_path / "boxes.json").read_text())["annotations"]), "bbox")
    for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
        step()
    assert scoring.stats[0] == pytest.approx(1)


def test_yolo_has_five_columns_in_labels_the_scores_beside_them_and_upright_images(tmp_path):
    upright, exif = picture(size=(40, 50)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = {"a.png": encoded(upright.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif), "x/a.jpg": jpeg()}
    write_files(tmp_path / "photos", files)
    written(tmp_path, "yolo", {"a.png": [BOX], "x/a.jpg": []})
    out = tmp_path / "yolo"
    rows = [list(map(float, (out / part / "a.txt").read_text().split())) for part in ("labels", "predictions")]
    assert rows == [[0, 0.3875, 0.22, 0.725, 0.36], [0, 0.3875, 0.22, 0.725, 0.36, 0.75]]
    copy = Image.open(out / "images/a.png")
    assert copy.tobytes() == upright.tobytes() and not copy.getexif()
    assert (out / "images/x_a.jpg").read_bytes() == files["x/a.jpg"] and not (out / "labels/x_a.txt").read_text()
    assert yaml.safe_load((out / "data.yaml").read_text())["names"] == dict(enumerate(CLASSES))


def test_label_studios_urls_lead_to_the_files_and_its_config_has_every_class(tmp_path):
    names = ["b c&d#1+%20.jpg", "x/猫.tif"]
    write_files(tmp_path / "photos", {name: image_file(name, (40, 30)) for name in names})
    notes = "\n".join(written(tmp_path, "label-studio", {name: [BOX, BOX] for name in names}).notes())
    assert f"LOCAL_FILES_DOCUMENT_ROOT={tmp_path} " in notes and "cannot show 1 of" in notes
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    urls = [urlsplit(task["data"]["image"]) for task in tasks]
    assert [(url.path, parse_qs(url.query)) for url in urls] == [
        ("/data/local-files/", {"d": [f"photos/{name}"]}) for name in names
    ]
    config = ElementTree.parse(tmp_path / "tasks.label_config.xml").getroot()
    control = config.find("RectangleLabels")
    assert [label.get("alias") or label.get("value") for label in control] == CLASSES
    assert not any("$" in label.get("value") for label in control)
    regions = [region for task in tasks for region in task["predictions"][0]["result"]]
    assert len({region["id"] for region in regions}) == 4
    assert {(one["from_name"], one["to_name"]) for one in regions} == {(control.get("name"), control.get("toName"))}


@pytest.mark.parametrize(
    ("kind", "edited"),
    [
        ("coco", "boxes.json"),
        ("label-studio", "tasks.json"),
        ("label-studio", "tasks.label_config.xml"),
        ("yolo", "yolo/labels/a.txt"),
        ("yolo", "yolo/labels/mine.txt"),
        ("yolo", "yolo/data.yaml"),
    ],
)
def test_an_earlier_output_is_replaced_only_if_nobody_has_edited_it(tmp_path, kind, edited):
    write_files(tmp_path / "photos", {"a.jpg": jpeg(), "b.jpg": jpeg()})
    written(tmp_path, kind, {"a.jpg": [], "b.jpg": [BOX]})
    written(tmp_path, kind, {"a.jpg": [BOX]})
    assert len(entries(tmp_path / OUT[kind])) == 1 and not list(tmp_path.glob("*-replaced"))
    with (tmp_path / edited).open("a") as file:
        file.write("\n")
    before = (tmp_path / edited).read_bytes()
    with pytest.raises(InputError, match="your own annotations or corrections"):
        written(tmp_path, kind, {"a.jpg": []})
    assert (tmp_path / edited).read_bytes() == before


@pytest.mark.parametrize("kind", OUT)
def test_odd_files_are_written_once_and_a_broken_class_name_is_refused(tmp_path, kind):
    names = [os.fsdecode(b"caf\xe9.jpg"), "x" * 251 + ".jpg", ".hidden.jpg"]
    photos = write_files(tmp_path / "photos", dict.fromkeys(names, jpeg()))
    (photos / "link.jpg").symlink_to(photos / names[0])
    with pytest.raises(InputError, match="control character"):
        written(tmp_path, kind, {names[0]: []}, ["a\nb"])
    writer = written(tmp_path, kind, {name: [BOX] for name in (*names, "link.jpg")})
    assert (writer.images, writer.boxes, writer.repeated_files) == (3, 3, 1)
