"""Rules that hold in every reader: splits, finding an image, several captions, and boxes that are not read."""

import json
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from data_pipelines.errors import InputError
from tests.data_pipelines.test_box_sources import BOX, IMAGE, coco, lines, named, read
from tests.support.files import jpeg, write_files
from tests.support.workbooks import workbook

REGION = {"bbox": [1, 1, 6, 6], "phrase": "cat"}


def listed(names, **more):
    return [{"id": number, "file_name": name, **more} for number, name in enumerate(names)]


def each(names, **annotation):
    return [{**annotation, "image_id": number} for number in range(len(names))]


LISTINGS = {
    "a.csv": lambda names: "image,text\n" + "".join(f"{name},a cat\n" for name in names),
    "a.xlsx": lambda names: workbook(one=[["image", "text"], *([name, "a cat"] for name in names)]),
    "table.jsonl": lambda names: lines(*({"file_name": name, "text": "a cat"} for name in names)),
    "coco_captions.json": lambda names: coco(each(names, caption="a cat"), images=listed(names)),
    "coco_boxes.json": lambda names: coco(each(names, **BOX), images=listed(names)),
    "mdetr.json": lambda names: coco(
        each(names, **BOX, tokens_positive=[[2, 5]]), images=listed(names, caption="a cat")
    ),
    "odvg.jsonl": lambda names: lines(*({"filename": name, "grounding": {"regions": [REGION]}} for name in names)),
    "phrases.jsonl": lambda names: lines(
        *({"image": n, "boxes": [{"phrase": "cat", "box": [1, 1, 6, 6]}]} for n in names)
    ),
    "flickr.token": lambda names: "".join(f"{name}#0\ta cat\n" for name in names),
}
WITH_OWN_SPLITS = {
    "karpathy.json": lambda names: json.dumps(
        {"images": [{"filename": name, "split": "train", "sentences": [{"raw": "a cat"}]} for name in names]}
    ),
    "yolo.txt": "\n".join,
}


def listing(folder, kind, names, files):
    labels = {name.replace(".jpg", ".txt"): "0 .5 .5 .2 .2" for name in files} | {"classes.txt": "cat"}
    content = (LISTINGS | WITH_OWN_SPLITS)[kind](names)
    return write_files(folder, {kind: content, **files, **(labels if kind == "yolo.txt" else {})}) / kind


@pytest.mark.parametrize("kind", LISTINGS | WITH_OWN_SPLITS)
@pytest.mark.parametrize(
    "start",
    ["/home/ann/set/", "D:\\set\\", "..\\..\\tool\\upload\\4\\", "set/", "/data/local-files/?d=set/", "s3://set/"],
)
def test_paths_of_another_machine(tmp_path, kind, start):
    files = {"images/cat/1.jpg": jpeg(1), "images/dog/1.jpg": jpeg(2)}
    samples, skipped = read(listing(tmp_path, kind, [f"{start}cat/1.jpg", f"{start}dog/1.jpg"], files))
    assert ([sample.image for sample in samples.values()], skipped) == (list(files.values()), [])


def test_two_paths_that_end_in_one_file_are_not_guessed_at(tmp_path):
    with pytest.raises(InputError, match="either could be"):
        read(listing(tmp_path, "a.csv", ["/old/cat/1.jpg", "/old/dog/1.jpg"], {"1.jpg": IMAGE}))


def test_a_missing_image_is_not_replaced_by_one_of_its_name(tmp_path):
    path = listing(tmp_path, "a.csv", ["cat/1.jpg", "dog/2.jpg"], {"cat/1.jpg": IMAGE, "2.jpg": IMAGE})
    assert read(path)[1] == [("2.jpg", "missing image")]


@pytest.mark.parametrize("kind", LISTINGS | WITH_OWN_SPLITS)
@pytest.mark.parametrize(("written", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_in_another_unicode_form(tmp_path, kind, written, stored):
    on_disk = f"{unicodedata.normalize(written, 'été')}/{unicodedata.normalize(stored, '한글 café')}.jpg"
    names = ["plain.jpg", unicodedata.normalize(written, on_disk)]
    samples, skipped = read(listing(tmp_path, kind, names, {"plain.jpg": IMAGE, on_disk: jpeg(1)}))
    assert ([sample.image for sample in samples.values()], skipped) == ([IMAGE, jpeg(1)], [])


@pytest.mark.parametrize("kind", LISTINGS)
def test_the_folders_of_listed_images_are_splits(tmp_path, capsys, kind):
    names = [f"images/{split}/1.jpg" for split in ("test", "valid", "train")]
    path = listing(tmp_path, kind, names, dict.fromkeys(names, IMAGE))
    assert list(read(path)[0]) == names[2:]
    assert "2 of 3 entries are in other splits" in capsys.readouterr().err
    assert list(read(path, usual_split="val")[0]) == list(read(path, split="val")[0]) == names[1:2]
    assert list(read(path, usual_split="test")[0]) == names[:1]
    assert list(read(path.rename(path.with_stem("my_train")))[0]) == names


def in_folders(splits, pattern):
    return {pattern.format(split): IMAGE for split in splits}


def yolo(splits, pattern):
    labels = {pattern.format(split).replace(".jpg", ".txt"): "0 .5 .5 .2 .2" for split in splits}
    return {"classes.txt": "cat", **in_folders(splits, pattern), **labels}


def split_lists(splits, line):
    return {f"{split}.txt": line.format(split) for split in splits}


SPLIT_LAYOUTS = {
    "folders": lambda splits: in_folders(splits, "{0}/cat/{0}.jpg") | {"preview.jpg": IMAGE},
    "named alike": lambda splits: in_folders(splits, "seg_{0}/cat/{0}.jpg"),
    "within classes": lambda splits: in_folders(splits, "cat/{0}/{0}.jpg") | in_folders(splits, "dog/{0}/dog.png"),
    "class lists": lambda splits: in_folders(splits, "cat/{}.jpg") | split_lists(splits, "cat/{}.jpg 0"),
    "caption lists": lambda splits: (
        in_folders(splits, "a{}.jpg") | {f"a{split}.txt": "a cat" for split in splits} | split_lists(splits, "a{}")
    ),
    "yolo folders": lambda splits: yolo(splits, "images/{0}2017/{0}.jpg"),
    "yolo lists": lambda splits: yolo(splits, "images/{}.jpg") | split_lists(splits, "./images/{}.jpg"),
    "column": lambda splits: (
        in_folders(splits, "{}.jpg")
        | {"metadata.csv": "image,text,set\n" + "".join(f"{s}.jpg,a,{s}\n" for s in splits)}
    ),
    "sheets": lambda splits: (
        in_folders(splits, "{}.jpg")
        | {"a.xlsx": workbook(**{s: [["image", "text"], [f"{s}.jpg", "a"]] for s in splits})}
    ),
    "coco": lambda splits: (
        in_folders(splits, "{}.jpg")
        | {
            "a.json": coco(
                each(splits, **BOX),
                images=[{"id": n, "file_name": f"{s}.jpg", "split": s} for n, s in enumerate(splits)],
            )
        }
    ),
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
@pytest.mark.parametrize(("splits", "validated"), [(("train", "test", "val"), "val"), (("train", "test"), "test")])
def test_each_purpose_takes_its_split(tmp_path, layout, splits, validated):
    write_files(tmp_path, SPLIT_LAYOUTS[layout](splits))
    for usual, chosen in (("train", "train"), ("test", "test"), ("val", validated)):
        samples, skipped = read(tmp_path, usual_split=usual)
        assert ([key.endswith(f"{chosen}.jpg") for key in samples if key.endswith(".jpg")], skipped) == ([True], [])


@pytest.mark.parametrize(
    "content",
    [
        coco([{"image_id": 2, "caption": ["a cat", "a pet"]}]),
        json.dumps({"images": [{"filename": "b.jpg", "split": "val", "sentences": ["a cat", "a pet"]}]}),
        lines({"image": "b.jpg", "caption_1": "a cat", "caption_2": "a pet", "boxes": [], "absent": ["a dog"]}),
    ],
    ids=["coco", "karpathy", "phrases"],
)
def test_several_captions(tmp_path, content):
    path = write_files(tmp_path, {"a.json": content, "b.jpg": IMAGE}) / "a.json"
    assert read(path)[0]["b.jpg"].captions == ("a cat", "a pet")


def test_rows_that_join_are_counted_and_images_of_one_name_do_not_join(tmp_path, capsys):
    rows = [{"filepath": within, "filename": "1.jpg", "split": "val", "sentences": [within]} for within in "aab"]
    write_files(tmp_path, {"rows.json": json.dumps({"images": rows}), "a/1.jpg": jpeg(1), "b/1.jpg": jpeg(2)})
    captions_by_image = {sample.image: sample.captions for sample in read(tmp_path / "rows.json")[0].values()}
    assert captions_by_image == {jpeg(1): ("a", "a"), jpeg(2): ("b",)}
    assert "1 of 3 entries name an image again" in capsys.readouterr().err


def test_a_list_of_rows_that_is_named_as_json_lines(tmp_path):
    rows = json.dumps([{"filename": "a.JPG ", "grounding": {"regions": [REGION]}}], indent=1)
    assert list(read(write_files(tmp_path, {"rows.jsonl": rows, "a.jpg": IMAGE}))[0]) == ["a.jpg"]


def test_a_workbook_as_people_fill_it_in(tmp_path):
    rows = [
        ["My photos"],
        [],
        [None, " File Name", "Caption", "Label"],
        [None, "a.jpg", "a cat", 3],
        [None, None, 7, 3],
    ]
    files = {"a.xlsx": workbook("B4:B5", notes=[["by Ann"]], photos=rows), "a.jpg": IMAGE}
    (sample,) = read(write_files(tmp_path, files) / "a.xlsx")[0].values()
    assert (sample.captions, sample.label) == (("a cat", "7"), 0)
    write_files(tmp_path, {"a.xlsx": workbook(old=rows[:4], new=[["image", "class"], ["a.jpg", 3]])})
    with pytest.raises(InputError, match="--subset: old, new"):
        read(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", subset="new")[0]["a.jpg"].captions == ("a photo of a 3.",)


@pytest.mark.parametrize(
    "cells",
    [
        {"xmin": 1, "ymin": 1, "xmax": 5, "ymax": 5},
        {"x": 1, "y": 1, "w": 5, "h": 5},
        {"bbox": [1, 1, 5, 5]},
        {"objects": {"bbox": [[1, 1, 5, 5]], "category": [0]}},
        {"faces": [{"box": [1, 1, 5, 5]}]},
    ],
    ids=lambda cells: next(iter(cells)),
)
def test_a_table_never_loses_its_boxes_silently(tmp_path, capsys, cells):
    plain, column = {"image": "a.jpg", "caption": "a cat"}, next(iter(cells))
    for rows in ([plain | cells], [*[plain] * 100, plain | cells]):
        read(write_files(tmp_path, {"a.jsonl": lines(*rows), "a.jpg": IMAGE}) / "a.jsonl")
        assert repr(column) in capsys.readouterr().err.partition("Warning")[2]
    with pytest.raises(InputError, match=rf"table of boxes or masks \({column}"):
        read(write_files(tmp_path, {"a.jsonl": lines({"scan": "a.jpg", **cells})}) / "a.jsonl")


def test_the_hubs_refcoco_rows_are_expressions(tmp_path):
    question = "Please carefully observe the area circled in the image and come up with a caption for the area."
    shared = {"image": {"bytes": IMAGE}, "question": question, "iscrowd": 0, "file_name": "COCO_1_0.jpg"}
    rows = [
        shared | {"answer": ["left cat", "cat"], "bbox": [1, 2, 3, 4]},
        shared | {"answer": ["mat"], "bbox": [5] * 4},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "val-00000-of-00001.parquet")
    (sample,) = read(tmp_path)[0].values()
    assert named(sample) == {(1, 2, 4, 6): [(0, "left cat"), (1, "cat")], (5, 5, 10, 10): [(2, "mat")]}
    assert not sample.queries
    row = {"file_name": "a.jpg", "ref_id": 1, "sentences": [{"raw": "left cat"}], "bbox": [1, 2, 3, 4]}
    with pytest.raises(InputError, match="--box-format"):
        read(write_files(tmp_path, {"a.jsonl": lines(row), "a.jpg": IMAGE}) / "a.jsonl")


@pytest.mark.parametrize(
    ("row", "xyxy", "message"),
    [
        (".7 .6 .2 .2 .66 .56 .74 .56 .7 .6 .67 .65 .73 .65", (24, 15, 32, 21), "only the box is read"),
        (".5 .5 .5 .4 .4 .4 2 0 0 0", (10, 9, 30, 21), "only the box is read"),
        (".5 .5 .5 .4 -1 -1 -1 -1", (10, 9, 30, 21), "only the box is read"),
        (".4 .4 .5 .4 .5 .5 .4 .5", (16, 12, 20, 15), "could also be a box"),
        (".1 .1 .5 .1 .5 .5 .1 .5", (4, 3, 20, 15), ""),
    ],
)
def test_yolo_landmarks_against_polygons(tmp_path, capsys, row, xyxy, message):
    samples, _ = read(write_files(tmp_path, {"classes.txt": "face", "a.txt": f"0 {row}", "a.jpg": IMAGE}))
    assert samples["a.jpg"].boxes[0].xyxy == xyxy
    said = capsys.readouterr().err
    assert message in said and bool(said) == bool(message)


@pytest.mark.parametrize("folder", ["", "archive/"])
def test_yolo_settings_from_another_machine(tmp_path, folder):
    files = {"data.yaml": "path: /Users/ann/pets/data\ntrain: train\nnames: [cat]", "data/train/a.txt": "0 .5 .5 .5 .2"}
    write_files(tmp_path / folder, files | {"data/train/a.jpg": IMAGE})
    assert read(tmp_path)[0]["data/train/a.jpg"].boxes[0].xyxy == (10, 12, 30, 18)


@pytest.mark.parametrize(
    ("phrases", "starts", "warned"), [(("A man", "a man"), [[0], [21]], False), (("man", "man"), [[2, 23]] * 2, True)]
)
def test_a_phrase_that_a_caption_holds_twice(tmp_path, capsys, phrases, starts, warned):
    regions = [{"bbox": [n, 2, 30, 20], "phrase": phrase} for n, phrase in enumerate(phrases)]
    row = {"filename": "a.jpg", "grounding": {"caption": "A man hands a cup to a man .", "regions": regions}}
    sample = read(write_files(tmp_path, {"a.jsonl": lines(row), "a.jpg": IMAGE}) / "a.jsonl")[0]["a.jpg"]
    assert [[span.start for span in box.spans] for box in sample.boxes] == starts
    assert ("repeats a phrase" in capsys.readouterr().err) == warned
