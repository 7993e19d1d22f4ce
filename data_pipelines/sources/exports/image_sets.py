"""Chooses a split among annotation files of one image each: by VOC's ImageSets, or by their folders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.progress import console, one_line
from data_pipelines.sample import BadSample
from data_pipelines.sources.exports.image_index import stem_of
from data_pipelines.sources.record import SPLIT_NAMES, Options
from data_pipelines.sources.splits import choose_images, choose_split
from data_pipelines.sources.text_files import read_text

_FLAG = re.compile(r"\s+(-1|0|1)$")


def of_split(
    root: Path, annotations: Sequence[Path], files: Sequence[Path], options: Options, task: str = "main"
) -> list[Path | BadSample]:
    """The annotation files to read, and the listed images that have none.

    `files` are all those under `root`, and `task` is the folder of ImageSets whose lists count.
    """
    lists = _lists(root, files, options, task)
    if not lists:
        names = {path: path.relative_to(root).as_posix() for path in annotations}
        wanted = choose_images(root, ((None, name) for name in names.values()), options)
        return [path for path, name in names.items() if wanted(None, name)]
    by_stem = defaultdict[str, list[Path]](list)
    for path in annotations:
        by_stem[stem_of(path.stem)].append(path)

    def meant(line: str) -> list[Path]:
        """ImageNet's and CVAT's lines may start with folders."""
        alike = by_stem.get(stem_of(line)) or by_stem.get(stem_of(_FLAG.sub("", line)), [])
        folders = Path(line.replace("\\", "/")).parent.parts
        return [path for path in alike if folders and path.parent.parts[-len(folders) :] == folders] or alike

    listing, lines = lists[choose_split(root, lists, options)]
    entries = dict[Path | BadSample, None]()
    for line in lines:
        if len(found := meant(line)) > 1:
            raise InputError(f"{listing} lists {line!r}, which may be {found[0]} or {found[1]}. Add its folder.")
        entries[found[0] if found else BadSample(f"{listing}: {line}", "no annotation file")] = None
    listed = {path for _, of_list in lists.values() for line in of_list for path in meant(line)}
    if unlisted := [path for path in annotations if path not in listed]:
        count = f"{len(unlisted):,} of {len(annotations):,}"
        console.print(one_line(f"{root}: {count} annotation files, such as {unlisted[0]}, are in no split's list."))
    return list(entries)


def _lists(root: Path, files: Sequence[Path], options: Options, task: str) -> dict[str, tuple[Path, list[str]]]:
    """By split, each list and its lines."""
    texts = [path for path in files if path.suffix.lower() == ".txt"]
    in_main = [path for path in texts if [part.lower() for part in path.parts[-3:-1]] == ["imagesets", task]]
    chosen = in_main or [path for path in texts if path.parent.name.lower() == "imagesets"]
    if len(folders := sorted({path.parent for path in chosen})) > 1:
        first, second = (folder.parents[bool(in_main)] for folder in folders[:2])
        raise InputError(f"{root} holds several data sets, such as {first} and {second}. Name one of them.")
    if not chosen:
        chosen = [path for path in texts if path.parent == root and path.stem.lower() in (*SPLIT_NAMES, "trainval")]
    stems = {path.stem for path in chosen}
    lists = {}
    for path in chosen:
        is_of_a_class = "_" in path.stem and path.stem.rpartition("_")[2] in stems  # As `cat_train` is.
        if not is_of_a_class:
            lines = list(filter(None, map(str.strip, read_text(path, options.encoding).splitlines())))
            if lines:
                lists[path.stem] = path, lines
    return lists
