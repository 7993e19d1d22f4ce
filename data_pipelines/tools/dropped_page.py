"""The page of `vlp filter`: how many samples it dropped for each cause, with pictures of them."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_pipelines import storage
from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.hashing import permutation
from data_pipelines.images.decoding import as_viewed, open_image, upright_size
from data_pipelines.outputs import FileKind, check_replaceable, page_mark, writing_file
from data_pipelines.pages import Verdict, render_page
from data_pipelines.sample import Dataset, Sample
from data_pipelines.sources.faults import shortened
from data_pipelines.storage import buckets
from data_pipelines.storage.urls import child, shown
from data_pipelines.tools.filtering import CAUSES, Filtered, read_place
from data_pipelines.tools.pack_folder import MOVE_IT, PackReport

PAGE_NAME = "dropped.html"

_MARK = page_mark("filter")
_PAGE = FileKind.opening_with("a page of dropped samples", re.escape(_MARK).encode())
_EXAMPLES, _NEAR_THE_CUT, _SIDE, _BINS = 12, 6, 224, 40
_NOTES = {
    "small image": "The shorter side is below --min-side.",
    "elongated image": "The ratio of the sides is above --max-aspect.",
    "caption length": "No caption is between --min-characters and --max-characters.",
    "low score": "No caption scores as high as the cut.",
    "duplicate image": "The same file as a sample that was kept.",
    "near-duplicate": "A resized or recompressed copy of a sample that was kept.",
    "in an evaluation set": "An exact or near copy of an image of --exclude.",
}


class _Picture(NamedTuple):
    image: Image.Image
    key: str
    caption: str
    size: tuple[int, int]
    score: float | None


class _Section(NamedTuple):
    cause: str
    note: str
    pictures: list[_Picture]
    pairs: list[tuple[_Picture, _Picture]]
    """A dropped sample, and the one that it is a copy of."""


class _Cut(NamedTuple):
    score: float
    below: list[_Picture]
    above: list[_Picture]
    edges: list[float]
    bins: list[tuple[int, int]]
    """How many samples failed and passed, between two edges."""


def check_page(folder: Path | str) -> None:
    """Refuses an output folder in which a user's file has the page's name."""
    if isinstance(folder, Path):
        check_replaceable(folder / PAGE_NAME, _PAGE, MOVE_IT)
    elif (page := storage.read_if_there(child(folder, PAGE_NAME))) and not page.startswith(_MARK.encode()):
        raise InputError(f"{shown(child(folder, PAGE_NAME))} exists, and is not {_PAGE.name}. {MOVE_IT}")


def write_dropped_page(folder: Path | str, filtered: Filtered, report: PackReport) -> None:
    dropped = report.skipped.total()
    total = report.samples + dropped
    evidence = f"Dropped {dropped:,}, which skipped.jsonl names." if dropped else "No sample failed a rule."
    if filtered.dropped_captions:
        evidence += f" Also dropped {filtered.dropped_captions:,} of the captions of the samples that stay."
    page = render_page(
        "data_pipelines",
        "dropped.html",
        _MARK,
        name=filtered.name,
        verdict=Verdict("neutral", f"Kept {report.samples:,} of {total:,} samples", evidence),
        total=total,
        kept=report.samples,
        counts=dict(report.skipped.most_common()),
        cut=_cut(filtered),
        sections=[_section(filtered, cause) for cause, _ in report.skipped.most_common() if cause in _NOTES],
    ).encode(errors="replace")
    if isinstance(folder, Path):
        with writing_file(folder / PAGE_NAME, _PAGE) as scratch:
            scratch.write_bytes(page)
    else:
        check_page(folder)
        buckets.write(child(folder, PAGE_NAME), page)


def _section(filtered: Filtered, cause: str) -> _Section:
    places = np.flatnonzero(filtered.causes == CAUSES.index(cause))
    places = places[permutation(len(places), "dropped")]
    if not len(places) or places[0] not in filtered.originals:
        return _Section(cause, _NOTES[cause], _pictures(filtered, places[:_EXAMPLES].tolist()), [])
    pairs = []
    # If the least alike are true copies, so are the rest.
    for place in sorted(places.tolist(), key=lambda place: -filtered.originals[place].distance)[:_EXAMPLES]:
        original = filtered.originals[place]
        copy, kept = _picture(filtered.source, place), _picture(original.dataset, original.place)
        if copy and kept:
            pairs.append((copy, kept))
    return _Section(cause, _NOTES[cause], [], pairs)


def _cut(filtered: Filtered) -> _Cut | None:
    judged = np.flatnonzero(~np.isnan(filtered.scores))
    if filtered.cut is None or not len(judged):
        return None
    judged = judged[np.argsort(filtered.scores[judged], kind="stable")]
    failed = judged[filtered.causes[judged] == CAUSES.index("low score")]
    passed = judged[filtered.causes[judged] != CAUSES.index("low score")]
    edges = np.histogram_bin_edges(filtered.scores[judged].astype(np.float64), _BINS)
    counts = (np.histogram(filtered.scores[places], edges)[0].tolist() for places in (failed, passed))
    below = _pictures(filtered, failed[::-1][:_NEAR_THE_CUT].tolist())
    above = _pictures(filtered, passed[filtered.causes[passed] == 0][:_NEAR_THE_CUT].tolist())
    return _Cut(filtered.cut, below, above, edges.tolist(), list(zip(*counts, strict=True)))


def _pictures(filtered: Filtered, places: list[int]) -> list[_Picture]:
    """Each with its score, if it has one, and with the caption that got it."""
    measured = filtered.measured
    ends = measured.samples["captions"].cumsum()
    pictures = []
    for place in places:
        caption, score = 0, None
        if not np.isnan(filtered.scores[place]):
            row = measured.samples["place"].searchsorted(place)
            scores = measured.captions["score"][ends[row] - measured.samples["captions"][row] : ends[row]]
            caption, score = int((scores == filtered.scores[place]).argmax()), float(filtered.scores[place])
        if picture := _picture(filtered.source, place, caption):
            pictures.append(picture._replace(score=score))
    return pictures


def _picture(dataset: Dataset, place: int, caption: int = 0) -> _Picture | None:
    """None if the file has changed or gone since it was measured."""
    if not isinstance(sample := read_place(dataset, place), Sample):
        return None
    try:
        size = upright_size(image := open_image(sample.image))
        image = as_viewed(image, _SIDE / max(size))
    except UnusableSample:
        return None
    image.thumbnail((_SIDE, _SIDE))
    texts = sample.captions[caption:] or [query.text for query in sample.queries] or [""]
    return _Picture(image, shortened(sample.key, 80), shortened(texts[0], 200), size, None)
