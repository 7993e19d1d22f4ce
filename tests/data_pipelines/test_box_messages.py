"""What a new user of detection data meets: merged classes, counts, and errors that say what to do."""

import json

import pytest

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.sample import BadBox, Sample, stored_entries
from data_pipelines.sources.record import Options
from tests.data_pipelines.test_box_sources import IMAGE
from tests.support.files import write_files

GOOD, OTHER, EMPTY = "2,3,30,27", "24,18,38,24", "5,5,5,5"


def table(folder, *rows, **files):
    text = "\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows])
    return write_files(folder, {"t.csv": text, "a.jpg": IMAGE, "b.jpg": IMAGE, **files}) / "t.csv"


@pytest.mark.parametrize("step", [1, -1])
def test_an_image_is_judged_by_all_its_rows_wherever_they_stand(tmp_path, step):
    rows = [f"a.jpg,cat,{GOOD}", f"b.jpg,cat,{EMPTY}", f"b.jpg,dog,{GOOD}", f"a.jpg,dog,{EMPTY}", f"b.jpg,cat,{OTHER}"]
    entries = list(stored_entries(open_dataset(str(table(tmp_path, *rows[::step])))))
    assert [(e.key, e.labels, len(e.boxes)) for e in entries if isinstance(e, Sample)] == [("b.jpg", (0, 1), 2)]
    bad = sorted((e.cause, isinstance(e, BadBox)) for e in entries if not isinstance(e, Sample))
    assert bad == [("empty box", True), ("no usable box", False)]


def test_inspect_counts_duplicates_and_the_boxes_of_merged_classes(vlp, tmp_path):
    rows = [f"a.jpg,cat,{GOOD}", f"a.jpg,pup,{OTHER}", f"b.jpg,dog,{GOOD}", f"a.jpg,cat,{GOOD}"]
    data = table(tmp_path, *rows, **{"n.yaml": "cat: kitten\ndog: hound\npup: hound"})
    printed = " ".join(vlp("inspect", data, "--class-names", tmp_path / "n.yaml").split())
    assert "classes 2 boxes 3 boxes by class 2 hound 1 kitten skipped 0" in printed
    assert not any(noise in printed for noise in ("caption", "absent phrases", "model labelled"))
    report = json.loads(vlp("inspect", data, "--json"))
    assert (report["boxes_by_class"], report["captions"]) == ({"cat": 1, "dog": 1, "pup": 1}, 3)


def test_duplicate_boxes_are_counted(tmp_path, capsys):
    open_dataset(str(table(tmp_path, *[f"a.jpg,cat,{GOOD}"] * 2, f"b.jpg,cat,{GOOD}", f"a.jpg,cat,{GOOD}")))
    assert "duplicate boxes left out: 2. The first: a.jpg" in " ".join(capsys.readouterr().err.split())


def test_a_merged_class_is_absent_or_exhaustive_only_if_all_its_parts_were_checked(tmp_path):
    images = [
        {"id": n, "file_name": f"{n}.jpg", "neg_category_ids": negatives, "not_exhaustive_category_ids": []}
        for n, negatives in enumerate([[2], [2, 3], [], [3]])
    ]
    boxes = [{"id": n, "image_id": n, "category_id": c, "bbox": [2, 3, 9, 9]} for n, c in enumerate([1, 1, 2, 2])]
    classes = [{"id": n, "name": name} for n, name in enumerate(["cat", "dog", "pup"], start=1)]
    files = {"lvis.json": json.dumps({"images": images, "annotations": boxes, "categories": classes})}
    write_files(tmp_path, files | {f"{n}.jpg": IMAGE for n in range(4)} | {"n.txt": "cat: cat\ndog: dog\npup: dog"})
    dataset = open_dataset(str(tmp_path / "lvis.json"), Options(class_names=tmp_path / "n.txt"))
    found = [(sample.absent_labels, sample.not_exhaustive_labels) for sample in stored_entries(dataset)]
    assert (dataset.classes, found) == (["cat", "dog"], [([], ()), ([1], ()), ([], (1,)), ([], ())])


def test_a_typo_in_class_names_is_shown_beside_the_missing_classes(tmp_path):
    rows = [f"a.jpg,{name},{GOOD}" for name in ("cat", "dog", "eel")]
    data = table(tmp_path, *rows, **{"n.yaml": "cat: kitten\ndgo: hound"})
    with pytest.raises(InputError, match=r"'dog', nor for 'eel'\. It names 'dgo'.*`dog: NAME`"):
        open_dataset(str(data), Options(class_names=tmp_path / "n.yaml"))


@pytest.mark.parametrize("folder", ["labels", "labels/train"])
def test_a_folder_of_yolo_labels_points_to_its_settings(tmp_path, folder):
    files = {"images/train/a.jpg": IMAGE, "labels/train/a.txt": "0 .5 .5 .2 .2"}
    write_files(tmp_path, files | {"data.yaml": "names: [cat]\ntrain: images/train"})
    with pytest.raises(InputError, match=r"Name .*data\.yaml instead"):
        open_dataset(str(tmp_path / folder))


def test_predictions_that_an_empty_annotation_hides_are_mentioned(tmp_path):
    box = {"type": "rectanglelabels", "value": {"x": 1, "y": 1, "width": 9, "height": 9, "rectanglelabels": ["cat"]}}
    tasks = [
        {"data": {"image": "a.jpg"}, "annotations": [{"result": []}]},
        {"data": {"image": "b.jpg"}, "predictions": [{"result": [box]}]},
    ]
    write_files(tmp_path, {"tasks.json": json.dumps(tasks), "a.jpg": IMAGE, "b.jpg": IMAGE})
    with pytest.raises(InputError, match=r"predicted boxes \(1\)"):
        open_dataset(str(tmp_path / "tasks.json"))


def test_a_run_is_told_the_source_key_for_a_flag(vlp, tmp_path):
    write_files(tmp_path, {"t.csv": "image,caption,split\na.jpg,a cat,one\nb.jpg,a dog,two", "a.jpg": IMAGE})
    printed = " ".join(vlp("train", "demo", f"data.train={tmp_path}/t.csv", status=2).split())
    assert "{path: DATA, split: NAME}" in printed and "pack the data first" not in printed
