"""Tables with a box in each row, or a list of boxes."""

import io
import json
from pathlib import Path

import pytest

from data_pipelines.dataset.held_out import TrainingPart
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.sample import BadBox, stored_entries
from tests.data_pipelines.test_box_sources import IMAGE, lines, named, read
from tests.data_pipelines.test_tool_exports import boxes
from tests.support import runs
from tests.support.files import jpeg, write_files
from tests.support.workbooks import workbook
from vlp import dataloader
from vlp.config.evaluation import EvalSettings
from vlp.evaluation.evaluation import Evaluation
from vlp.train.training_data import open_sources

CAT, DOG = ("cat", 2, 3, 30, 27), ("dog", 24, 18, 38, 24)
ROWS = [["filename", "class", "xmin", "ymin", "xmax", "ymax"], ["a.jpg", *CAT], ["a.jpg", *DOG]]


def objects(*bboxes, **more):
    return lines({"file_name": "a.jpg", "objects": {"bbox": bboxes, "category": ["cat", "dog"], **more}})


TABLES = {
    "_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,80,60,cat,4,6,60,54\n\n"
    "a.jpg,80,60,dog,48,36,76,48",
    "box_sizes.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,28,24,cat,2,3,30,27\n"
    "a.jpg,14,6,dog,24,18,38,24",
    "fractions.csv": "ImageID;LabelName;Confidence;XMin;XMax;YMin;YMax\na;cat;1;0,05;0,75;0,1;0,9\n"
    "a;dog;1;0,6;0,95;0,6;0,8",
    "kaggle.csv": 'image_id,label,bbox\na,cat,"[2.0, 3.0, 28.0, 24.0]"\na,dog,[24 18 14  6]',
    "centres.tsv": "image\tlabel\tx\ty\twidth\theight\na.jpg\tcat\t16\t15\t28\t24\na.jpg\tdog\t31\t21\t14\t6",
    "sheet.xlsx": workbook(boxes=ROWS),
    "metadata.jsonl": objects(CAT[1:], DOG[1:]),
    "centres.jsonl": objects([0.4, 0.5, 0.7, 0.8], [0.775, 0.7, 0.35, 0.2]),
    "records.jsonl": lines({"image": "a.jpg", "found": [{"name": name, "box": box} for name, *box in (CAT, DOG)]}),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_form_gives_the_same_boxes(tmp_path, name):
    samples, skipped = read(write_files(tmp_path, {name: TABLES[name], "images/a.jpg": IMAGE}))
    assert (boxes(samples["a.jpg"]), samples["a.jpg"].boxes_by_model, skipped) == ([CAT, DOG], None, [])


def test_boxes_that_fit_in_two_ways_need_their_areas_or_a_flag(vlp, tmp_path):
    bboxes = [4, 4, 10, 10], [2, 2, 8, 8]
    folder = write_files(tmp_path / "in", {"metadata.jsonl": objects(*bboxes), "a.jpg": IMAGE})
    assert "--box-format xyxy" in vlp("pack", folder, tmp_path / "out", status=2)
    vlp("pack", folder, tmp_path / "out", "--box-format", "cxcywh")
    assert boxes(read(tmp_path / "out")[0]["a.jpg"])[0] == ("cat", 0, 0, 9, 9)
    write_files(folder, {"metadata.jsonl": objects(*bboxes, area=[36, 36])})
    assert boxes(read(folder)[0]["a.jpg"])[0] == ("cat", 4, 4, 10, 10)
    write_files(folder, {"metadata.jsonl": objects([90, 90, 99, 99], [50, 50, 70, 70])})
    with pytest.raises(InputError, match="do not fit their images"):
        read(folder)


def test_splits_empty_images_and_bad_rows(tmp_path, capsys):
    table = """image,split,label,x1,y1,x2,y2,note
        a.jpg,train,dog,1,1,9,9,
        b.jpg,train,No finding,,,,,
        c.jpg,train,dog,"1,024",1,9,9,
        d.jpg,test,cat,1,1,9,9,
        a.jpg,train,Dog,2,2,9,9,"""
    write_files(tmp_path, {"boxes.csv": table, **{f"{name}.jpg": IMAGE for name in "abcd"}})
    samples, skipped = read(tmp_path)
    assert {key: len(sample.boxes) for key, sample in samples.items()} == {"a.jpg": 2, "b.jpg": 0}
    assert samples["a.jpg"].classes == ["Dog", "cat"] and skipped == [("boxes.csv, line 4", "no usable box")]
    assert "not read: 'note'" in capsys.readouterr().err
    as_labels = read(tmp_path / "boxes.csv", label_column="label", split="test")[0]["d.jpg"]
    assert (as_labels.boxes, as_labels.label) == (None, 0)


def test_kaggles_folder_with_no_classes(tmp_path):
    table = 'image_id,width,height,bbox,source\na,40,30,"[24, 2, 14, 16]",farm'
    files = {"train.csv": table, "train/a.jpg": IMAGE, "test/b.jpg": IMAGE, "names.txt": "wheat head"}
    (sample,) = read(write_files(tmp_path, files), class_names=tmp_path / "names.txt")[0].values()
    assert boxes(sample) == [("wheat head", 24, 2, 38, 18)]


def test_open_images_is_federated(tmp_path):
    files = {
        "validation-annotations-bbox.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n"
        + "".join(f"{image},/m/0{image},0,.5,0,.5,1\n" for image in "abc"),
        "validation-annotations-human-imagelabels-boxable.csv": "a,verification,/m/0b,0\na,verification,/m/0c,1",
        "class-descriptions-boxable.csv": "/m/0a,Ant\n/m/0b,Bee\n/m/0c,Cow",
        **{f"images/{image}.jpg": IMAGE for image in "abc"},
    }
    sample = read(write_files(tmp_path, files))[0]["a.jpg"]
    assert (boxes(sample), sample.boxes[0].crowd, sample.absent_labels) == ([("Ant", 0, 0, 20, 15)], True, [1])


def test_the_hubs_objects_column_names_its_classes(tmp_path):
    import datasets

    category = datasets.ClassLabel(names=["dog", "unused", "cat"])
    record = {"bbox": datasets.List(datasets.Value("float32")), "category": category}
    first, second = {"bbox": [2, 3, 28, 24], "category": 2}, {"bbox": [24, 18, 14, 6], "category": 0}
    forms = {
        "lists": (
            {key: datasets.List(kind) for key, kind in record.items()},
            {k: [first[k], second[k]] for k in first},
        ),
        "records": (datasets.List(record), [first, second]),
    }
    for name, (kind, cell) in forms.items():
        features = datasets.Features(image=datasets.Image(), objects=kind)
        data = datasets.Dataset.from_dict({"image": [{"bytes": IMAGE, "path": None}], "objects": [cell]}, features)
        data.to_parquet(tmp_path / name / "data/train-00000-of-00001.parquet")
        data.save_to_disk(tmp_path / f"saved {name}")
        for folder in (name, f"saved {name}"):
            (sample,) = read(tmp_path / folder)[0].values()
            assert (boxes(sample), sample.classes) == ([CAT, DOG], category.names)


def test_the_hubs_refcoco_with_its_original_annotations(tmp_path):
    row = {
        "file_name": "COCO_train2014_000000000009_4.jpg",
        "ref_id": 1,
        "sentences": [{"raw": "left cat"}, {"raw": "cat"}],
        "bbox": [2, 2, 12, 14],
        "raw_anns": json.dumps({"bbox": [2, 2, 10, 12]}),
        "raw_image_info": json.dumps({"width": 40, "height": 30}),
    }
    files = {"refs.jsonl": lines(row), "train2014/COCO_train2014_000000000009.jpg": jpeg(size=(20, 15))}
    (sample,) = read(write_files(tmp_path, files))[0].values()
    assert named(sample) == {(1, 1, 6, 7): [(0, "left cat"), (1, "cat")]}


def table_of(suffix, *rows):
    """Of one image."""
    rows = [ROWS[0], *(["a.jpg", *row] for row in rows)]
    if suffix == "xlsx":
        return workbook(boxes=rows)
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if suffix == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
        return file.getvalue()
    as_text = {"csv": "\n".join(",".join(map(str, row)) for row in rows), "json": json.dumps(records)}
    return as_text.get(suffix, lines(*records))


@pytest.mark.parametrize(
    "name", ["{}_labels.csv", "{}/_annotations.csv", "{}/metadata.jsonl", "{}.json", "{}.xlsx", "{}-00000.parquet"]
)
def test_splits_in_separate_files_number_their_classes_alike(tmp_path, name):
    suffix = name.rpartition(".")[2]
    files = {name.format("train"): table_of(suffix, CAT, DOG), name.format("test"): table_of(suffix, DOG)}
    images = {str(Path(name).with_name("a.jpg")): IMAGE for name in files}
    (sample,) = read(write_files(tmp_path, files | images), split="test")[0].values()
    assert (sample.classes, sample.labels) == (["cat", "dog"], (1,))


def test_what_has_no_use_for_boxes_reads_a_table_for_its_labels(tmp_path):
    table = "image,label,x1,y1,x2,y2\na.jpg,dog,1,1,9,9\nb.jpg,cat,2,2,9,9"
    folder = write_files(tmp_path / "cars", {"cars.csv": table, "a.jpg": IMAGE, "b.jpg": IMAGE})
    for recipe, label, has_boxes in [(runs.TINY, 0, False), (runs.GROUNDING, None, True)]:
        (source,) = open_sources(runs.tiny(f"out={tmp_path / 'run'}", f"data.train={folder}", recipe=recipe))
        (sample,) = source.read(0, 0, 1)
        assert (sample.label, sample.has("boxes")) == (label, has_boxes)
    assert sorted(next(iter(dataloader(str(folder), 2, workers=0)))["label"].tolist()) == [0, 1]
    for task, has_boxes in [("classification", False), ("detection", True)]:
        (sample,) = Evaluation(EvalSettings(task=task, data=str(folder))).dataset.read(0, 0, 1)
        assert sample.has("boxes") == has_boxes


def test_a_bad_box_is_no_sample_of_a_run(tmp_path, capsys):
    table = "image,label,x1,y1,x2,y2\n" + "".join(f"{n}.jpg,dog,1,1,9,9\n{n}.jpg,dog,5,5,5,5\n" for n in range(8))
    folder = write_files(tmp_path / "in", {"boxes.csv": table, **{f"{n}.jpg": jpeg(n) for n in range(8)}})
    runs.train(tmp_path / "run", f"data.train={folder}", "train.steps=2", recipe=runs.GROUNDING)
    said = " ".join("".join(capsys.readouterr()).split())
    assert "epochs of 8 samples" in said and "images that are kept: 8." in said and "Replaced" not in said
    part = TrainingPart(open_dataset(str(folder)), 0.25)
    assert part.bad_boxes == [n for n, entry in enumerate(stored_entries(part)) if isinstance(entry, BadBox)]
