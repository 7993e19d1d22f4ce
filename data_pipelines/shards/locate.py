"""From what the user typed (a folder, a brace pattern, a glob or one file) to a list of shards."""

import glob
import os
from itertools import islice
from typing import NamedTuple

from braceexpand import braceexpand

from data_pipelines.errors import InputError
from data_pipelines.shards.manifest import MANIFEST_NAME, Manifest, ShardEntry

SHARD_SUFFIXES = (".tar", ".tgz", ".tar.gz")
UNFINISHED_NAME = "unfinished-pack.jsonl"
MAX_SHARDS = 1_000_000


class Shard(NamedTuple):
    url: str
    entry: ShardEntry | None
    """What the manifest beside it says, if it is one of ours."""


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES) and not os.path.basename(name).startswith(".")


def locate(pattern: str) -> tuple[list[Shard], list[str]]:
    """The shards, in a fixed order, and their class names. No shards means that the pattern names other data."""
    urls = [url for path in _expand(os.path.expanduser(pattern)) for url in _shards_at(path)]
    manifests = {folder: _manifest(folder) for folder in dict.fromkeys(map(os.path.dirname, urls))}
    entries = {os.path.join(folder, s.name): s for folder, manifest in manifests.items() for s in manifest.shards}
    class_lists = {tuple(manifest.classes) for manifest in manifests.values() if manifest.classes}
    if len(class_lists) > 1:
        raise InputError(f"{pattern} spans folders with different class names. List them as separate sources.")
    return [Shard(url, _still_true(url, entries.get(url))) for url in urls], list(next(iter(class_lists), ()))


def _expand(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    try:
        expanded = list(islice(braceexpand(pattern), MAX_SHARDS + 1))
    except ValueError as error:
        raise InputError(f"{pattern} has unbalanced braces.") from error
    if len(expanded) > MAX_SHARDS:
        raise InputError(f"{pattern} names more than {MAX_SHARDS:,} shards.")
    paths = []
    for name in expanded:
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not matches:
            raise InputError(f"{name}: no such file or folder.")
        paths += matches
    return paths


def _shards_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path] if is_shard(path) else []
    path = os.path.normpath(path)
    names = set(os.listdir(path))
    if UNFINISHED_NAME in names and MANIFEST_NAME not in names:
        raise InputError(f"{path} is only partly packed. Run the same `vlp pack` again to finish it.")
    # A shard that the manifest lists stays in the order even if it is gone: its samples then count as bad.
    names.update(shard.name for shard in _manifest(path).shards)
    return [os.path.join(path, name) for name in sorted(names) if is_shard(name)]


def _manifest(folder: str) -> Manifest:
    path = os.path.join(folder, MANIFEST_NAME)
    if os.path.exists(path):
        with open(path, "rb") as file:
            return Manifest.from_json(file.read(), path)
    return Manifest([], [])


def _still_true(url: str, entry: ShardEntry | None) -> ShardEntry | None:
    """A shard that grew was rewritten, and is indexed anew. One that shrank was cut, and keeps its count."""
    return None if entry and os.path.exists(url) and os.path.getsize(url) > entry.size else entry
