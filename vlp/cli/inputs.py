"""Reads the image files and the texts that a command line names."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from data_pipelines.errors import InputError
from data_pipelines.progress import console, one_line, track

T = TypeVar("T")
_LIST_OR_MAP = re.compile(r"\A\s*[\[{]|^\s*- |:(\s|$)", re.MULTILINE)


def image_files(names: list[str]) -> Iterator[str]:
    from data_pipelines.sources.folders.listing import files_under, is_image

    for name in names:
        if not Path(name).is_dir():
            yield name
            continue
        files = list(files_under(Path(name)))
        if not (images := [str(path) for path in files if is_image(path)]):
            raise InputError(f"{name} holds no images.")
        if others := [path for path in files if not is_image(path)]:
            console.print(one_line(f"Passed over {len(others):,} files that are not images, such as {others[0]}."))
        yield from images


def readable(files: list[str], results: Iterable[T | InputError], description: str) -> Iterator[tuple[int, T]]:
    """Each result with its file's number. A file that could not be read is named, and is an error at the end."""
    unread: list[str] = []
    yield from skipping_unread(files, results, description, unread)
    refuse_unread(unread, files)


def skipping_unread(
    files: list[str], results: Iterable[T | InputError], description: str, unread: list[str], prints: bool = True
) -> Iterator[tuple[int, T]]:
    """`readable`, but it adds those files to `unread`. If the caller `prints` the results, a terminal needs no bar."""
    for number, result in enumerate(track(results, description, len(files), not (prints and sys.stdout.isatty()))):
        if isinstance(result, InputError):
            unread.append(files[number])
            console.print(one_line(f"Skipped {result}"))
        else:
            yield number, result


def refuse_unread(unread: list[str], files: list[str]) -> None:
    if unread:
        raise InputError(f"{len(unread):,} of {len(files):,} images could not be read.")


def aligned(files: list[str]) -> list[str]:
    """The names, padded to one width for a column."""
    width = min(60, max(map(len, files), default=0))
    return [file.ljust(width) for file in files]


def distinct_texts(typed: list[str] | None, file: Path | None) -> list[str]:
    """Those typed, then the file's lines, without the blank ones. Of a YAML or JSON list or map, the names."""
    from data_pipelines.dataset.class_name_files import read_class_names
    from data_pipelines.sources.text_files import read_text

    if file and "," in file.name and not file.exists():
        raise InputError(f"{file}: no such file. To type several, repeat the singular flag: --label cat --label dog.")
    text = read_text(file, None) if file else ""
    if file and file.suffix.lower() in (".yaml", ".yml", ".json") and _LIST_OR_MAP.search(text):
        lines = [entry.name for entry in read_class_names(file, None, ())]
    else:
        lines = text.splitlines()
    return list(dict.fromkeys(filter(None, map(str.strip, [*(typed or []), *lines]))))
