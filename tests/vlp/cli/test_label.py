import json

import pytest
from PIL import Image

import vlp as library
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.sample import stored_entries
from data_pipelines.tools import pack
from tests.support import runs
from tests.support.files import jpeg, write_files
from vlp.families.grounding.predictor import GroundingPredictor
from vlp.modeling.family import family_of
from vlp.modeling.predictions import Detection


@pytest.fixture
def photos(tmp_path):
    captions = ["a cup", "cup", "of the", "x" * 300 + "qz" * 200 + " and a cup", "a cup", "a cup"]
    files = {f"{n}.jpg": jpeg(n) for n in range(6)} | {f"{n}.txt": text for n, text in enumerate(captions)}
    return write_files(tmp_path / "photos", files | {"5.jpg": "broken"})


def test_label_writes_the_teachers_boxes_marked_and_ready_to_train_on(vlp, grounding_run, photos, tmp_path):
    printed = vlp("label", grounding_run, photos, tmp_path / "out", "--threshold=0", "--compose")
    assert "Packed 4 samples" in printed and "1 no object named" in printed and "1 unreadable image" in printed
    teacher = library.load(grounding_run)
    for sample in stored_entries(open_dataset(str(tmp_path / "out"))):
        caption, start, end = sample.boxes[0].spans[0]
        assert (sample.captions[caption][start:end], sample.boxes_by_model) == ("cup", grounding_run.name)
        found = teacher.ground(sample.image, ["cup", "person"], threshold=0)  # Composing asks for people too.
        expected = [pytest.approx(one.box, abs=0.02) for one in found if one.phrase == "cup"]
        assert all(box.xyxy in expected for box in sample.boxes)
    assert json.loads(vlp("inspect", tmp_path / "out", "--json"))["model_labelled"] == 4
    runs.train(tmp_path / "run", f"data.train={tmp_path / 'out'}", "train.steps=2", recipe=runs.GROUNDING)
    assert "other data or settings" in vlp("label", grounding_run, photos, tmp_path / "out", status=2)


@pytest.fixture
def scripted(monkeypatch):
    """A teacher with a threshold of 0.4 that finds nothing in an image 44 pixels wide."""
    scores = {"cup": 0.9, "dog": 0.5, "bowl": 0.3, "zebra": 0.1}

    def ground(self, pixels, sizes, phrases, threshold):
        hits = [Detection(name, score, (5 * n, 0, 5 * n + 4, 9)) for n, (name, score) in enumerate(scores.items())]
        return [
            [hit for hit in hits if hit.phrase in asked and hit.score >= threshold and width != 44]
            for (width, _), asked in zip(sizes, phrases, strict=True)
        ]

    monkeypatch.setattr(GroundingPredictor, "ground", ground)
    monkeypatch.setattr(GroundingPredictor, "threshold", 0.4)
    monkeypatch.setattr(GroundingPredictor, "classes", [])


@pytest.fixture
def bare(tmp_path):
    folder = tmp_path / "bare"
    (folder / "more").mkdir(parents=True)
    for name, width in {"a.jpg": 50, "more/b.png": 60, "empty.jpg": 44}.items():
        Image.new("RGB", (width, 30)).save(folder / name)
    return folder


def stored(folder):
    return {sample.key: sample for sample in stored_entries(open_dataset(str(folder)))}


def test_bare_images_and_classes_make_detection_data(vlp, grounding_run, scripted, bare, tmp_path):
    classes = write_files(tmp_path, {"classes.txt": "cup\n\nbowl\ndog\n"}) / "classes.txt"
    command = ("label", grounding_run, bare, "--phrase=dog", "--phrases", classes)
    printed = vlp(*command, tmp_path / "found")
    assert "Packed 2 samples" in printed and "1: no box found" in printed and "--keep-empty" in printed
    assert "4 boxes score 0.4 or more: 2 cup, 2 dog." in printed and "No box for 'bowl'" in printed
    assert "empty.jpg" in (tmp_path / "found/skipped.jsonl").read_text()
    assert "other data or settings" in vlp(*command, tmp_path / "found", "--keep-empty", status=2)

    out = tmp_path / "out"
    assert "Kept 1 image with no box" in vlp(*command, out, "--keep-empty")
    samples = stored(out)
    assert list(samples["a.jpg"].classes) == ["dog", "cup", "bowl"]
    assert [(box.label, box.score) for box in samples["a.jpg"].boxes] == [(1, 0.9), (0, 0.5)]
    assert (samples["empty.jpg"].boxes, samples["empty.jpg"].absent_labels) == ((), [0, 1, 2])
    assert json.loads(vlp("inspect", out, "--json"))["model_labelled"] == 3
    assert json.loads(vlp("eval", grounding_run, "detection", out, "--json"))["protocol"]["model_labelled_images"] == 3
    runs.train(tmp_path / "run", f"data.train={out}", "train.steps=2", recipe=runs.GROUNDING)

    vlp("label", grounding_run, out, tmp_path / "again", "--phrase=cup")
    again = stored(tmp_path / "again")["a.jpg"]
    assert (list(again.classes), again.labels, again.captions) == (["cup"], (0,), ("a photo of a cup.",))


def test_a_models_own_classes_serve_where_there_are_no_captions(
    vlp, grounding_run, scripted, bare, photos, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    assert "remembers no classes" in vlp("label", grounding_run, bare / "more", out, status=2)
    assert "has class labels and no captions" in vlp("label", grounding_run, bare, out, status=2)
    assert "lower --threshold" in vlp("label", grounding_run, bare, out, "--phrase=zebra", status=2)
    assert "empty" in vlp("label", grounding_run, bare, out, "--phrase= ", status=2)
    assert "--compose" in vlp("label", grounding_run, bare, out, "--phrase=cup", "--compose", status=2)
    assert "is for classes" in vlp("label", grounding_run, photos, out, "--keep-empty", status=2)
    monkeypatch.setattr(GroundingPredictor, "classes", ["dog"])
    vlp("label", grounding_run, bare, out)
    vlp("label", grounding_run, out, tmp_path / "of-labels")
    vlp("label", grounding_run, photos, tmp_path / "of-captions")
    classes = [list(open_dataset(str(tmp_path / name)).classes) for name in ("out", "of-labels", "of-captions")]
    assert classes == [["dog"], ["dog"], []]


@pytest.fixture
def captioned(tmp_path):
    captions = ["a cup", "a cup and a bowl", "a dog by a zebra", "a cup on a sofa", "cups and a dog"]
    files = {f"{n}.jpg": jpeg(n) for n in range(5)} | {f"{n}.txt": text for n, text in enumerate(captions)}
    return write_files(tmp_path / "captioned", files)


def test_absent_phrases_are_unmentioned_and_score_far_below_the_threshold(
    vlp, grounding_run, scripted, captioned, tmp_path
):
    vlp("label", grounding_run, captioned, tmp_path / "out", "--threshold=0.8")
    samples = {sample.captions[0]: sample for sample in stored(tmp_path / "out").values()}
    assert sorted(samples["a cup"].absent) == ["sofa", "zebra"]  # Not the dog or the bowl, of which there are traces.
    assert samples["a cup on a sofa"].absent == ("zebra",)
    assert [len(sample.boxes) for sample in samples.values()] == [1, 1, 1]


def test_classes_on_captioned_images_keep_the_captions_and_are_evaluated_as_detection(
    vlp, grounding_run, scripted, captioned, tmp_path
):
    vlp("label", grounding_run, captioned, tmp_path / "out", "--phrase=dog")
    assert ("a cup",) in [sample.captions for sample in stored(tmp_path / "out").values()]
    settings = library.load(grounding_run).module.settings
    assert family_of(settings).held_out_task(settings, open_dataset(str(tmp_path / "out"))) == "detection"


@pytest.mark.parametrize("options", [(), ("--phrase=cup", "--phrase=dog")])
def test_a_stopped_label_keeps_its_whole_shards_and_ends_the_same(
    vlp, grounding_run, scripted, captioned, tmp_path, monkeypatch, options
):
    command, write = ("label", grounding_run, captioned, "--shard-size=2", *options), pack.write_shard

    def full_disk(out, number, samples):
        if number:
            raise OSError(28, "No space left on device")
        return write(out, number, samples)

    with monkeypatch.context() as patch:
        patch.setattr(pack, "write_shard", full_disk)
        vlp(*command, tmp_path / "out", status=2)
    written = (tmp_path / "out/shard-000000.tar").stat().st_mtime_ns
    printed = vlp(*command, tmp_path / "out")
    assert "Packed 5 samples into 3 shards" in printed and "the 3 images of this launch" in printed
    assert (tmp_path / "out/shard-000000.tar").stat().st_mtime_ns == written
    vlp(*command, tmp_path / "whole")
    assert stored(tmp_path / "out") == stored(tmp_path / "whole")
