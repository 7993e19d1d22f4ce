"""Pascal VOC, LabelMe, CVAT's XML, Label Studio's JSON, LVIS, and boxes with scores."""

import base64
import json
from random import Random

import pytest

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.sources.exports import xml_files
from grounding.prompts import random_prompt
from tests.data_pipelines.test_box_sources import IMAGE, SIZE, coco, read
from tests.support.files import jpeg, write_files
from vlp import dataloader


def boxes(sample):
    return [(sample.classes[box.label], *(round(edge, 2) for edge in box.xyxy)) for box in sample.boxes]


def voc_object(name, xyxy=(11, 6, 20, 15), more="", tag="object"):
    edges = "".join(f"<{e}>{n}</{e}>" for e, n in zip(("xmin", "ymin", "xmax", "ymax"), xyxy, strict=True))
    return f"<{tag}><name>{name}</name>{more}<bndbox>{edges}</bndbox></{tag}>"


def voc(*objects, filename=""):
    size = "<size><width>40</width><height>30</height></size>"
    return f"<annotation><filename>{filename}</filename>{size}{''.join(objects)}</annotation>"


@pytest.fixture
def devkit(tmp_path):
    head = voc_object("head", (12, 7, 14, 9), tag="part")
    files = {
        "Annotations/a.xml": voc(
            voc_object("RBC", more=head), voc_object("WBC", (1, 1, 40, 30), "<difficult>1</difficult>")
        ),
        "Annotations/b.xml": voc(voc_object("WBC"), voc_object("WBC", (5, 5, 5, 5)), filename="a.jpg"),
        "Annotations/c.xml": voc(),
        "ImageSets/Main/train.txt": "a\r\ngone\r\n",
        "ImageSets/Main/test.txt": "b",
        "ImageSets/Main/RBC_train.txt": "a 1",
        "ImageSets/Segmentation/val.txt": "a",
        "SegmentationClass/a.png": b"a mask",
        **{f"JPEGImages/{name}.jpg": jpeg(number) for number, name in enumerate("abcd")},
    }
    return write_files(tmp_path / "VOCdevkit/VOC2007", files)


@pytest.mark.parametrize("named", ["../..", "..", ".", "Annotations"])
def test_voc_by_any_of_its_folders(devkit, capsys, named):
    samples, skipped = read((devkit / named).resolve())
    (sample,) = samples.values()
    assert boxes(sample) == [("RBC", 10, 5, 20, 15), ("WBC", 0, 0, 40, 30)]
    assert [box.crowd for box in sample.boxes] == [False, True] and sample.image == jpeg(0)
    assert skipped == [("train.txt: gone", "no annotation file")]
    said = capsys.readouterr().err
    assert all(
        words in said for words in ("from: test, train.", "part (1)", "c.xml, are in no split", "d.jpg, have no")
    )


def test_voc_is_read_for_the_image_of_its_own_name_and_can_be_renamed(vlp, devkit, tmp_path, capsys):
    (tmp_path / "names.txt").write_text("WBC: white blood cell\nRBC: red blood cell")
    said = vlp("pack", devkit, tmp_path / "out", "--split", "test", "--class-names", tmp_path / "names.txt")
    assert "Skipped 1: empty box." in said
    (sample,) = read(tmp_path / "out")[0].values()
    assert (sample.image, sample.labels, boxes(sample)) == (jpeg(1), (1,), [("white blood cell", 10, 5, 20, 15)])
    assert list(read(devkit, split="test", bare_images=True)[0]) == ["JPEGImages/b.jpg"]
    assert "another image name" in capsys.readouterr().err


def test_two_years_of_voc_are_not_two_classes(devkit):
    files = {"Annotations/z.xml": voc(voc_object("cat")), "JPEGImages/z.jpg": IMAGE, "ImageSets/Main/train.txt": "z"}
    write_files(devkit.with_name("VOC2012"), files)
    with pytest.raises(InputError, match="several data sets"):
        read(devkit.parent)


def test_voc_beside_its_images_has_the_same_classes_in_every_split(tmp_path):
    files = {
        "train/a.xml": voc(voc_object("ant")),
        "train/copy.xml": voc(voc_object("ant", (1, 1, 3, 3)), filename="a.jpg"),
        "train/broken.xml": "<annotation><size>",
        "valid/label.xml": voc(voc_object("bee"), filename="C:\\photos\\b.jpg"),
        **dict.fromkeys(["train/a.jpg", "valid/b.jpg"], IMAGE),
    }
    samples, skipped = read(write_files(tmp_path, files))
    assert boxes(samples["a.jpg"]) == [("ant", 10, 5, 20, 15)]
    assert skipped == [("broken.xml", "unreadable annotation"), ("copy.xml", "missing image")]
    for sample in (read(tmp_path, split="val")[0]["b.jpg"], read(tmp_path / "valid")[0]["b.jpg"]):
        assert (sample.classes, sample.labels) == (["ant", "bee"], (1,))


def test_xml_entities_and_huge_files_are_refused(tmp_path, monkeypatch):
    text = '<!DOCTYPE annotation [<!ENTITY name "cat">]>' + voc(voc_object("&name;"))
    with pytest.raises(InputError, match="declares XML entities"):
        read(write_files(tmp_path, {"a.xml": text, "a.jpg": IMAGE}))
    monkeypatch.setattr(xml_files, "MAX_XML_BYTES", 10)
    with pytest.raises(InputError, match="over the limit for XML"):
        read(tmp_path)


def test_labelme_shapes_and_embedded_images(tmp_path, capsys):
    def labelme(*shapes, **more):
        listed = [{"shape_type": kind, "label": name, "points": points} for kind, name, points in shapes]
        return json.dumps({"shapes": listed, "imagePath": "..\\gone.jpg", "imageWidth": 40, "imageHeight": 30, **more})

    shapes = [
        ("rectangle", "box", [[20, 15], [10, 5]]),
        ("circle", "ball", [[10, 10], [13, 14]]),
        (None, "box", [[1, 2], [9, 3], [4, 8]]),
        ("line", "lane", [[0, 0], [9, 9]]),
    ]
    files = {
        "a.json": labelme(*shapes, imageData=base64.b64encode(IMAGE).decode()),
        "b.json": labelme(shapes[0], ("point", "ball", [[3, 3]])),
        "b.jpg": IMAGE,
    }
    samples, skipped = read(write_files(tmp_path, files))
    assert boxes(samples["a.json"]) == [("box", 10, 5, 20, 15), ("ball", 5, 5, 15, 15), ("box", 1, 2, 9, 8)]
    assert (samples["a.json"].image, samples["a.json"].classes) == (IMAGE, ["ball", "box"])
    assert skipped == [("b.json, shape 2", "no usable box")] and "line (1)" in capsys.readouterr().err


def cvat(body, meta=""):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("car", "bus", "rainy"))
    return f"<annotations><meta><task>{meta}<labels>{labels}</labels></task></meta>{body}</annotations>"


def test_cvat_shapes_and_subsets(tmp_path):
    shapes = (
        '<box label="car" xtl="10" ytl="10" xbr="30" ybr="20" rotation="90"/><tag label="rainy"/>'
        '<polygon label="car" points="1,2;9,3;4,8"/><ellipse label="car" cx="20" cy="15" rx="8" ry="2" rotation="90"/>'
        '<mask label="car" left="3" top="4" width="5" height="6" rle="0, 30"/>'
    )
    body = "".join(
        f'<image name="a.jpg" subset="{subset}" width="40" height="30">{inner}</image>'
        for subset, inner in (("Train", shapes), ("Test", ""))
    )
    write_files(tmp_path, {"annotations.xml": cvat(body), "images/Train/a.jpg": IMAGE, "images/Test/a.jpg": jpeg(1)})
    sample = read(tmp_path)[0]["a.jpg"]
    assert [box[1:] for box in boxes(sample)] == [(15, 5, 25, 25), (1, 2, 9, 8), (18, 7, 22, 23), (3, 4, 8, 10)]
    assert sample.classes == ["bus", "car"]
    tested = read(tmp_path, split="test")[0]["a.jpg"]
    assert (tested.image, tested.boxes) == (jpeg(1), ())


def test_cvat_tracks_need_every_frame(tmp_path):
    def export(folder, frames, first_image=0):
        box = '<box frame="{0}" outside="{1}" xtl="{0}" ytl="1" xbr="9" ybr="9"/>'
        track = "".join(box.format(frame, int(frame == 2)) for frame in frames)
        text = cvat(f'<track id="0" label="car">{track}</track>', "<start_frame>0</start_frame>")
        images = {f"images/frame_{first_image + number:06}.PNG": IMAGE for number in range(3)}
        return write_files(tmp_path / folder, {"annotations.xml": text, **images})

    samples, _ = read(export("whole", [0, 1, 2]))
    assert list(map(boxes, samples.values())) == [[("car", 0, 1, 9, 9)], [("car", 1, 1, 9, 9)], []]
    with pytest.raises(InputError, match="skips frame 1"):
        read(export("key frames", [0, 2]))
    with pytest.raises(InputError, match="no image frame_000000"):
        read(export("from one", [0, 1, 2], first_image=1))


def region(name="cat", **value):
    value = {"x": 25, "y": 10, "width": 50, "height": 20, "rectanglelabels": [name], **value}
    return {
        "type": "rectanglelabels",
        "from_name": "label",
        "original_width": 40,
        "original_height": 30,
        "value": value,
    }


def test_label_studio_takes_one_annotation_of_each_task(tmp_path, capsys):
    bare = [
        {"id": "r", "type": "polygon", "value": {"points": [[10, 10], [50, 20], [20, 50]]}},
        {"id": "r", "type": "labels", "value": {"labels": ["dog"]}},
    ]
    annotations = [
        {"result": [region(rotation=90), *bare], "updated_at": "2024-02"},
        {"result": [region("old")], "updated_at": "2024-01"},
        {"result": [], "updated_at": "2024-03", "was_cancelled": True},
    ]
    tasks = [
        {"data": {"image": "/data/upload/3/0a1b2c3d-my_cat.jpg"}, "annotations": annotations},
        {"data": {"photo": "/data/local-files/?d=pets/b%20c.jpg"}, "annotations": [{"result": []}]},
        {"data": {"image": "d.jpg"}, "annotations": [], "predictions": [{"result": [region("guess")]}]},
        {"data": {"image": "e.jpg"}, "annotations": annotations[2:]},
    ]
    write_files(tmp_path, {"project.json": json.dumps(tasks), "images/my cat.jpg": IMAGE, "images/b c.jpg": IMAGE})
    samples, skipped = read(tmp_path)
    assert list(map(boxes, samples.values())) == [[("cat", 4, 3, 10, 23), ("dog", 4, 3, 20, 15)], []] and not skipped
    assert not any(sample.boxes_by_model for sample in samples.values())
    said = capsys.readouterr().err
    assert all(words in said for words in ("cancelled annotations (2)", "only predictions (1)", "of a task (1)"))


def test_label_studio_json_min(tmp_path):
    rows = [
        {"id": 1, "image": "a.jpg", "annotation_id": 1, "label": [region("old")["value"]]},
        {"id": 1, "image": "a.jpg", "annotation_id": 2, "label": [region()["value"]]},
        {"id": 2, "image": "b.jpg", "annotation_id": 3},
        {"id": 3, "image": "c.jpg"},
    ]
    samples, _ = read(write_files(tmp_path, {"min.json": json.dumps(rows), "a.jpg": IMAGE, "b.jpg": IMAGE}))
    assert {key: boxes(sample) for key, sample in samples.items()} == {"a.jpg": [("cat", 10, 3, 30, 9)], "b.jpg": []}
    write_files(
        tmp_path, {"min.json": json.dumps([rows[0] | {"caption": "a cat", "label": None, "box": rows[0]["label"]}])}
    )
    assert read(tmp_path / "min.json")[0]["a.jpg"].captions == ("a cat",)


def test_label_studios_percentages_are_never_taken_for_pixels(tmp_path):
    outline = {"x": 25, "y": 10, "width": 50, "height": 20, "rotation": 0, "original_width": 40, "original_height": 30}
    row = {"id": 1, "ocr": "a.jpg", "annotation_id": 1, "bbox": [outline], "label": [outline | {"labels": ["cat"]}]}
    (sample,) = read(write_files(tmp_path, {"min.json": json.dumps([row]), "a.jpg": IMAGE}))[0].values()
    assert boxes(sample) == [("cat", 10, 3, 30, 9)]
    cell = json.dumps([outline]).replace('"', '""')
    unread = {"bare.json": json.dumps([{"image": "a.jpg", "bbox": [outline]}]), "t.csv": f'image,bbox\na.jpg,"{cell}"'}
    for name in unread:
        with pytest.raises(InputError, match="cannot read"):
            read(write_files(tmp_path, unread) / name, box_format="xywh")


PREDICTION = {"model_version": "owl", "result": [region() | {"score": 0.75}]}
SCORED = {"image_id": 2, "category_id": 9, "bbox": [10, 3, 20, 6], "score": 0.75}


@pytest.mark.parametrize(
    ("files", "model"),
    [
        ({"p.json": json.dumps([{"data": {"image": "b.jpg"}, "predictions": [PREDICTION]}])}, "owl"),
        ({"p.json": coco([SCORED], info={"model": "owl"})}, "owl"),
        ({"classes.txt": "cat", "b.txt": "0 .5 .2 .5 .2 .75"}, "an unnamed model"),
        ({"classes.txt": "cat", "b.txt": "0 .75 .5 .2 .5 .2\n0 .99 .5 .5 .4 .4"}, "an unnamed model"),
        ({"data.yaml": "model_labelled: owl\nnames: [cat]", "b.txt": "0 .25 .1 .75 .1 .75 .3 .75"}, "owl"),
        ({"p.csv": "image,class,xmin,ymin,xmax,ymax,score\nb.jpg,cat,10,3,30,9,.75"}, "an unnamed model"),
    ],
    ids=["label-studio", "coco", "yolo", "yolo with the score first", "yolo polygon", "csv"],
)
def test_boxes_with_scores_are_model_labelled(vlp, tmp_path, files, model):
    vlp("pack", write_files(tmp_path / "in", {**files, "b.jpg": IMAGE, "a.JPG": IMAGE}), tmp_path / "out")
    sample = read(tmp_path / "out")[0]["b.jpg"]
    assert (boxes(sample)[0], sample.boxes[0].score, sample.boxes_by_model) == (("cat", 10, 3, 30, 9), 0.75, model)


def test_lvis_teaches_only_what_it_states(vlp, tmp_path):
    names = ["whole", "partial", "absent", "unchecked"]
    image = {"id": 1, "coco_url": "http://images.cocodataset.org/train2017/1.jpg", **SIZE}
    unlabelled = {"id": 2, "coco_url": "http://images.cocodataset.org/val2017/2.jpg", "neg_category_ids": []}
    content = {
        "categories": [{"id": n, "name": name, "frequency": "rcff"[n - 1]} for n, name in enumerate(names, start=1)],
        "images": [image | {"neg_category_ids": [3], "not_exhaustive_category_ids": [2]}, unlabelled],
        "annotations": [{"image_id": 1, "category_id": n, "bbox": [2, 2, 20, 20], "area": 300} for n in (1, 2)],
    }
    files = {"annotations/lvis_v1_val.json": json.dumps(content), "train2017/1.jpg": IMAGE, "val2017/2.jpg": IMAGE}
    vlp("pack", write_files(tmp_path / "in", files), tmp_path / "out", "--split", "val", "--resize", 15)
    samples, _ = read(tmp_path / "out")
    sample = samples["train2017/1.jpg"]
    assert samples["val2017/2.jpg"].absent_labels == []
    assert [box[:1] + box[4:6] for box in sample.boxes] == [((1, 1, 11, 11), 300, group) for group in "rc"]
    assert (sample.absent_labels, sample.not_exhaustive_labels) == ([2], (1,))
    prompts = [random_prompt(sample, 4, Random(seed)).prompt for seed in range(20)]
    assert {prompt.text[start:end] for prompt in prompts for start, end in prompt.phrases} == {"whole", "absent"}


def test_coco_keeps_the_fingerprint_that_stored_runs_have(tmp_path):
    files = {"a.json": coco([SCORED | {"area": 99}]), "a.JPG": b"one", "b.jpg": b"two"}
    assert open_dataset(str(write_files(tmp_path, files))).fingerprint == 3207917631577776569


def test_training_takes_a_split_and_class_names(devkit, tmp_path):
    (tmp_path / "names.txt").write_text("WBC: white cell\nRBC: red cell")
    source = {"path": str(devkit), "split": "test", "class_names": str(tmp_path / "names.txt")}
    assert next(iter(dataloader([source], 1)))["text"] == ["a photo of a white cell."]
