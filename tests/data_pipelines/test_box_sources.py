"""Each box format, as its own tools write it."""

import json
import os
import pickle

import pytest

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.sample import Box, Sample, stored_entries
from data_pipelines.sources.record import Options
from tests.support.files import jpeg, write_files

IMAGE = jpeg(size=(40, 30))
SIZE = {"width": 40, "height": 30}


def read(path, **options):
    """The samples by key, and (the end of the place, the cause) of whatever was skipped."""
    all_entries = list(stored_entries(open_dataset(str(path), Options(**options))))
    skipped = [(entry.where.rpartition("/")[2], entry.cause) for entry in all_entries if not isinstance(entry, Sample)]
    return {entry.key: entry for entry in all_entries if isinstance(entry, Sample)}, skipped


def named(sample):
    return {box.xyxy: [(n, sample.captions[n][start:end]) for n, start, end in box.spans] for box in sample.boxes}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def coco(annotations, **changes):
    images = [{"id": "a", "file_name": "a.JPG", **SIZE}, {"id": 2, "file_name": "b.jpg", **SIZE}]
    categories = [{"id": 10, "name": "sea_lion"}, {"id": "9", "name": "cat"}, {"id": 44, "name": "dog"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories, **changes})


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "in", {"images/a.JPG": IMAGE, "images/b.jpg": IMAGE})


def test_coco_instances_survive_packing(vlp, folder, tmp_path):
    annotations = [
        {"image_id": "a", "category_id": 44, "bbox": [1, 2, 10, 20.5], "iscrowd": 0},
        {"image_id": "a", "category_id": 9, "bbox": [30, -1, 12, 11], "iscrowd": 1},
    ]
    write_files(folder, {"instances.json": "\ufeff" + coco(annotations)})
    vlp("pack", folder / "instances.json", tmp_path / "out")
    classes, boxes = ["cat", "sea lion", "dog"], (Box((1, 2, 11, 22.5), (), 2), Box((30, 0, 40, 10), (), 0, True))
    expected = {
        "a.JPG": Sample("a.JPG", IMAGE, ("a photo of a cat.", "a photo of a dog."), None, boxes, (0, 2), (), classes),
        "b.jpg": Sample("b.jpg", IMAGE, boxes=(), labels=(), classes=classes),
    }
    assert read(tmp_path / "out") == read(folder) == read(folder, format="coco") == (expected, [])


@pytest.mark.parametrize(("boxed", "classes"), [(1, ["cat", "dog"]), (0, ["pets", "cat", "dog"])])
def test_the_parent_of_roboflows_classes_is_no_class_unless_it_has_a_box(folder, boxed, classes):
    listed = enumerate([("pets", "none"), ("cat", "pets"), ("dog", "pets")])
    categories = [{"id": n, "name": name, "supercategory": parent} for n, (name, parent) in listed]
    content = coco([{"image_id": 2, "category_id": boxed, "bbox": [1, 1, 5, 5]}], categories=categories)
    sample = read(write_files(folder, {"_annotations.coco.json": content}))[0]["b.jpg"]
    assert (sample.classes, sample.labels) == (classes, (0,))


def test_a_bad_box_is_counted_and_costs_no_other(folder):
    boxes = [[1, 1, 5, 5], [1, 1, 0, 5], [50, 1, 5, 5], [0.1, 0.1, 0.5, 0.5], [1, 1, float("nan"), 5], [1, 2], None]
    annotations = [{"image_id": "a", "category_id": 9, "bbox": box} for box in boxes]
    annotations += [{**annotations[0], "category_id": 3}, {**annotations[1], "image_id": 2}]
    samples, skipped = read(write_files(folder, {"instances.json": coco([*annotations, {"image_id": 7}])}))
    assert {key: sample.boxes for key, sample in samples.items()} == {"a.JPG": (Box((1, 1, 6, 6), (), 0),)}
    assert skipped[0] == ("instances.json: a.JPG, entry 2 of `annotations`", "empty box")
    assert [cause for _, cause in skipped[1:]] == [
        "box outside the image",
        "box in fractions",
        *["unreadable box"] * 3,
        "box of an unknown class",
        "no usable box",
        "boxes of an unlisted image",
    ]


def test_a_class_that_loses_its_only_box_does_not_become_absent(folder):
    annotations = [BOX, {**BOX, "category_id": 44, "bbox": [1, 2]}]
    samples, skipped = read(write_files(folder, {"instances.json": coco(annotations)}))
    assert (list(samples), [cause for _, cause in skipped]) == (["a.JPG"], ["no usable box"])


LABELS = "1 0.5 0.5 0.5 0.2\n0 0.1 0.1 0.5 0.2 0.25 0.9\n"
YOLO = {
    "ultralytics": {
        "pets.yaml": "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\nnames:\n  1: dog\n  0: cat\n",
        "images/train/": "labels/train/",
        "images/val/": "labels/val/",
    },
    "roboflow": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\nnames: [cat, dog]",
        "train/images/": "train/labels/",
        "valid/images/": "valid/labels/",
    },
    "lists": {
        "data.yaml": "\ufefftrain: [train.txt]\r\nval: /content/x/images/v\r\nnames: [cat, dog]\r\ndownload: touch ran",
        "train.txt": "./images/t/a.JPG\r\n\r\nimages\\t\\b.jpg\r\n./images/t/c.jpg",
        "images/t/": "labels/t/",
        "images/v/": "labels/v/",
    },
    "no yaml": {"classes.txt": "cat\ndog\n", "images/train/": "labels/train/", "images/val/": "labels/val/"},
    "beside": {
        "train/classes.txt": "\ufeffcat\r\ndog\r\n\r\n",
        "obj.names": "cat\ndog",
        "train/": "train/",
        "val/": "val/",
    },
    "cvat": {"obj.names": "cat\ndog", "obj_train_data/": "obj_train_data/", "obj_val_data/": "obj_val_data/"},
}


@pytest.mark.parametrize("layout", YOLO)
@pytest.mark.parametrize("format", [None, "yolo"])
def test_yolo_layouts(tmp_path, layout, format):
    *files, (images, labels), (other_images, other_labels) = YOLO[layout].items()
    train = {images + name: IMAGE for name in ("a.JPG", "b.jpg", "c.jpg")}
    train |= {labels + "a.TXT": "\ufeff" + LABELS.replace("\n", " \r\n\r\n"), labels + "b.txt": ""}
    write_files(tmp_path, {**dict(files), **train, other_images + "v.jpg": IMAGE, other_labels + "v.txt": LABELS})
    samples, skipped = read(tmp_path, format=format)
    boxes = (Box((10, 12, 30, 18), (), 1), Box((4, 3, 20, 27), (), 0))
    assert [(s.boxes, s.labels, s.classes) for s in samples.values()] == [
        (boxes, (0, 1), ["cat", "dog"]),
        *[((), (), ["cat", "dog"])] * 2,
    ]
    assert skipped == []
    for options in ({"split": "val"}, {"usual_split": "test"}):
        assert [sample.boxes for sample in read(tmp_path, **options)[0].values()] == [boxes]


def test_yolo_rows_that_are_not_boxes(folder):
    rows = "0 .5 .5 1 1\n0 20 15 10 10\n1 .5 .5 .1 .1\n0 .5 .5 .1 .1 .9\ncat .5 .5 .1 .1"
    samples, skipped = read(write_files(folder, {"classes.txt": "cat", "labels/a.txt": rows, "labels/z.txt": rows}))
    assert samples["images/a.JPG"].boxes == (Box((0, 0, 40, 30), (), 0),)
    assert skipped == [
        ("a.txt, line 2", "box in pixels"),
        ("a.txt, line 3", "box of an unknown class"),
        ("a.txt, line 4", "unreadable box"),
        ("a.txt, line 5", "unreadable box"),
        ("z.txt", "no image"),
    ]


def test_an_empty_line_among_yolo_names_is_not_guessed_at(folder):
    with pytest.raises(InputError, match=r"classes\.txt: line 2 is empty"):
        read(write_files(folder, {"classes.txt": "cat\n\ndog", "labels/a.txt": LABELS}))


def test_yolo_settings_may_use_a_few_aliases(folder):
    files = {"data.yaml": "train: &all [images]\nval: *all\nnames: [cat, dog]", "labels/a.txt": LABELS}
    assert len(read(write_files(folder, files), split="val")[0]) == 2


def test_yolo_keypoints_are_not_a_polygon(folder):
    files = {"data.yaml": "train: images\nkpt_shape: [1, 2]\nnames: [cat]", "labels/a.txt": "0 .5 .5 .5 .2 .9 .9"}
    assert read(write_files(folder, files))[0]["images/a.JPG"].boxes == (Box((10, 12, 30, 18), (), 0),)


def test_mdetr_joins_the_entries_of_an_image_and_keeps_origins_apart(tmp_path):
    texts = [(" a cat\r\non a mat ", "coco"), ("the pet", "coco"), ("a bus", "coco"), ("a dog", "vg")]
    images = [
        {"id": n, "file_name": "1.jpg", "width": "40", "height": "30", "caption": text, "data_source": source}
        | {"tokens_negative": [[0, len(text)]]}
        for n, (text, source) in enumerate(texts)
    ]
    annotations = [
        {"image_id": 0, "bbox": [1, 2, 3, 4], "tokens_positive": [[0, 7]]},
        {"image_id": 0, "bbox": [5, 5, 9, 9], "tokens_positive": [[10, 18]]},
        {"image_id": 0, "bbox": [6, 6, 9, 9], "tokens_positive": [[30, 40]]},
        {"image_id": 1, "bbox": [1, 2, 3, 4], "tokens": [[0, 3], [4, 7]]},
        {"image_id": 3, "bbox": [1, 2, 3, 4], "tokens_positive": [[2, 5]]},
    ]
    files = {"coco/train2014/1.jpg": IMAGE, "vg/1.jpg": IMAGE, "mdetr/mixed.json": coco(annotations, images=images)}
    samples, skipped = read(write_files(tmp_path, files) / "mdetr/mixed.json")
    first = samples["coco/train2014/1.jpg"]
    assert (first.captions, first.labels, first.absent) == (("a cat\non a mat", "the pet", "a bus"), None, ())
    assert named(first) == {(1, 2, 4, 6): [(0, "a cat"), (1, "the pet")], (5, 5, 14, 14): [(0, "a mat")]}
    assert named(samples["vg/1.jpg"]) == {(1, 2, 4, 6): [(0, "dog")]}
    assert skipped == [("mixed.json: image id 0, entry 3 of `annotations`", "box with a bad span")]


def test_mdetrs_flickr_images_lie_in_a_folder_for_each_split(tmp_path):
    images = [{"id": 2, "file_name": "1.jpg", "caption": "a cat", "dataset_name": "flickr"}]
    content = coco([{**BOX, "tokens_positive": [[2, 5]]}], images=images)
    write_files(tmp_path, {"mdetr/final_flickr_separateGT_val.json": content, "photos/val/1.jpg": IMAGE})
    assert list(read(tmp_path / "mdetr/final_flickr_separateGT_val.json", images=tmp_path / "photos")[0]) == ["1.jpg"]


def test_odvg_from_mmdetection_may_list_a_phrase_in_parts(folder):
    region = {"bbox": [1, 2, 3, 4], "phrase": ["a cat", "pet"], "tokens_positive": [[0, 1], [2, 5], [10, 13]]}
    row = {"filename": "b.jpg", "grounding": {"caption": "a cat, my pet", "regions": [region]}}
    sample = read(write_files(folder, {"a_vg.json": lines(row)}) / "a_vg.json")[0]["b.jpg"]
    assert named(sample) == {(1, 2, 3, 4): [(0, "a cat"), (0, "pet")]}


def test_a_phrase_that_is_listed_word_by_word_is_one_span(folder):
    region = {"bbox": [1, 2, 3, 4], "tokens_positive": [[6, 9], [0, 1], [2, 5], [2, 4], [14, 17]]}
    row = {"filename": "b.jpg", "grounding": {"caption": "a big cat, my pet", "regions": [region]}}
    sample = read(write_files(folder, {"a.jsonl": lines(row)}) / "a.jsonl")[0]["b.jpg"]
    assert named(sample) == {(1, 2, 3, 4): [(0, "a big cat"), (0, "pet")]}


@pytest.mark.parametrize(("second", "classes"), [("dog", ["cat", "dog"]), ("bus", ["dog"])])
def test_odvg_takes_classes_without_a_box_from_its_own_label_map(folder, second, classes):
    row = {"filename": "b.jpg", "detection": {"instances": [{"bbox": [1, 2, 3, 4], "label": 1, "category": "dog"}]}}
    write_files(folder, {"a.jsonl": lines(row), "pets_label_map.json": json.dumps({0: "cat", 1: second})})
    sample = read(folder / "a.jsonl")[0]["b.jpg"]
    assert (sample.classes, sample.classes[sample.boxes[0].label]) == (classes, "dog")


def test_odvg_detection(folder):
    instances = [{"bbox": [1, 2, 3, 4], "label": 10, "category": "dog"}, {"bbox": [5, 6, 7, 8], "label": 2}]
    rows = lines(
        {"filename": "a.JPG", **SIZE, "detection": {"instances": instances}},
        {"filename": "b.jpg", **SIZE, "detection": {"instances": []}},
        {"filename": "c.jpg"},
    )
    samples, skipped = read(write_files(folder, {"a.json": rows, "label_map.json": '{"2": "cat"}'}) / "a.json")
    assert [(s.boxes, s.classes) for s in samples.values()] == [
        ((Box((1, 2, 3, 4), (), 1), Box((5, 6, 7, 8), (), 0)), ["cat", "dog"]),
        ((), ["cat", "dog"]),
    ]
    assert skipped == [("a.json: line 3", "unreadable row")]


def test_odvg_grounding(folder):
    regions = [
        {"bbox": [[1, 2, 3, 4], [5, 6, 7, 8]], "phrase": "cats", "tokens_positive": [[14, 18]]},
        {"bbox": [2, 2, 9, 9], "phrase": "Two cats"},
    ]
    row = {"filename": "a.JPG", **SIZE, "grounding": {"caption": "two cats, and cats", "regions": regions}}
    row["detection"] = {"instances": [{"bbox": [3, 3, 9, 9], "label": 0, "category": "sofa"}]}
    sample = read(write_files(folder, {"a.jsonl": lines(row)}) / "a.jsonl")[0]["a.JPG"]
    assert sample.captions == ("two cats, and cats", "sofa")
    assert [box.spans for box in sample.boxes] == [((0, 14, 18),), ((0, 14, 18),), ((0, 0, 8),), ((1, 0, 4),)]


@pytest.mark.parametrize("spans", [[[3, 10]], [[2, 9]], [[3.0, "10"]]])
def test_odvg_spans_that_slipped_off_their_phrase_are_found_again(folder, spans):
    regions = [{"bbox": [1, 2, 3, 4], "phrase": "red cup", "tokens_positive": spans}]
    row = {"filename": "b.jpg", "grounding": {"caption": " a red cup", "regions": regions}}
    sample = read(write_files(folder, {"a.jsonl": lines(row)}) / "a.jsonl")[0]["b.jpg"]
    assert named(sample) == {(1, 2, 3, 4): [(0, "red cup")]}


def refer_folder(root, references):
    annotations = [{"id": n, "image_id": 2, "bbox": [n, 2, 3, 4]} for n in (1, 2)]
    files = {"refcoco/instances.json": coco(annotations), "images/mscoco/images/train2014/b.jpg": IMAGE}
    return write_files(root, {**files, "refcoco/refs(unc).p": references}) / "refcoco"


def test_refcoco_splits(tmp_path):
    listed = [("train", 1, ["left cat", "cat"]), ("train", 2, ["cat"]), ("testA", 1, ["a"]), ("testB", 2, ["b"])]
    references = [
        {"split": split, "ann_id": box, "image_id": 2, "sentences": [{"sent": text, "raw": "?"} for text in texts]}
        for split, box, texts in listed
    ]
    root = refer_folder(tmp_path, pickle.dumps(references, 0))
    assert named(read(root)[0]["b.jpg"]) == {(1, 2, 4, 6): [(0, "left cat"), (1, "cat")], (2, 2, 5, 6): [(2, "cat")]}
    assert read(root / "refs(unc).p", split="testb")[0]["b.jpg"].captions == ("b",)
    assert read(root, split="test", format="refcoco")[0]["b.jpg"].captions == ("a", "b")


def test_refclef_has_references_in_two_test_splits(tmp_path):
    references = [
        {"split": split, "ann_id": 1, "image_id": 2, "sentences": ({"sent": split},)}
        for split in ("testA", "testAB", "testBC")
    ]
    root = refer_folder(tmp_path, pickle.dumps(references))
    (tmp_path / "images/mscoco/images/train2014").rename(tmp_path / "images/saiapr_tc-12")
    assert read(root, split="testA")[0]["b.jpg"].captions == ("testA", "testAB")
    assert read(root, split="testB")[0]["b.jpg"].captions == ("testAB", "testBC")
    assert read(root, split="testAB")[0]["b.jpg"].captions == ("testAB",)


def test_a_small_pickle_cannot_unfold_into_millions_of_expressions(tmp_path):
    reference = {"split": "train", "ann_id": 1, "image_id": 2, "sentences": [{"sent": "a cat"}] * 3000}
    with pytest.raises(InputError, match="repeats the same parts"):
        read(refer_folder(tmp_path, pickle.dumps([reference] * 3000)))


def test_refcoco_from_python_2(tmp_path):
    written = (
        b"(l(dS'split'\nS'val'\nsS'ann_id'\nL1L\nsS'image_id'\nI2\nsS'sentences'\n(l(dS'sent'\nS'caf\\xc3\\xa9'\nsasa."
    )
    assert named(read(refer_folder(tmp_path, written))[0]["b.jpg"]) == {(1, 2, 4, 6): [(0, "café")]}


def test_a_pickle_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"asks to run \w+\.mkdir"):
        read(refer_folder(tmp_path, pickle.dumps([Maker()])))
    assert not (tmp_path / "ran").exists()


def test_flickr_entities(tmp_path):
    text = "[/EN#7/people/other Two  men] in [/EN#8/scene a park] .\r\n\r\n[/EN#0/notvisual It] is [/EN#9/people Al]"
    box = "<bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>21</xmax><ymax>30</ymax></bndbox>"
    xml = (
        "<annotation><size><width>40</width><height>30</height></size>"
        f"<object><name>7</name><name>9</name>{box.format(1)}</object><object><name>7</name>{box.format(11)}</object>"
        "<object><name>8</name><nobndbox>0</nobndbox><scene>1</scene></object></annotation>"
    )
    files = {"train.txt": "1\r\n2\r\n3\r\n", "test.txt": "4", "Annotations/1.xml": "\ufeff" + xml}
    files["Annotations/2.xml"] = '<!DOCTYPE annotation [<!ENTITY a "7">]>' + xml.replace(">7<", ">&a;<")
    for number in range(1, 5):
        files |= {f"Sentences/{number}.txt": "\ufeff" + text, f"flickr30k-images/{number}.jpg": IMAGE}
    samples, skipped = read(write_files(tmp_path, files))
    assert samples["1.jpg"].captions == ("Two men in a park .", "It is Al")
    assert named(samples["1.jpg"]) == {(0, 0, 20, 29): [(0, "Two men"), (1, "Al")], (10, 0, 20, 29): [(0, "Two men")]}
    assert skipped == [("2.xml", "unreadable annotation"), ("3.xml", "missing annotation")]


def test_phrases(folder):
    cat, mat = {"phrase": "a cat", "box": [1, 2, 3, 4]}, {"Phrase": "a mat", "Box": [5, 6, 7, 8]}
    rows = lines(
        {"image": "a.JPG", "caption": " A  cat on a mat", "boxes": [cat], "absent": ["a dog", "A mat"]},
        {"image": "a.JPG", "caption": "a  cat on a mat", "boxes": [mat, {**cat, "phrase": "Tom"}], "absent": "A dog"},
        {"file_name": "b.jpg", "boxes": [cat, {**cat, "box": [2, 2, 9, 9]}, {"phrase": "lost", "box": [9, 9, 2, 2]}]},
        {"image": "b.jpg", "boxes": [{**cat, "box": [3, 3, 9, 9]}]},
        {"image": "b.jpg", "boxes": [mat], "split": "test"},
    )
    samples, skipped = read(write_files(folder, {"a.jsonl": "\ufeff" + rows.replace("\n", "\r\n\r\n")}) / "a.jsonl")
    assert [(s.captions, s.absent) for s in samples.values()] == [
        (("A  cat on a mat", "Tom"), ("a dog",)),
        (("a cat",), ()),
    ]
    assert named(samples["a.JPG"]) == {(1, 2, 3, 4): [(0, "A  cat"), (1, "Tom")], (5, 6, 7, 8): [(0, "a mat")]}
    assert list(named(samples["b.jpg"]).values()) == [[(0, "a cat")]] * 3
    assert skipped == [("a.jsonl: line 5, box 3", "empty box")]


def test_a_split_that_only_a_late_row_states_stays_out_of_training(folder):
    row = {"image": "a.JPG", "boxes": [{"phrase": "a cat", "box": [1, 2, 3, 4]}]}
    write_files(folder, {"a.jsonl": lines(*[row] * 150, {**row, "image": "b.jpg", "split": "test"})})
    assert list(read(folder / "a.jsonl")[0]) == ["a.JPG"]


def test_a_table_with_boxes_of_another_kind_is_still_a_table(folder):
    write_files(folder, {"a.jsonl": lines({"image": "b.jpg", "text": "x", "boxes": [[1, 2, 3, 4]]})})
    assert read(folder / "a.jsonl") == ({"b.jpg": Sample("b.jpg", IMAGE, ("x",))}, [])


BOX = {"image_id": 2, "category_id": 9, "bbox": [1, 1, 5, 5]}
TWO_NAMES = [{"filename": "b.jpg", "detection": {"instances": [{"label": 0, "category": name}]}} for name in "xy"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", coco([BOX, {}]), "at entry 2 of `annotations`: it lacks 'image_id'"),
        ("a.json", coco([BOX], images=[{"id": 1, "file_name": n} for n in "ab"]), "entry 2 of `images`: an earlier"),
        ("a.json", coco([BOX], categories=[{"id": 1}]), "it lacks 'name'"),
        ("a.jsonl", lines(*TWO_NAMES), "a.jsonl: line 2: label 0 is 'y', but was 'x'"),
        ("a.yaml", "train: [", "not valid YAML"),
        ("a.yaml", "train: images\nnames: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yaml", "train: images\nnc: 2", "lists no class names"),
        ("a.yaml", "train: images\nnc: 2\nnames: [cat]", "has 1 `names`, but `nc: 2`"),
        ("a.yaml", "train: images\nnames: [cat, no]", "class 1 as text. Put it in quotes"),
        ("a.yaml", "train: gone\nval: images\nnames: [cat]", "Cannot find 'gone', the `train`"),
        ("a.yaml", "train: images\nnames: [cat]", "has a .txt file"),
        ("images/b.txt", LABELS, "has YOLO labels but no class names"),
        ("refs(unc).p", "\x80", "is not a RefCOCO pickle"),
        ("refs(unc).p", pickle.dumps([{}]), "at entry 1: it lacks 'split'"),
    ],
)
def test_a_bad_file_gives_its_cause(vlp, folder, tmp_path, name, content, message):
    path = write_files(folder, {name: content}) / name
    assert message in vlp("pack", folder if "/" in name else path, tmp_path / "out", status=2)


def test_a_folder_with_captions_and_boxes_says_how_to_get_the_boxes(vlp, folder, grounding_run):
    captions = coco([{"image_id": 7, "caption": "A cup."}])
    write_files(folder, {"captions.json": captions, "instances.json": coco([])})
    errors = vlp("eval", grounding_run, "detection", folder, status=2)
    assert f"Reading {folder}/captions.json. For the boxes, name {folder}/instances.json instead." in errors
    assert "pack the file that holds them" in errors
    (folder / "instances.json").unlink()
    assert "For the boxes" not in vlp("eval", grounding_run, "detection", folder, status=2)
