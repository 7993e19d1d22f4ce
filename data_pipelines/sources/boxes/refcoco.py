"""RefCOCO, RefCOCO+ and RefCOCOg: a pickled list of expressions, beside the `instances.json` that has their boxes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from data_pipelines.errors import InputError, first_words
from data_pipelines.progress import console
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes import plain_pickle
from data_pipelines.sources.boxes.annotated import AnnotatedImage
from data_pipelines.sources.boxes.coco_index import CocoIndex
from data_pipelines.sources.faults import MALFORMED, as_text, id_text, malformed
from data_pipelines.sources.folders.listing import image_folder, visible
from data_pipelines.sources.json_files import read_annotations
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.splits import choose_split

SUFFIXES = (".p", ".pkl", ".pickle")
_USUAL_FOLDERS = (
    "images/mscoco/images/train2014",
    "images/train2014",
    "coco/train2014",
    "train2014",
    "images/saiapr_tc-12",
)
_MAX_REPEATS = 10  # A pickle can name a part again in two bytes.


class _Reference(NamedTuple):
    number: int
    split: str
    image_id: str
    annotation_id: str
    sentences: list[str]


def files_in(folder: Path) -> list[Path]:
    return [
        path for path in visible(folder) if path.name.lower().startswith("refs") and path.suffix.lower() in SUFFIXES
    ]


def read(path: Path, options: Options) -> Source:
    references = _of_split(path, _references(path), options)
    instances = path.with_name("instances.json")
    if not instances.is_file():
        raise InputError(f"{path} needs its instances.json beside it, which holds the boxes.")
    index = CocoIndex(instances, read_annotations(instances, options.encoding))
    names = [index.images[ref.image_id].name for ref in references[:100] if ref.image_id in index.images]
    folder = image_folder(path, names, options, _USUAL_FOLDERS)

    def records() -> Iterator[Record | BadSample]:
        for number, _, image_id, annotation_id, sentences in references:
            where = f"{path}: entry {number}"
            candidates = index.annotations(image_id)
            annotation = next((entry for _, entry in candidates if id_text(entry.get("id")) == annotation_id), None)
            if annotation is None or image_id not in index.images:
                yield BadSample(where, "no usable box", f"instances.json lacks ann_id {annotation_id} or its image")
                continue
            name, size, *_ = index.images[image_id]
            for position, sentence in enumerate(sentences, start=1):
                record = Record(*folder.find(name), (sentence,), stated_size=size)
                image = AnnotatedImage(where, record, "corner and size")
                with image.reading(f"sentence {position}"):
                    image.add_with_spans(annotation["bbox"], [(0, 0, len(sentence))])
                    if options.masks:
                        image.add_mask(partial(annotation.get, "segmentation"))
                yield from image.entries()

    return Source(records())


def _references(path: Path) -> list[_Reference]:
    data = path.read_bytes()
    try:
        entries = plain_pickle.loads(data)
    except Exception as error:  # A damaged pickle raises nearly every built-in error.
        raise InputError(f"{path} is not a RefCOCO pickle: {first_words(error)}.") from error
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path} is not a RefCOCO pickle: it holds no list of references.")
    references = []
    room = _MAX_REPEATS * len(data)
    for number, entry in enumerate(entries, start=1):
        try:
            split, image_id, annotation_id = (as_text(entry[key]).strip() for key in ("split", "image_id", "ann_id"))
            sentences = list(map(_text, entry["sentences"]))
            if (room := room - sum(len(text) + 1 for text in (split, image_id, annotation_id, *sentences))) < 0:
                raise ValueError("it repeats the same parts over and over")
            references.append(_Reference(number, split, image_id, annotation_id, sentences))
        except MALFORMED as error:
            raise InputError(f"{path} is not a RefCOCO pickle, at entry {number}: {malformed(error)}.") from error
    return references


def _text(sentence: dict[str, Any]) -> str:
    """`sent` is the tidied form, on which results are published."""
    return as_text(sentence["sent"] if "sent" in sentence else sentence["raw"])


def _of_split(path: Path, references: list[_Reference], options: Options) -> list[_Reference]:
    splits = {name: _splits_with(name) for name in dict.fromkeys(reference.split for reference in references)}
    chosen = choose_split(path, dict.fromkeys(split for names in splits.values() for split in names), options)
    in_split = [reference for reference in references if chosen in splits[reference.split]]
    if others := len(references) - len(in_split):
        console.print(f"{path}: {others:,} of {len(references):,} references are in other splits than {chosen!r}.")
    if empty := sum(not reference.sentences for reference in in_split):
        console.print(f"Warning: {path}: {empty:,} of the references have no sentences.")
    return in_split


def _splits_with(name: str) -> list[str]:
    """`test` is all the test splits together. RefCLEF's testAB is also in testA and in testB."""
    parts = name[4:] if name in ("testAB", "testAC", "testBC") else ""
    splits = [name, *(f"test{part}" for part in parts)]
    return [*splits, "test"] if name.startswith("test") else splits
