"""RefCOCO, RefCOCO+ and RefCOCOg: a pickled list of expressions, beside the `instances.json` that has their boxes."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from data_pipelines.errors import InputError, first_words
from data_pipelines.sample import BadSample
from data_pipelines.sources.annotated import MALFORMED, Annotated, malformed
from data_pipelines.sources.class_names import id_text
from data_pipelines.sources.coco_index import CocoIndex
from data_pipelines.sources.folders import image_folder, image_path, visible
from data_pipelines.sources.record import Options, Record, Source, choose_split
from data_pipelines.sources.text_files import read_json

SUFFIXES = (".p", ".pkl", ".pickle")
_USUAL_FOLDERS = ("images/mscoco/images/train2014", "images/train2014", "coco/train2014", "train2014")


class _Reference(NamedTuple):
    number: int
    split: str
    image_id: str
    annotation_id: str
    sentences: list[str]


class _PlainUnpickler(pickle.Unpickler):
    """A pickle can only run code that it is allowed to look up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain data is read")


def files_in(folder: Path) -> list[Path]:
    return [
        path for path in visible(folder) if path.name.lower().startswith("refs") and path.suffix.lower() in SUFFIXES
    ]


def read(path: Path, options: Options) -> Source:
    references = _of_split(path, _references(path), options)
    instances = path.with_name("instances.json")
    if not instances.is_file():
        raise InputError(f"{path} needs its instances.json beside it, which holds the boxes.")
    index = CocoIndex(instances, read_json(instances, options.encoding))
    names = [index.images[ref.image_id].name for ref in references[:100] if ref.image_id in index.images]
    folder = image_folder(path, names, options, _USUAL_FOLDERS)

    def records() -> Iterator[Record | BadSample]:
        for number, _, image_id, annotation_id, sentences in references:
            where, candidates = f"{path}: entry {number}", index.annotations.get(image_id, ())
            found = next((entry for _, entry in candidates if id_text(entry.get("id")) == annotation_id), None)
            if found is None or image_id not in index.images:
                yield BadSample(where, "no usable box", f"instances.json lacks ann_id {annotation_id} or its image")
                continue
            name, size, _ = index.images[image_id]
            for position, sentence in enumerate(sentences, start=1):
                record = Record(name, image_path(folder, name), (sentence,), stated_size=size)
                image = Annotated(where, record, "corner and size")
                with image.reading(f"sentence {position}"):
                    image.add_with_spans(found["bbox"], [(0, 0, len(sentence))])
                yield from image.entries()

    return Source(records())


def _references(path: Path) -> list[_Reference]:
    with path.open("rb") as file:
        try:
            entries = _PlainUnpickler(file, encoding="utf-8", errors="replace").load()  # Python 2 wrote bytes.
        except Exception as error:  # A damaged pickle raises nearly every built-in error.
            raise InputError(f"{path} is not a RefCOCO pickle: {first_words(error)}.") from error
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path} is not a RefCOCO pickle: it holds no list of references.")
    references = []
    for number, entry in enumerate(entries, start=1):
        try:
            ids = id_text(entry["image_id"]), id_text(entry["ann_id"])
            references.append(_Reference(number, entry["split"].strip(), *ids, list(map(_text, entry["sentences"]))))
        except MALFORMED as error:
            raise InputError(f"{path} is not a RefCOCO pickle, at entry {number}: {malformed(error)}.") from error
    return references


def _text(sentence: dict[str, Any]) -> str:
    """`sent` is the tidied form, on which results are published."""
    return str(sentence["sent"] if "sent" in sentence else sentence["raw"])


def _of_split(path: Path, references: list[_Reference], options: Options) -> list[_Reference]:
    """`test` is testA and testB together."""
    splits = dict.fromkeys(str(reference.split) for reference in references)
    if any(split.startswith("test") for split in splits):
        splits.setdefault("test")
    chosen = choose_split(path, splits, options)
    return [ref for ref in references if ref.split == chosen or (chosen == "test" and ref.split.startswith("test"))]
