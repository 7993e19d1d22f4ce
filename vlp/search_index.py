"""The approximate index of a large file of embeddings: int8 vectors (scalar quantisation), kept in the cache.

usearch scans them all. An HNSW graph takes far longer to build, and misses neighbours of texts, which lie far from
every image (the modality gap). docs/performance.md compares the two.
"""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow
from numpy.typing import NDArray

from data_pipelines.files import atomic, cache_folder, remove, remove_partial
from data_pipelines.hashing import stable_hash
from data_pipelines.progress import console, one_line, track
from data_pipelines.shards.cache.locks import cache_lock

ROWS_AT_ONCE = 8192

_CANDIDATES = 256
_VERSION = 1
_CODES, _SCALES, _VECTORS, _TEXTS = "codes.i8", "scales.f32", "vectors.f32", "texts.arrow"

Vectors = NDArray[np.float32]
ReadRows = Callable[[], Iterable[tuple[pyarrow.RecordBatch, Vectors]]]
"""Gives all the rows in batches: their keys and captions, and their (n, D) vectors."""


class ApproximateIndex:
    """The int8 vectors find candidates, and their float32 vectors rank them.

    Parquet cannot read single rows, so the index has its own copy of them. All its files are memory-mapped.
    """

    def __init__(self, folder: Path, shape: tuple[int, int]) -> None:
        """Raises `ValueError` if a file is cut short."""
        self._codes = np.memmap(folder / _CODES, np.int8, "r", shape=shape)
        self._scales = np.memmap(folder / _SCALES, np.float32, "r", shape=shape[1:])
        self._vectors = np.memmap(folder / _VECTORS, np.float32, "r", shape=shape)
        self._texts = pyarrow.ipc.open_file(pyarrow.memory_map(str(folder / _TEXTS))).read_all()

    def nearest(self, query: Vectors, count: int) -> list[tuple[int, str, float, list[str]]]:
        """The row number, key, exact cosine and captions of `count` rows, best first. `query` is (D,)."""
        from usearch.index import MetricKind, search

        scaled = query * self._scales
        code = np.rint(scaled * (127 / max(abs(scaled).max(), 1e-30))).astype(np.int8)
        candidates = min(max(_CANDIDATES, 4 * count), len(self._vectors))
        matches = search(self._codes, code, candidates, MetricKind.IP, exact=True, threads=1)
        rows = np.sort(matches.keys.astype(np.int64))
        scores = self._vectors[rows] @ query
        best = (-scores).argsort(kind="stable")[:count]
        keys, captions = self._texts["key"], self._texts["captions"]
        return [
            (row, keys[row].as_py(), score, captions[row].as_py())
            for row, score in zip(rows[best].tolist(), scores[best].tolist(), strict=True)
        ]


def cached_index(path: Path, status: os.stat_result, shape: tuple[int, int], read_rows: ReadRows) -> ApproximateIndex:
    """Opens the index of the file as it was at `status`, and builds it if there is none.

    A file has one folder in the cache, so its new index replaces the old. Raises `OSError` if the cache cannot take it.
    """
    home = cache_folder("search") / f"{stable_hash(path.resolve()):016x}"
    # A copy can keep the size and the modification time, but every write moves ctime.
    folder = home / f"{stable_hash(_VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns, shape):016x}"
    with cache_lock(f"search-{home.name}"):
        with suppress(OSError, ValueError):
            return ApproximateIndex(folder, shape)
        home.mkdir(exist_ok=True)
        remove_partial(home)
        for outdated in list(home.iterdir()):
            if re.fullmatch("[0-9a-f]{16}", outdated.name):
                remove(outdated)
        size = 5 * shape[0] * shape[1]
        if size > (free := shutil.disk_usage(home).free):
            raise OSError(f"it takes {size / 1e6:,.0f} MB, and {home.parent} has {free / 1e6:,.0f} MB free")
        console.print(
            one_line(f"Building an approximate index of {path}, once: about {size / 1e6:,.0f} MB in {home}.")
            + " --exact searches without one."
        )
        with atomic(folder) as scratch:
            _build(scratch, shape, read_rows)
        return ApproximateIndex(folder, shape)


def _build(folder: Path, shape: tuple[int, int], read_rows: ReadRows) -> None:
    folder.mkdir()
    schema = pyarrow.schema({"key": pyarrow.string(), "captions": pyarrow.list_(pyarrow.string())})
    lowest, highest = np.full(shape[1], np.inf, np.float32), np.full(shape[1], -np.inf, np.float32)
    with (folder / _VECTORS).open("wb") as file, pyarrow.ipc.new_file(str(folder / _TEXTS), schema) as texts_file:
        for texts, vectors in track(read_rows(), "Indexing", math.ceil(shape[0] / ROWS_AT_ONCE)):
            lowest, highest = np.minimum(lowest, vectors.min(0)), np.maximum(highest, vectors.max(0))
            file.write(vectors.tobytes())
            texts_file.write_batch(texts)
    # Each dimension gets its own range, since a few of CLIP's are far larger than the rest. The offset adds the same
    # to every row's score, so a query needs only the scales.
    offsets, scales = (highest + lowest) / 2, np.maximum((highest - lowest) / 254, 1e-7)
    (folder / _SCALES).write_bytes(scales.tobytes())
    with (folder / _VECTORS).open("rb") as file, (folder / _CODES).open("wb") as codes_file:
        while data := file.read(4 * shape[1] * ROWS_AT_ONCE):
            vectors = np.frombuffer(data, np.float32).reshape(-1, shape[1])
            codes_file.write(np.rint((vectors - offsets) / scales).clip(-127, 127).astype(np.int8).tobytes())
