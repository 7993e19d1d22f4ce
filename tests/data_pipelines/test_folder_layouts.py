"""A folder is read as what it evidently is, or refused by name."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from data_pipelines.dataset.opening import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.sources.record import Options
from data_pipelines.tools.contact_sheet import write_sheet
from tests.data_pipelines.test_box_sources import BOX, IMAGE, coco, read
from tests.support import runs
from tests.support.files import jpeg, picture, write_files
from tests.support.workbooks import workbook


def instances(*names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    return coco([{**BOX, "image_id": number} for number in range(len(names))], images=images)


def images(*names):
    return dict.fromkeys(names, IMAGE)


EXPORTS = {
    "label studio": {"result.json": instances("images/a.jpg"), "notes.json": "{}", **images("images/a.jpg")},
    "cvat": {"annotations/instances_default.json": instances("a.jpg"), **images("images/default/a.jpg")},
    "cvat with splits": {
        **{
            f"annotations/instances_{split}.json": instances(name)
            for split, name in (("Train", "a.jpg"), ("Test", "b.jpg"))
        },
        **images("images/Train/a.jpg", "images/Test/b.jpg"),
    },
    "coco": {
        "annotations/instances_train2017.json": instances("a.jpg"),
        "annotations/person_keypoints_train2017.json": instances("a.jpg"),
        "annotations/instances_val2017.json": instances("b.jpg"),
        **images("train2017/a.jpg", "val2017/b.jpg"),
    },
    "splits beside": {
        "train.json": instances("a.jpg"),
        "test.json": instances("b.jpg"),
        **images("train/a.jpg", "test/b.jpg"),
    },
    "fiftyone": {"labels.json": instances("a.jpg"), **images("data/a.jpg")},
    "flat": {"export.json": instances("a.jpg"), **images("a.jpg")},
    "one folder": {"export.json": instances("a.jpg"), **images("holiday/a.jpg")},
    "batches": {"export.json": instances("batch_1/a.jpg"), **images("batch_1/a.jpg", "batch_2/b.jpg")},
    "unpacked": {"project-4/result.json": instances("images/a.jpg"), **images("project-4/images/a.jpg")},
}


@pytest.mark.parametrize("layout", EXPORTS)
def test_an_export_folder_gives_its_boxes(tmp_path, layout):
    samples, skipped = read(write_files(tmp_path, EXPORTS[layout]))
    assert [(key[-5:], sample.boxes[0].xyxy) for key, sample in samples.items()] == [("a.jpg", (1, 1, 6, 6))]
    assert not skipped


@pytest.mark.parametrize("ending", ["", "_images"])
@pytest.mark.parametrize("listing", ["labels.csv", "labels.jsonl", "boxes.json"])
def test_one_listing_above_the_splits_folders_gives_one_split(tmp_path, listing, ending):
    train, test = names = [f"train{ending}/a.jpg", f"test{ending}/b.jpg"]
    contents = {
        "labels.csv": f"image,label\n{train},cat\n{test},dog",
        "labels.jsonl": "\n".join(json.dumps({"image": name, "label": "cat"}) for name in names),
        "boxes.json": instances(*names),
    }
    write_files(tmp_path, {listing: contents[listing], **images(*names)})
    for options, name in (({}, train), ({"split": "test"}, test), ({"usual_split": "test"}, test)):
        assert list(read(tmp_path, **options)[0]) == [name]


@pytest.mark.parametrize("start", ["", "./", "/home/ann/pets/"])
def test_lists_of_splits_tell_apart_images_of_one_name(tmp_path, start):
    splits = {
        "train": ["cat/1.jpg", "cat/a/0.jpg", "dog/b/0.jpg"],
        "test": ["cat/1.png", "cat/b/0.jpg", "dog/a/0.jpg"],
    }
    for split, names in splits.items():
        write_files(tmp_path, {f"{split}.txt": "\n".join(start + name for name in names), **images(*names)})
    assert {split: sorted(read(tmp_path, split=split)[0]) for split in splits} == splits


def test_vqas_folder_gives_the_questions_of_a_split(tmp_path):
    for split in ("train2014", "val2014", "test2015"):
        head, entry = {"data_subtype": split}, {"image_id": 9, "question_id": 1}
        files = {
            f"v2_OpenEnded_mscoco_{split}_questions.json": {**head, "questions": [{**entry, "question": split}]},
            f"v2_mscoco_{split}_annotations.json": {**head, "annotations": [{**entry, "answers": [{"answer": "a"}]}]},
        }
        texts = {name: json.dumps(content) for name, content in files.items() if "test2015_ann" not in name}
        write_files(tmp_path, texts | images(f"{split}/COCO_{split}_000000000009.jpg"))
    for options, asked in (({}, "train2014"), ({"split": "val"}, "val2014")):
        assert [sample.queries[0].text for sample in read(tmp_path, **options)[0].values()] == [asked]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "image,text\na.jpg,a cat"),
        ("meta/list.xlsx", workbook(one=[["image", "text"], ["a.jpg", "a cat"]])),
    ],
    ids=["csv", "xlsx"],
)
def test_a_table_of_any_name_is_found_and_unlisted_images_are_counted(tmp_path, capsys, name, content):
    write_files(tmp_path, {name: content, "sizes.csv": "file,bytes\na.jpg,9", **images("images/a.jpg", "images/b.jpg")})
    assert [sample.captions for sample in read(tmp_path)[0].values()] == [("a cat",)]
    assert "1 of 2 images, such as" in capsys.readouterr().err


VOC = "<annotation><filename>a.jpg</filename><object><bndbox/></object></annotation>"
REGIONS = [{"image": "a.jpg", "label": [{"x": 1, "y": 1, "keypointlabels": ["nose"]}]}]
REFUSED = [
    ("no boxes or polygons", {"Annotations/a.xml": VOC, **images("JPEGImages/a.jpg", "SegmentationClass/a.png")}),
    (
        "no boxes or polygons",
        {"annotations.xml": '<annotations><image name="a.jpg"/></annotations>', **images("a.jpg")},
    ),
    ("no boxes or polygons", {"shop/a.json": '{"shapes": [], "imagePath": "a.jpg"}', **images("shop/a.jpg")}),
    ("Label Studio's masks or keypoints", {"metadata.json": json.dumps(REGIONS), **images("a.jpg")}),
    ("segmentation masks", images("images/a.jpg", "masks/a.png")),
    ("segmentation masks", images("ill/images/a.jpg", "ill/masks/a.png", "well/images/a.jpg")),
    ("segmentation masks", images("ill/a.png", "ill/a_mask.png", "well/b.png", "well/b_mask.png")),
    ("KITTI", {"label_2/a.txt": "Car" + " 0.5" * 14, **images("image_2/a.png")}),
    ("text files of boxes", {"a.txt": "cat 10 20 30 40", **images("a.jpg")}),
    ("CSV of boxes", {"_annotations.csv": "a.jpg,1,1,5,5,cat", **images("a.jpg")}),
    ("names no class", images("images/a.jpg")),
    ("name that folder", images("archive/cat/a.jpg", "archive/dog/a.jpg")),
    (
        "2 annotation files: a.json, b.json",
        {"a.json": instances("a.jpg"), "b.json": instances("a.jpg"), **images("a.jpg")},
    ),
    ("lists none of the images", {"labels.csv": "image,text\nb.jpg,b", **images("train/a.jpg", "test/b.jpg")}),
]


@pytest.mark.parametrize(("message", "files"), REFUSED, ids=[message for message, _ in REFUSED])
def test_a_folder_that_cannot_be_read_is_refused_by_name(tmp_path, message, files):
    with pytest.raises(InputError, match=message):
        read(write_files(tmp_path / "in", files))


@pytest.mark.parametrize(
    "names",
    [["mask", "no mask"], ["masks", "no masks"], ["photo", "sketch"], ["0", "1"], ["bus", "train"], ["cat"]],
    ids=str,
)
def test_classes_may_have_odd_names(tmp_path, names):
    write_files(tmp_path, images(*(f"{name.replace(' ', '_')}/0.jpg" for name in names)))
    assert open_dataset(str(tmp_path)).classes == names


@pytest.mark.parametrize(("name", "content"), [("boxes.json", instances("cat/a.jpg")), ("cat/a.xml", VOC)])
def test_class_folders_name_the_annotations_that_they_leave(tmp_path, capsys, name, content):
    write_files(tmp_path, {name: content, **images("cat/a.jpg", "dog/b.jpg")})
    assert open_dataset(str(tmp_path)).classes == ["cat", "dog"]
    assert name in capsys.readouterr().err


def test_a_flag_says_what_an_unclear_folder_is(tmp_path):
    write_files(tmp_path, images("images/a.jpg"))
    assert read(tmp_path, format="class-folders")[0]["images/a.jpg"].captions == ("a photo of a images.",)
    bare = open_dataset(str(tmp_path), Options(bare_images=True))
    assert (bare.classes, bare.read(0, 0, 1)[0].captions) == ([], ())
    assert bare.fingerprint == open_dataset(str(tmp_path), Options(format="class-folders")).fingerprint


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        ("class-folders", images("invoices/a.jpg", "labels/b.jpg", "photos/c.jpg")),
        ("caption-files", {**{f"{n}.txt": "a sign: 1, 2, 3, 4" for n in "abc"}, **images("a.jpg", "b.jpg", "c.jpg")}),
    ],
)
def test_a_refusal_by_a_guess_names_the_flag_that_overrules_it(tmp_path, layout, files):
    with pytest.raises(InputError, match=f"--format {layout}"):
        read(write_files(tmp_path, files))
    assert len(read(tmp_path, format=layout)[0]) == 3


@pytest.mark.parametrize(
    ("within", "classes"), [("", ["bullet test", "bullet train", "car"]), ("cat/", ["cat"])], ids=["classes", "splits"]
)
def test_the_flag_takes_folders_of_images_as_classes_though_named_like_splits(tmp_path, within, classes):
    write_files(tmp_path, images(*(f"{name}/{within}a.jpg" for name in ("bullet_test", "bullet_train", "car"))))
    assert open_dataset(str(tmp_path), Options(format="class-folders")).classes == classes


DATA = {
    "classes": images("cat/a.jpg", "model/b.jpg"),
    "splits": images("train/cat/a.jpg", "train/dog/b.jpg"),
    "captions": {"cat/a.txt": "a cat", **images("cat/a.jpg")},
    "export": EXPORTS["label studio"],
}


@pytest.mark.parametrize("out", ["runs/a", "cat", "test", "."])
@pytest.mark.parametrize("layout", DATA)
def test_what_vlp_writes_into_a_data_folder_changes_nothing(tmp_path, layout, out):
    before = open_dataset(str(write_files(tmp_path, DATA[layout])))
    run = [".lock", "recipe.yaml", "metrics.jsonl", "report.html", "checkpoints/step-00000001/state.json"]
    run += ["best/vlp.json", "best/tokenizer/vocab.json", "tensorboard/vlp/events", "wandb/files/media/0.png"]
    write_files(tmp_path / out, dict.fromkeys(run, ""))
    others = ["shards/.vlp-pack.lock", "shards/skipped.jsonl", "exported/model.safetensors", "exported/config.json"]
    write_files(tmp_path, dict.fromkeys(others, ""))
    (tmp_path / "empty").mkdir()
    for name in ("sheet.png", "sheets/1.jpg", "cat/sheet.html"):
        write_sheet(tmp_path / name, [(picture(), "a caption")])
    vectors = pyarrow.table({"key": ["a"], "embedding": [[1.0]]}, metadata={"vlp": "{}"})
    pyarrow.parquet.write_table(vectors, tmp_path / "vectors.parquet")
    after = open_dataset(str(tmp_path))
    assert (after.classes, after.counts, after.fingerprint) == (before.classes, before.counts, before.fingerprint)


@pytest.mark.parametrize("leftover", [".vlp-pack.lock", "model.safetensors"])
@pytest.mark.parametrize("image", ["a.jpg", "a.tif"])
def test_a_leftover_file_hides_no_class(tmp_path, leftover, image):
    write_files(tmp_path, {f"bird/{leftover}": "", **images(f"bird/{image}", "cat/b.jpg", "dog/c.jpg")})
    assert open_dataset(str(tmp_path)).classes == ["bird", "cat", "dog"]


def test_a_run_inside_its_data_folder_resumes(tmp_path):
    write_files(tmp_path, {f"{name}/{n}.jpg": jpeg(n) for name in ("cat", "dog") for n in range(8)})
    for steps in (2, 3):
        run = runs.train(tmp_path / "runs/a", f"data.train={tmp_path}", f"train.steps={steps}")
    assert [row["step"] for row in runs.metrics(run)] == [1, 2, 3]
