"""`vlp ground --format`, and a model that needs no phrases."""

import json

import pytest
from fastapi.testclient import TestClient

import vlp as library
from data_pipelines.errors import InputError
from tests.support.files import jpeg, write_files
from vlp.serve.app import create_app

CLASSES = ["ring", "<b>cup</b>"]


@pytest.fixture(scope="module")
def detector(grounding_run, tmp_path_factory):
    model, folder = library.load(grounding_run), tmp_path_factory.mktemp("models") / "detector"
    model.module.settings = model.module.settings.model_copy(update={"classes": CLASSES, "threshold": 0.0})
    model.save_pretrained(folder)
    return folder


def test_the_file_has_the_librarys_boxes_for_the_models_own_classes(vlp, detector, tmp_path):
    photos = write_files(tmp_path / "photos", {"a.jpg": jpeg(1), "broken.jpg": "x", "deep/a.jpg": jpeg(2)})
    errors = vlp("ground", detector, photos, "--format=coco", "--out", tmp_path / "new/boxes.json", status=2)
    assert all(words in errors for words in ("broken.jpg: unreadable", "Images: 2. Model-labelled", "1 of 3"))
    coco, model = json.loads((tmp_path / "new/boxes.json").read_text()), library.load(detector)
    assert coco["info"]["model"] == "detector" and [one["name"] for one in coco["categories"]] == CLASSES
    assert [image["file_name"] for image in coco["images"]] == ["a.jpg", "deep/a.jpg"]
    for image in coco["images"]:
        expected = model.ground(photos / image["file_name"], CLASSES)
        assert expected and model.ground(photos / image["file_name"]) == expected
        annotations = [one for one in coco["annotations"] if one["image_id"] == image["id"]]
        for annotation, detection in zip(annotations, expected, strict=True):
            x, y, width, height = annotation["bbox"]
            assert CLASSES[annotation["category_id"] - 1] == detection.phrase
            numbers = annotation["score"], x, y, x + width, y + height
            assert numbers == pytest.approx((detection.score, *detection.box), abs=0.01)


@pytest.mark.parametrize(("kind", "out"), [("yolo", "out"), ("label-studio", "out.json")])
def test_json_stays_alone_on_standard_output_and_no_image_gives_no_file(vlp, detector, tmp_path, kind, out):
    photo, asked = write_files(tmp_path, {"a.jpg": jpeg()}) / "a.jpg", ["--format", kind, "--out", tmp_path / out]
    vlp("ground", detector, tmp_path / "gone.jpg", *asked, status=2)
    assert list(tmp_path.iterdir()) == [photo]
    assert json.loads(vlp("ground", detector, photo, *asked, "--json"))["boxes"]
    assert (tmp_path / out).exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--format coco", "go together"),
        ("--out boxes.json", "go together"),
        ("--format coco --out boxes", "--out boxes/boxes.json"),
        ("--format coco --out mine.json", "your own annotations"),
        ("--format label-studio --out s3://bucket/tasks.json", "is a URL"),
        ("--format yolo --out .", "holds the input"),
        ("--format yolo --out labels", "your own annotations"),
        ("--format yolo --out out --draw out/drawn", "lies in --out"),
        ("--phrases labels/a.txt", "are blank"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(vlp, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(write_files(tmp_path, {"a.jpg": jpeg(), "mine.json": "{}", "labels/a.txt": "\n"}))
    assert words in vlp("ground", "./no-model", "a.jpg", *arguments.split(), status=2)


def test_only_a_model_with_classes_needs_no_phrases(detector, grounding_run):
    with pytest.raises(InputError, match=r"Give phrases.*remembers no class names"):
        library.load(grounding_run).ground(jpeg())
    with pytest.raises(InputError, match="at least one phrase"):
        library.load(detector).ground(jpeg(), [])
    knowing, other = (TestClient(create_app(library.load(model))) for model in (detector, grounding_run))
    replies = [knowing.post("/ground", data=form, files={"image": jpeg()}) for form in ({}, {"phrases": CLASSES})]
    assert replies[0].json() == replies[1].json() and replies[0].json()["results"][0]["boxes"]
    refusal = other.post("/ground", files={"image": jpeg()})
    assert refusal.status_code == 422 and "Send phrases" in refusal.json()["detail"]
    for client, required in ((knowing, ["image"]), (other, ["image", "phrases"])):
        assert (
            client.get("/openapi.json").json()["components"]["schemas"]["Body_ground_ground_post"]["required"]
            == required
        )
