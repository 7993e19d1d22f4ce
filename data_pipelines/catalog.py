"""A user's unpacked data as a collection. The listing lives in a scratch database, so memory stays flat."""

import json
import os
import shutil
import sqlite3
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.files import PARTIAL_SUFFIX
from data_pipelines.hashing import stable_hash
from data_pipelines.merging import Notes, merge
from data_pipelines.progress import track
from data_pipelines.sample import MAX_FILE_BYTES, BadSample, Sample
from data_pipelines.sources.faults import reading_source, shortened
from data_pipelines.sources.record import Record, Source

_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE samples (number INTEGER PRIMARY KEY, key BLOB UNIQUE, shuffled INTEGER, path TEXT, problem TEXT);
CREATE TABLE notes (sample INTEGER, notes TEXT);
CREATE INDEX notes_by_sample ON notes (sample);
CREATE TABLE contents (number INTEGER PRIMARY KEY, image BLOB);
"""


class Catalog:
    reads_in_runs = False
    reads_at_once = 1

    def __init__(self, name: str, source: Source, scratch: Path | None = None) -> None:
        self.name = name
        folder = tempfile.mkdtemp(prefix=".vlp-catalog-", suffix=PARTIAL_SUFFIX, dir=scratch)
        weakref.finalize(self, _remove, folder, os.getpid())
        self._path = Path(folder) / "catalog.sqlite"
        self.fingerprint, count = 0, 0
        try:
            with reading_source(name), closing(sqlite3.connect(self._path)) as database, database:
                database.executescript(_SCHEMA)
                for record in track(source.records, "Listing"):
                    count += self._add(database, count, record)
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot list {name} in {Path(folder).parent}: {error}.") from error
        self.counts: Sequence[int] = [count]
        self.classes: Sequence[str] = source.classes
        self.fingerprint = stable_hash(self.fingerprint, self.classes)

    def locate(self, part: int, key: str) -> str:
        return f"{self.name}: {key}"

    def read(self, part: int, start: int, stop: int) -> list[Sample | BadSample]:
        query = "SELECT number, key, path, problem, image FROM samples LEFT JOIN contents USING (number)"
        with closing(sqlite3.connect(self._path)) as database:
            rows = database.execute(f"{query} WHERE number >= ? AND number < ? ORDER BY number", (start, stop))
            entries = [self._sample(database, *row) for row in rows]
        return [BadSample(*map(shortened, entry)) if isinstance(entry, BadSample) else entry for entry in entries]

    def shuffled(self) -> Iterator[tuple[int, int]]:
        """The order depends on the keys alone."""
        with closing(sqlite3.connect(self._path)) as database:
            yield from database.execute("SELECT 0, number FROM samples ORDER BY shuffled")

    def _add(self, database: sqlite3.Connection, number: int, record: Record | BadSample) -> bool:
        """Returns whether the record is a new sample."""
        if isinstance(record, Record) and isinstance(record.image, bytes) and len(record.image) > MAX_FILE_BYTES:
            record = BadSample(self.locate(0, record.key), "too large", f"the limit is {MAX_FILE_BYTES:,} bytes")
        if isinstance(record, BadSample):
            self.fingerprint = stable_hash(self.fingerprint, record.cause)
            bad = (number, None, stable_hash(number), None, json.dumps(record))
            database.execute("INSERT INTO samples VALUES (?, ?, ?, ?, ?)", bad)
            return True
        key = json.dumps(record.key)
        notes = Notes.of(record)
        text = json.dumps(notes)
        marks = key, notes.captions, record.label, record.labels, _content_mark(record.image)
        more = [notes._replace(second=None), record.second and _content_mark(record.second)]
        self.fingerprint = stable_hash(
            self.fingerprint, *marks, *more * (record.boxes is not None or bool(record.queries))
        )
        # Each row is kept as it came and joined when read, so an image with many rows is never rewritten.
        earlier = database.execute("SELECT number FROM samples WHERE key = ?", (key,)).fetchone()
        database.execute("INSERT INTO notes VALUES (?, ?)", (earlier[0] if earlier else number, text))
        if earlier:
            return False
        path = str(record.image.absolute()) if isinstance(record.image, Path) else None
        row = (number, key, stable_hash(key), json.dumps(path), None)
        database.execute("INSERT INTO samples VALUES (?, ?, ?, ?, ?)", row)
        if path is None:
            database.execute("INSERT INTO contents VALUES (?, ?)", (number, record.image))
        return True

    def _sample(
        self, database: sqlite3.Connection, number: int, key: str, path: str, problem: str | None, image: bytes
    ) -> Sample | BadSample:
        if problem:
            return BadSample(*json.loads(problem))
        key, path = json.loads(key), json.loads(path)
        if isinstance(first := image if path is None else _read_image(path), BadSample):
            return first
        texts = database.execute("SELECT notes FROM notes WHERE sample = ? ORDER BY rowid", (number,))
        rows = [Notes.from_json(text) for (text,) in texts]
        if isinstance(second := _read_image(rows[0].second) if rows[0].second else None, BadSample):
            return second
        try:
            sample = merge(key, first, rows, self.classes)
        except UnusableSample as error:
            return BadSample(self.locate(0, key), error.cause, error.detail)
        return sample if second is None else replace(sample, second=Sample("", second))


def _read_image(path: str) -> bytes | BadSample:
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            return BadSample(path, "too large", f"the limit is {MAX_FILE_BYTES:,} bytes")
        return Path(path).read_bytes()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return BadSample(path, "missing image")
    except OSError as error:
        return BadSample(path, "unreadable image", str(error.strerror))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker only borrows it.
        shutil.rmtree(folder, ignore_errors=True)


def _content_mark(image: Path | bytes) -> object:
    """Of a file, its size and its end: reading it all would take as long as an epoch."""
    if isinstance(image, bytes):
        return zlib.crc32(image)
    if os.path.isfile(image):
        with suppress(OSError), image.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 512))
            return size, zlib.crc32(file.read())
    return None
