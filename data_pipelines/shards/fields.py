"""How a sample is laid out as tar members: what we write, and what we accept from other tools."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from data_pipelines.errors import UnusableSample
from data_pipelines.images import IMAGE_EXTENSIONS
from data_pipelines.sample import Box, Sample, Span, label_caption
from data_pipelines.shards.tar import Member

_CAPTION_EXTENSIONS = ("txt", "text", "caption")
_CAPTION_KEYS = ("caption", "text", "txt", "alt_text", "sentence", "sentences", "prompt", "description")
READ_EXTENSIONS = IMAGE_EXTENSIONS | {*_CAPTION_EXTENSIONS, "json", "cls"}


def split_name(name: str) -> tuple[str, str, str]:
    """'a/b.v1.JPG' to the webdataset key 'a/b', the stem 'a/b.v1' and the extension 'jpg'."""
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, dot, extension = base.rpartition(".")
    if not dot:
        stem, extension = base, ""
    return folder + slash + base.partition(".")[0], folder + slash + stem, extension.lower()


def is_data(member: Member) -> bool:
    """False for what archivers and file browsers add, and for notes such as a README."""
    hidden = member.name.rpartition("/")[2].startswith(".") or "__MACOSX/" in member.name
    return not hidden and split_name(member.name)[2] in READ_EXTENSIONS


def first_members(members: Iterable[Member]) -> Iterator[tuple[Member, bool]]:
    """Each data member, and whether it starts a sample.

    Neighbours with one key are a sample, as in webdataset. Unlike there, `a.v1.jpg` and `a.v2.jpg` stay apart.
    """
    current_key, image_stem = None, None
    for member in filter(is_data, members):
        key, stem, extension = split_name(member.name)
        starts = key != current_key or (image_stem not in (None, key) and stem not in (key, image_stem))
        if starts:
            current_key, image_stem = key, None
        if extension in IMAGE_EXTENSIONS and (image_stem is None or stem == key):
            image_stem = stem
        yield member, starts


def to_sample(files: dict[str, bytes], classes: Sequence[str]) -> Sample:
    """`files` maps member names to contents."""
    by_extension, key = dict[str, bytes](), ""
    for name in sorted(files, key=lambda name: -name.count(".")):  # Last wins: `a.jpg` over `a.mask.png`.
        _, stem, extension = split_name(name)
        if extension in IMAGE_EXTENSIONS:
            extension, key = "image", stem
        by_extension[extension] = files[name]
    if "image" not in by_extension:
        raise UnusableSample("no image")
    try:
        notes = json.loads(by_extension.get("json", b"{}"))
        notes = notes if isinstance(notes, dict) else {"captions": notes}
        label = int(by_extension["cls"]) if "cls" in by_extension else None
        captions = _captions(by_extension, notes)
        boxes = boxes_from_json(notes.get("grounded_boxes", ()))
    except UnicodeDecodeError as error:
        raise UnusableSample("text is not UTF-8", str(error)) from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnusableSample("unreadable annotation", str(error)) from error
    if not captions and label is not None:
        captions = (label_caption(label, classes),)
    return Sample(str(notes.get("source_key", key)), by_extension["image"], captions, label, boxes)


def to_members(sample: Sample, image_extension: str) -> dict[str, bytes]:
    """Contents by extension. `.txt` holds the first caption, for readers that know nothing of our JSON."""
    notes: dict[str, Any] = {"source_key": sample.key, "captions": sample.captions}
    if sample.boxes:
        notes["grounded_boxes"] = boxes_to_json(sample.boxes)
    files = {image_extension: sample.image, "json": json.dumps(notes).encode()}
    if sample.captions:
        files["txt"] = sample.captions[0].encode(errors="replace")
    if sample.label is not None:
        files["cls"] = str(sample.label).encode()
    return files


def boxes_to_json(boxes: Iterable[Box]) -> list[dict[str, Any]]:
    return [{"box": box.corners, "spans": box.spans} for box in boxes]


def boxes_from_json(entries: Iterable[dict[str, Any]]) -> tuple[Box, ...]:
    return tuple(Box(tuple(entry["box"]), tuple(Span(*span) for span in entry["spans"])) for entry in entries)


def _captions(by_extension: dict[str, bytes], notes: dict[str, Any]) -> tuple[str, ...]:
    named = {key.lower(): value for key, value in notes.items()}
    if listed := _texts(named.get("captions")):
        return listed
    for extension in _CAPTION_EXTENSIONS:
        if text := by_extension.get(extension, b"").decode("utf-8-sig").strip():
            return (text,)
    return next(filter(None, (_texts(named.get(key)) for key in _CAPTION_KEYS)), ())


def _texts(value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    return tuple(text.strip() for text in values if isinstance(text, str) and text.strip())
