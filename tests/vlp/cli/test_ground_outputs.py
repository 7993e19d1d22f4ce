"""`vlp ground --format`, and a model that needs no phrases."""

import json

import pytest
import torch
from fastapi.testclient import TestClient

import vlp as library
from data_pipelines.errors import InputError
from data_pipelines.prelabels.data_names import DataNames
from tests.support.files import jpeg, write_files
from vlp.cli import main
from vlp.cli.inputs import distinct_texts
from vlp.families.grounding.predictor import GroundingPredictor
from vlp.modeling.predictions import ScoredBoxes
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
        ("--class-names mine.json", "Add --format"),
        ("--format coco --out b.json --class-names labels/a.txt", "not a map of names"),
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
    for form, query in (({"phrase": "yak"}, ""), ({"conf": 0.9, "phrases": ""}, ""), ({}, "?phrases=yak")):
        assert knowing.post(f"/ground{query}", data=form, files={"image": jpeg()}).status_code == 422
    for form in ({"phrases": CLASSES, "conf": 0.9}, {"threshold": 0}):
        assert knowing.post("/ground", data=form, files={"image": jpeg()}).json() == replies[0].json()
    refusal = other.post("/ground", files={"image": jpeg()})
    assert refusal.status_code == 422 and "Send phrases" in refusal.json()["detail"]
    for client, required in ((knowing, ["image"]), (other, ["image", "phrases"])):
        assert (
            client.get("/openapi.json").json()["components"]["schemas"]["Body_ground_ground_post"]["required"]
            == required
        )


def test_a_box_has_one_class_and_prelabels_take_the_datas_names(vlp, detector, grounding_run, tmp_path, monkeypatch):
    files = {"a.jpg": jpeg(), "gone.jpg": "x", "names.yaml": "no: <b>cup</b>\nRING_1: ring\nother: yak"}
    monkeypatch.chdir(write_files(tmp_path, files))
    xyxy = torch.tensor([[0.0, 0, 9, 9], [10, 0, 19, 9]])
    candidates = [ScoredBoxes(xyxy, torch.tensor([[0.9, 0.6], [0.5, 0.7]]))]
    monkeypatch.setattr(GroundingPredictor, "score_boxes", lambda _, pixels, *__: [candidates] * len(pixels))
    own, free = (library.load(model).ground("a.jpg", CLASSES, threshold=0) for model in (detector, grounding_run))
    assert len(free) == 4 and own == free[:2]

    options = "--threshold=0", "--format=coco", "--out=b.json", "--class-names=names.yaml"
    errors = vlp("ground", grounding_run, "a.jpg", "gone.jpg", *(f"--phrase={c}" for c in CLASSES), *options, status=2)
    coco = json.loads((tmp_path / "b.json").read_text())
    assert [one["name"] for one in coco["categories"]] == ["RING_1", "no"]
    assert [(one["category_id"], one["bbox"][0]) for one in coco["annotations"]] == [(1, 0), (2, 10)]
    assert "leaves out 2 labels" in errors


@pytest.mark.parametrize(("text", "words"), [("a: cat", "calls no class 'ring'"), ("a: ring\nb: ring", "be either")])
def test_a_map_that_cannot_be_read_backwards_is_refused(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        DataNames(write_files(tmp_path, {"names.yaml": text}) / "names.yaml").of(["ring"])


def test_a_file_of_phrases_may_be_a_map_or_a_list(tmp_path):
    names = ["red cell", "no"]
    files = {"a.yaml": "# Names\nRBC: red cell\nx: no", "b.yml": "- red cell\n- no", "c.json": json.dumps(names)}
    write_files(tmp_path, files := files | {"lines.yaml": "red cell\nno"})
    assert [distinct_texts(None, tmp_path / name) for name in files] == [names] * 4
    assert distinct_texts(None, write_files(tmp_path, {"a.txt": "sign: stop"}) / "a.txt") == ["sign: stop"]


def test_a_phrase_that_is_no_class_is_told_the_nearest(detector, tmp_path, capsys):
    photo = write_files(tmp_path, {"a.jpg": jpeg()}) / "a.jpg"
    with pytest.raises(SystemExit):
        main(["ground", str(detector), str(photo), "--phrase=Rnig", "--phrase=yak", "--threshold=1"])
    errors = " ".join(capsys.readouterr().err.split())
    assert "not trained on 'Rnig' (its nearest class is 'ring'), 'yak'. Its classes are 'ring'," in errors
    assert "or more for 'yak'. To see weaker boxes" in errors


def test_eval_warns_of_other_names_and_of_model_labelled_boxes(vlp, detector, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_files(tmp_path, {"photos/a.jpg": jpeg(), "names.yaml": "Rings: ring\nC: <b>cup</b>"}))
    vlp("ground", detector, "photos", "--format=yolo", "--out=data", "--class-names=names.yaml")
    for options in ([], ["--class-names=names.yaml"]):
        with pytest.raises(SystemExit):
            main(["eval", str(detector), "detection", "data", "--report=a.html", *options])
        for text in (" ".join(" ".join(capsys.readouterr()).split()), (tmp_path / "a.html").read_text()):
            assert "true boxes of 1 image are model-labelled" in text
            assert ("give --class-names the file" in text) == ("The best F1" not in text) == (not options)
            assert options or "vlp ground --threshold" not in text
