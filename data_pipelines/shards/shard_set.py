"""A list of shards, ours or anyone's, as a collection that can be read by position."""

import gzip
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from data_pipelines.errors import UnusableSample
from data_pipelines.files import atomic, cache_folder
from data_pipelines.hashing import stable_hash
from data_pipelines.order import WINDOW_SHARDS
from data_pipelines.progress import track
from data_pipelines.sample import MAX_FILE_BYTES, BadSample, Sample
from data_pipelines.shards.fields import is_data, split_name, to_sample
from data_pipelines.shards.index import INDEX_SUFFIX, ShardIndex, is_gzipped, scan
from data_pipelines.shards.locate import Shard
from data_pipelines.shards.tar import DamagedTar, members


class ShardSet:
    reads_in_runs = True

    def __init__(self, name: str, shards: Sequence[Shard], classes: Sequence[str]) -> None:
        self.name = name
        self.classes = classes
        self._shards = shards
        self._indexes: dict[int, ShardIndex] = {}
        described = [self._describe(part) for part in track(range(len(shards)), "Indexing", len(shards))]
        self.counts: Sequence[int] = [samples for samples, _ in described]
        self.fingerprint = stable_hash(described)

    def locate(self, part: int, key: str) -> str:
        return f"{self._shards[part].url}: {key}"

    def read(self, part: int, start: int, stop: int) -> list[Sample | BadSample]:
        try:
            offsets = self._index(part).offsets[start : stop + 1].tolist()
            offsets += offsets[-1:] * (stop + 1 - start - len(offsets)) if offsets else [0] * (stop + 1 - start)
            with self._open(part) as shard:
                return [self._sample(part, start + n, shard, *offsets[n : n + 2]) for n in range(stop - start)]
        except FileNotFoundError:
            return [BadSample(self.locate(part, f"sample {n}"), "missing shard") for n in range(start, stop)]

    def _sample(self, part: int, number: int, shard: BinaryIO, start: int, stop: int) -> Sample | BadSample:
        key = f"sample {number}"
        if stop - start > MAX_FILE_BYTES:
            return BadSample(self.locate(part, key), "too large", f"the limit is {MAX_FILE_BYTES:,} bytes")
        shard.seek(start)
        data = shard.read(stop - start)
        try:
            if not data or len(data) < stop - start:
                raise UnusableSample("cut shard", "it ends, or stops being a tar file, at this sample")
            found = members(lambda offset, size: data[offset : offset + size], stop=len(data))
            files = {
                member.name: data[member.content : member.content + member.size] for member in filter(is_data, found)
            }
            key = split_name(next(iter(files), key))[1]
            return to_sample(files, self.classes)
        except DamagedTar as error:
            return BadSample(self.locate(part, key), "damaged shard", str(error))
        except UnusableSample as error:
            return BadSample(self.locate(part, key), error.cause, error.detail)

    def _describe(self, part: int) -> tuple[int, int]:
        """The shard's sample count, and a number that changes with its contents."""
        if entry := self._shards[part].entry:
            return entry.samples, entry.checksum
        index = self._index(part)
        return index.samples, zlib.crc32(index.offsets.tobytes())

    def _index(self, part: int) -> ShardIndex:
        if part not in self._indexes:
            if len(self._indexes) >= 2 * WINDOW_SHARDS:
                del self._indexes[next(iter(self._indexes))]
            self._indexes[part] = _load_index(self._shards[part])
        return self._indexes[part]

    @contextmanager
    def _open(self, part: int) -> Iterator[BinaryIO]:
        url = self._shards[part].url
        with open(_inflated(url) if is_gzipped(url) else url, "rb", buffering=0) as shard:
            yield shard


def _load_index(shard: Shard) -> ShardIndex:
    beside = Path(shard.url + INDEX_SUFFIX)
    if shard.entry and beside.exists():
        return ShardIndex.from_bytes(beside.read_bytes(), beside)
    cached = _cache_path("indexes", shard.url)
    with FileLock(f"{cached}.lock"):
        if not cached.exists():
            with open(shard.url, "rb") as file, atomic(cached) as scratch:
                scratch.write_bytes(scan(file, is_gzipped(shard.url)).to_bytes())
    return ShardIndex.from_bytes(cached.read_bytes(), cached)


def _inflated(url: str) -> Path:
    """A gzipped shard cannot be read from the middle, so it is read through an unpacked copy."""
    cached = _cache_path("shards", url)
    with FileLock(f"{cached}.lock"):
        if not cached.exists():
            with gzip.open(url) as packed, atomic(cached) as scratch, scratch.open("wb") as plain:  # noqa: SIM117
                with suppress(EOFError, zlib.error, gzip.BadGzipFile):  # The index knows where it is cut.
                    while block := packed.read1(1 << 20):
                        plain.write(block)
    return cached


def _cache_path(kind: str, url: str) -> Path:
    status = os.stat(url)
    return cache_folder(kind) / f"{stable_hash(os.path.realpath(url), status.st_size, status.st_mtime_ns):016x}"
