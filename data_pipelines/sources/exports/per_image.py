"""Reads a folder with one annotation file for each image, as Pascal VOC and LabelMe have."""

import base64
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import InputError, UnusableSample, explained
from data_pipelines.progress import console, one_line, track
from data_pipelines.sample import BadSample
from data_pipelines.sources.exports import image_sets
from data_pipelines.sources.exports.image_index import ImageIndex, stem_of
from data_pipelines.sources.exports.shapes import Shape, ShapeReader, boxed_names
from data_pipelines.sources.faults import MALFORMED, malformed
from data_pipelines.sources.folders.listing import IMAGES_NAME, files_under, is_image, subfolders, visible
from data_pipelines.sources.record import SPLIT_NAMES, Options, Record, Source
from data_pipelines.sources.splits import named_alike

_OTHER_NAME = "an annotation file states another image name than its own. It is read for the image of its own name."


class ImageAnnotation(NamedTuple):
    """What one annotation file says."""

    image_name: str
    size: tuple[float, float] | None
    shapes: list[Shape]
    embedded: str | None = None
    """The image file, in Base64."""


Parser = Callable[[Path, Options], ImageAnnotation | None]
"""Gives None for a file of another kind."""


def read(path: Path, options: Options, suffix: str, parse: Parser) -> Source:
    """`path` is a folder, or one annotation file."""
    path = Path(os.path.abspath(path))
    if path.name.lower() == "annotations" and (path.parent / "ImageSets").is_dir():  # Or its splits would be mixed.
        path = path.parent
    root = path if path.is_dir() else path.parent
    files = list(files_under(root) if path.is_dir() else visible(root))

    def parsed(file: Path) -> ImageAnnotation | BadSample | None:
        try:
            return parse(file, options)
        except (InputError, OSError) as error:
            return BadSample(str(file), "unreadable annotation", explained(error))
        except MALFORMED as error:
            return BadSample(str(file), "unreadable annotation", malformed(error))

    # A first pass, over every split, so that a class has one number in all of them.
    candidates = [file for file in files if file.suffix.lower() == suffix] if path.is_dir() else [path]
    names, annotations, problems = set[str](), list[Path](), list[BadSample]()
    for file in track([*candidates, *_in_other_splits(path, suffix)], "Finding classes"):
        content = parsed(file)
        if isinstance(content, ImageAnnotation):
            names |= boxed_names(content.shapes)
        if content and file.is_relative_to(root):
            annotations.append(file)
            problems += [content] if isinstance(content, BadSample) else []
    if len(problems) == len(annotations):
        raise InputError(
            f"{path} has no {suffix} annotation that can be read." + "".join(f" {p}" for p in problems[:1])
        )
    if others := sorted(set(candidates) - set(annotations)):
        console.print(one_line(f"{root}: {len(others):,} {suffix} files, such as {others[0]}, are of another kind."))
    reader = ShapeReader(path, names, options.masks)
    images = _Images(root, files, annotations, options)
    chosen = image_sets.of_split(root, annotations, files if path.is_dir() else [], options)

    def records() -> Iterator[Record | BadSample]:
        for file in chosen:
            content = parsed(file) if isinstance(file, Path) else file
            if isinstance(content, BadSample):
                yield content
            elif content and isinstance(file, Path):
                try:
                    yield from reader.entries(str(file), images.record(file, content), content.shapes)
                except UnusableSample as error:
                    yield BadSample.of(str(file), error)
        reader.report()
        images.report(is_whole_folder=path.is_dir())

    return Source(records(), reader.classes.names)


def _in_other_splits(folder: Path, suffix: str) -> Iterator[Path]:
    """The annotation files of `valid/` and `test/`, where the folder is `train/`."""
    if folder.is_dir() and os.access(folder.parent, os.R_OK):
        beside = [path.name for path in visible(folder.parent)]
        splits = {name for name in beside if name.lower() in SPLIT_NAMES} or set(named_alike(beside).values())
        for name in sorted(splits - {folder.name}) if folder.name in splits else ():
            if (other := folder.parent / name).is_dir():
                yield from (file for file in files_under(other) if file.suffix.lower() == suffix)


class _Images:
    """Pairs annotation files with their images."""

    def __init__(self, root: Path, files: list[Path], annotations: list[Path], options: Options) -> None:
        self._root = root
        images = list(filter(is_image, files))
        if options.images:
            if not options.images.is_dir():
                raise InputError(f"{options.images}: no such folder, for --images.")
            self._root = Path(os.path.abspath(options.images))
            images = list(filter(is_image, files_under(self._root)))
        elif not images and os.access(root.parent, os.R_OK):  # The user named `Annotations`, beside `JPEGImages`.
            folders = [folder for folder in subfolders(root.parent) if IMAGES_NAME.fullmatch(folder.name)]
            images = [image for folder in folders for image in files_under(folder) if is_image(image)]
        self._index = ImageIndex(images)
        self._stems = {stem_of(file.stem) for file in annotations}
        self._by_stated_name = set[str]()
        self._found = 0
        self._missing: Path | None = None

    def record(self, file: Path, content: ImageAnnotation) -> Record:
        """The file's own name decides, as in VOC's devkit: renaming a pair leaves the stated name as it was."""
        stated = content.image_name
        image = self._index.nearest(file.stem, file, stated)
        warning = _OTHER_NAME if image and stated and stem_of(stated) != stem_of(image.name) else ""
        is_of_another_file = stem_of(stated) in self._stems and stem_of(stated) != stem_of(file.stem)
        if image is None and stated and not is_of_another_file:
            as_written = Path(os.path.normpath(file.parent / stated.replace("\\", "/")))
            is_there = is_image(as_written) and os.path.isfile(as_written)
            image = as_written if is_there else self._index.nearest(stated, file, stated)
            self._by_stated_name.add(stem_of(stated))
        if image is None and not content.embedded:
            self._missing = self._missing or file
            raise UnusableSample("missing image", f"none is named {file.stem!r:.100} or {stated!r:.100}")
        self._found += 1
        key = Path(os.path.relpath(image or file, self._root)).as_posix()
        return Record(key, image or _decoded(content.embedded), labels=(), stated_size=content.size, warning=warning)

    def report(self, is_whole_folder: bool) -> None:
        if self._missing and not self._found:
            raise InputError(f"Cannot find the image of {self._missing}. Name the images' folder with --images.")
        if is_whole_folder and (others := self._index.others(self._stems | self._by_stated_name)):
            console.print(
                one_line(f"{self._root}: {len(others):,} images, such as {others[0]}, have no annotation file.")
            )


def _decoded(embedded: str | None) -> bytes:
    try:
        return base64.b64decode(embedded or "")
    except (ValueError, TypeError) as error:
        raise UnusableSample("unreadable image", "its `imageData` is not Base64") from error
