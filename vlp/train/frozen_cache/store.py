"""A key-value store on disk that any number of processes share with no lock, and that survives a kill.

Each writer appends to two files of its own: the values, and an index whose entries follow their values. So a kill
leaves at most a value with no entry, or part of an entry, and both are ignored. A checksum finds any other damage.
"""

import os
import resource
import struct
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from data_pipelines.hashing import KEY_BYTES

_ENTRY = struct.Struct(f"<{KEY_BYTES}sQII")  # The key, then the value's offset, length and CRC-32.
_INDEX, _VALUES = ".index", ".values"


class Store(Protocol):
    """Values by key."""

    def get(self, key: bytes, /) -> bytes | None: ...

    def update(self, values: Mapping[bytes, bytes], /) -> None: ...


class DiskStore:
    """The values in one folder. It sees what other processes add to it, on this machine or on a shared disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[bytes, tuple[int, int, int, int]] = {}
        """By key: the file descriptor, offset, length and checksum."""
        self._files: dict[str, tuple[int, int]] = {}
        """By writer: the descriptor of its values, and the bytes of its index that have been read."""
        self._own = folder / uuid.uuid4().hex
        self._read_new_entries()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A loader process that is spawned, not forked, lacks this one's open files."""
        return DiskStore, (self.folder,)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, bytes) and self.get(key) is not None

    def get(self, key: bytes, /) -> bytes | None:
        """None if the value is missing or damaged."""
        if (value := self._read(key)) is None:
            self._read_new_entries()
            return self._read(key)
        return value

    def update(self, values: Mapping[bytes, bytes], /) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        entries = []
        with self._own.with_suffix(_VALUES).open("ab") as file:
            for key, value in values.items():
                entries.append(_ENTRY.pack(key, file.tell(), len(value), zlib.crc32(value)))
                file.write(value)
        with self._own.with_suffix(_INDEX).open("ab") as file:
            file.write(b"".join(entries))

    def close(self) -> None:
        for descriptor, _ in self._files.values():
            os.close(descriptor)
        self._places, self._files = {}, {}

    def _read(self, key: bytes) -> bytes | None:
        if key not in self._places:
            return None
        descriptor, offset, length, checksum = self._places[key]
        value = os.pread(descriptor, length, offset)
        return value if len(value) == length and zlib.crc32(value) == checksum else None

    def _read_new_entries(self) -> None:
        for index in self.folder.glob(f"*{_INDEX}"):
            with suppress(FileNotFoundError):  # The cache may be deleted at any time.
                if index.name not in self._files:
                    self._files[index.name] = _kept_open(index.with_suffix(_VALUES)), 0
                descriptor, start = self._files[index.name]
                if (length := (index.stat().st_size - start) // _ENTRY.size * _ENTRY.size) > 0:
                    with index.open("rb") as file:
                        file.seek(start)
                        for key, offset, size, checksum in _ENTRY.iter_unpack(file.read(length)):
                            self._places[key] = descriptor, offset, size, checksum
                    self._files[index.name] = descriptor, start + length


def _kept_open(path: Path) -> int:
    """Every rank of every launch can leave a file, so their number can pass the usual limit on open files."""
    descriptor = os.open(path, os.O_RDONLY)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * descriptor:
        with suppress(ValueError, OSError):
            raised = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return descriptor
