import json
from collections import Counter
from contextlib import redirect_stdout

import pytest
from PIL import Image

import vlp as library
from tests.support.files import captions, entries, jpeg, write_tar

HTML = "<b>two</b>\nlines\x1b"


@pytest.fixture
def shard(tmp_path):
    samples = {
        "short": (jpeg(0), ["a"]),
        "copy": (jpeg(0), ["a grey cat", "a"]),
        "again": (jpeg(0), ["a grey cat"]),
        "small": (jpeg(1, (8, 9)), [HTML]),
        "wide": (jpeg(2, (200, 30)), ["a very wide view"]),
        "cut": (jpeg(3)[:400], ["never seen"]),
        "mute": (jpeg(4), []),
    }
    members = {
        f"{key}.{kind}": data
        for key, (image, texts) in samples.items()
        for kind, data in (("jpg", image), ("json", json.dumps(texts)))
    }
    return write_tar(tmp_path / "a.tar", members)


def skipped(out):
    return Counter(json.loads(line)["cause"] for line in (out / "skipped.jsonl").read_text().splitlines())


def test_inspect_counts_and_measures(vlp, shard):
    report = json.loads(vlp("inspect", shard, "--json"))
    counts = [report[name] for name in ("samples", "captions", "skipped", "duplicate_images", "duplicate_captions")]
    assert counts == [5, 6, 2, 2, 2]
    assert report["skipped_by_cause"] == {"unreadable image": 1, "no captions": 1}
    assert report["image_width"] == {"min": 8, "p5": 8, "median": 40, "p95": 200, "max": 200}
    assert (report["caption_words"]["max"], report["caption_characters"]["min"]) == (4, 1)
    assert "a.tar: cut: unreadable image" in vlp("inspect", shard)


def test_captions_come_one_a_line_in_stored_order(vlp, shard):
    lines = vlp("inspect", shard, "--captions").splitlines()
    assert lines == ["a", "a grey cat", "a", "a grey cat", "<b>two</b> lines ", "a very wide view", "never seen"]


def test_the_contact_sheet_shows_captions_as_text(vlp, shard, tmp_path):
    vlp("inspect", shard, "--sheet", tmp_path / "sheet.html")
    page = (tmp_path / "sheet.html").read_text()
    assert page.count("<figure>") == 7 and "&lt;b&gt;two" in page and "<b>" not in page
    vlp("inspect", shard, "--sheet", tmp_path / "sheet.png", "--recipe", "demo")
    assert Image.open(tmp_path / "sheet.png").crop((8, 8, 232, 232)).getcolors(24 * 24)  # The model's 24 pixels.


def test_filter_keeps_what_passes_and_says_why_the_rest_went(vlp, shard, tmp_path):
    printed = vlp(
        "filter", shard, tmp_path / "out", "--min-side=10", "--max-aspect=3", "--min-characters=2", "--unique"
    )
    assert captions(tmp_path / "out") == {"copy": ("a grey cat",)}
    causes = ["caption length", "duplicate image", "small image", "elongated image", "unreadable image", "no captions"]
    assert skipped(tmp_path / "out") == Counter(causes)
    assert "Dropped 1 of the captions" in printed


def test_filter_by_score_keeps_spans_with_their_captions(vlp, tiny_run, tmp_path):
    model, source = library.load(tiny_run), entries("scenes:test:70")
    scores = {s.key: (model.embed_texts(s.captions) @ model.embed_images(s.image)[0]).tolist() for s in source}
    least = sum(sorted(score for own in scores.values() for score in own)[104:106]) / 2
    vlp("filter", "scenes:test:70", tmp_path / "out", "--model", tiny_run, "--min-score", least)
    passing = {
        s.key: tuple(c for c, score in zip(s.captions, scores[s.key], strict=True) if score >= least) for s in source
    }
    assert captions(tmp_path / "out") == {key: texts for key, texts in passing.items() if texts}

    def phrases(sample):
        spans = (span for box in sample.boxes for span in box.spans)
        return {(sample.key, sample.captions[span.caption], span.start, span.end) for span in spans}

    expected = {phrase for sample in source for phrase in phrases(sample) if phrase[1] in passing[sample.key]}
    assert {phrase for sample in entries(tmp_path / "out") for phrase in phrases(sample)} == expected


def test_a_caption_that_the_terminal_cannot_encode_is_escaped(vlp, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.jpg")
    (tmp_path / "a.csv").write_text("image,caption\na.jpg,a café\n", encoding="utf-8")
    with (tmp_path / "printed").open("w", encoding="ascii") as terminal, redirect_stdout(terminal):
        vlp("inspect", tmp_path / "a.csv", "--captions")
    assert (tmp_path / "printed").read_text() == "a caf\\xe9\n"
