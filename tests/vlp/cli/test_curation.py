"""`vlp filter` by top score, near-duplicates and evaluation sets: what goes, what is reused, and the page."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import vlp as library
from tests.support import browser, public_data, runs
from tests.support.files import captions, encoded, entries, pairs, photo, write_files, write_tar
from vlp.modeling.predictor import ImageEmbedder

HTML = "<script>alert(1)</script>" + "long" * 60
SCENES = "scenes:test:150"


def small_copy(seed):
    return encoded(photo(seed).resize((60, 45)), quality=50)


def shard_of(path, samples):
    files = [((f"{key}.jpg", image), (f"{key}.txt", text)) for key, (image, text) in samples.items()]
    return write_tar(path, [member for members in files for member in members])


def skipped(out):
    lines = map(json.loads, (out / "skipped.jsonl").read_text().splitlines())
    return {line["where"].rpartition(": ")[2]: (line["cause"], line["detail"]) for line in lines}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def dirty(tmp_path):
    red, green, blue = photo(0).split()
    samples = {
        "small": (small_copy(0), HTML),
        "large": (encoded(photo(0)), "a lake"),
        "row": (encoded(photo(0)), "water"),
        "tinted": (encoded(Image.merge("RGB", (red, green, blue.point(lambda level: 255 - level)))), "a blue lake"),
        "panned": (encoded(photo(0).crop((30, 0, 160, 120))), "the lake again"),
        "leaked": (small_copy(1), "a hill"),
        "white": (encoded(Image.new("RGB", (64, 64), "white")), "snow"),
        "ivory": (encoded(Image.new("RGB", (64, 64), (250, 250, 245))), "paper"),
        "icon": (encoded(photo(2).resize((28, 28))), "an icon"),
        "icon2": (encoded(photo(2).resize((28, 28)), quality=90), "another icon"),
        "leaked_icon": (encoded(photo(3).resize((8, 8))), "a dot"),
        "cut": (encoded(photo(4))[:400], "never seen"),
    }
    evaluation = {"hill.png": encoded(photo(1), "PNG"), "dot.jpg": samples["leaked_icon"][0]}
    return shard_of(tmp_path / "a.tar", samples), write_files(tmp_path / "eval", evaluation)


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """The size of each batch of images that is embedded, with an empty cache."""
    sizes, embed = [], ImageEmbedder.embed_pixels
    monkeypatch.setenv("VLP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ImageEmbedder, "embed_pixels", lambda self, x: sizes.append(len(x)) or embed(self, x))
    return sizes


def test_the_best_copy_stays_and_what_only_looks_alike_does_too(vlp, dirty, tmp_path):
    printed = vlp("filter", dirty[0], out := tmp_path / "out", "--near-duplicates", "--exclude", dirty[1])
    dropped = skipped(out)
    assert dropped.pop("cut")[0] == "unreadable image"
    assert dropped == {
        "small": ("near-duplicate", "a copy of large"),
        "row": ("duplicate image", "a copy of large"),
        "leaked": ("in an evaluation set", f"a copy of hill.png in {dirty[1]}"),
        "leaked_icon": ("in an evaluation set", f"a copy of dot.jpg in {dirty[1]}"),
    }
    assert captions(out)["large"] == ("a lake", "water") and len(captions(out)) == 7
    assert "Moved the captions of 1 " in printed and "5 of the images are too small or too flat" in printed


def test_exclude_takes_only_the_test_split_of_data_that_has_several(vlp, tmp_path):
    public_data.flickr8k(data := tmp_path / "flickr8k")
    vlp("filter", data, tmp_path / "out", "--exclude", data)
    assert len(captions(tmp_path / "out")) == 24
    assert "in an evaluation set" in vlp("filter", data, tmp_path / "none", "--split=test", "--exclude", data, status=2)


def test_samples_that_share_an_image_keep_their_own_boxes(vlp, tmp_path):
    members = {}
    for key, box in {"a": [0, 0, 50, 50], "again": [0, 0, 50, 50], "b": [80, 60, 150, 110]}.items():
        fields = {"captions": ["a cup"], "grounded_boxes": [{"box": box, "spans": [[0, 0, 5]]}]}
        members |= {f"{key}.jpg": encoded(photo(0)), f"{key}.json": json.dumps(fields)}
    vlp("filter", write_tar(tmp_path / "a.tar", members), tmp_path / "out", "--near-duplicates")
    assert sorted(captions(tmp_path / "out")) == ["a", "b"]


def test_keep_top_takes_the_samples_whose_best_caption_scores_highest(vlp, tiny_run, tmp_path):
    model, source = library.load(tiny_run), entries("scenes:test:70")
    best = {s.key: (model.embed_texts(s.captions) @ model.embed_images(s.image)[0]).max() for s in source}
    vlp("filter", "scenes:test:70", tmp_path / "out", "--model", tiny_run, "--keep-top", 0.3)
    assert set(captions(tmp_path / "out")) == set(sorted(best, key=best.get)[-21:])


def test_scores_survive_a_kill_and_serve_other_thresholds(vlp, tiny_run, tmp_path, embedded, monkeypatch):
    flags = "--model", tiny_run, "--keep-top"
    with monkeypatch.context() as patch:
        embed = ImageEmbedder.embed_pixels
        patch.setattr(ImageEmbedder, "embed_pixels", lambda self, x: 1 / 0 if embedded else embed(self, x))
        with pytest.raises(Exception, match="division"):
            vlp("filter", SCENES, tmp_path / "half", *flags, 0.5)
    vlp("filter", SCENES, tmp_path / "half", *flags, 0.5)
    assert "Packed 30 samples" in vlp("filter", SCENES, tmp_path / "fifth", *flags, 0.2)
    assert sum(embedded) == 150
    for file in Path(os.environ["VLP_CACHE"], "filter").rglob("*.npy"):
        file.write_bytes(file.read_bytes()[:-9])
    vlp("filter", SCENES, tmp_path / "afresh", *flags, 0.5)
    assert sum(embedded) == 300 and files_in(tmp_path / "afresh") == files_in(tmp_path / "half")


def test_a_score_is_not_reused_once_the_image_the_caption_or_a_weight_changes(vlp, tiny_run, tmp_path, embedded):
    data, model = write_files(tmp_path / "in", pairs(range(4))), shutil.copytree(tiny_run / "model", tmp_path / "m")
    weights = load_file(model / "model.safetensors")
    max(weights.values(), key=torch.numel).view(-1)[-1] += 0.001
    changes = [
        lambda: None,
        lambda: write_files(data, {"00000.txt": "caption 9"}),
        lambda: write_files(data, {"00000.jpg": small_copy(0)}),
        lambda: save_file(weights, model / "model.safetensors"),
    ]
    for number, change in enumerate(changes):
        change()
        vlp("filter", data, tmp_path / str(number), "--model", model, "--keep-top", 0.5)
    assert embedded == [4] * 4


@pytest.mark.parametrize("packed", [True, False])
def test_a_file_of_embeddings_is_used_only_for_its_own_data(vlp, tiny_run, tmp_path, embedded, packed):
    files = pairs(range(12)) | {"00001.jpg": b"no image"}
    del files["00002.txt"]

    def written(files):
        return write_tar(tmp_path / "a.tar", files) if packed else write_files(tmp_path / "in", files)

    data, flags = written(files), ("--model", tiny_run, "--keep-top", 0.5)
    vlp("embed", tiny_run, data, file := tmp_path / "e.parquet")
    embedded.clear()
    vlp("filter", data, tmp_path / "reused", *flags, "--embeddings", file)
    assert embedded == [1]  # The probe that recognises the model.
    vlp("filter", data, tmp_path / "afresh", *flags)
    assert skipped(tmp_path / "reused") == skipped(tmp_path / "afresh")
    changed = written(files | {"00000.jpg": encoded(photo(0))})
    assert "was not made from" in vlp("filter", changed, tmp_path / "stale", *flags, "--embeddings", file, status=2)


def test_two_ranks_write_what_one_does(vlp, tiny_run, tmp_path):
    data, evaluation = (write_tar(tmp_path / f"{count}.tar", pairs(range(count))) for count in (150, 20))
    flags = "--model", tiny_run, "--keep-top", "0.5", "--near-duplicates", "--exclude", evaluation
    launcher = [*runs.launcher("--multi_gpu", forks=True), "-m", "tests.support.shared_command"]
    cache = f"VLP_CACHE={tmp_path / 'cache'}"
    job = runs.start(["env", cache, *launcher, "filter", data, tmp_path / "two", *flags])
    printed = vlp("filter", data, tmp_path / "one", *flags)
    output, log = runs.finish(job)
    assert "shared by 2 ranks" in log and output.count("Packed") == 1 and "20 in an evaluation set" in printed
    assert files_in(tmp_path / "two") == files_in(tmp_path / "one")


def test_the_page_shows_each_copy_beside_its_original_and_the_cut(vlp, dirty, tiny_run, tmp_path):
    vlp("filter", dirty[0], tmp_path / "copies", "--near-duplicates", "--exclude", dirty[1], "--min-side", 10)
    vlp("filter", dirty[0], tmp_path / "top", "--model", tiny_run, "--keep-top", 0.5)
    with browser.viewer() as view:
        for screen in browser.SCREENS:
            page = view((tmp_path / "copies/dropped.html").as_uri(), screen)
            assert "Kept 7 of 12 samples" in page.inner_text("#verdict") and not browser.scrolls_sideways(page)
            dropped, kept = page.locator("#near-duplicate figcaption").all_inner_texts()
            assert HTML[:40] in dropped and "a lake" in kept and "hill.png" in page.inner_text("#in-an-evaluation-set")
            page = view((tmp_path / "top/dropped.html").as_uri(), screen)
            scores = list(map(float, page.locator("#cut figcaption b").all_inner_texts()))
            assert scores[4::-1] + scores[5:] == sorted(scores) and len(scores) == 11
            assert not browser.scrolls_sideways(page)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--keep-top 30 --model m", "a fraction"),
        ("--keep-top 0.3", "need --model"),
        ("--model m", "needs --keep-top"),
        ("--embeddings e.parquet", "needs --model"),
        ("--exclude missing/", "--exclude: "),
    ],
)
def test_mistakes_are_named_and_leave_nothing(vlp, tmp_path, flags, words):
    assert words in vlp("filter", "scenes:test:70", tmp_path / "out", *flags.split(), status=2)
    assert not (tmp_path / "out").exists()
