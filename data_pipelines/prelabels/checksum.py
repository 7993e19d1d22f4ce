"""Tells pre-labels as vlp wrote them from those that somebody has corrected since, which must never be replaced.

An output holds a checksum of itself. It is computed with `BLANK` in its own place.
"""

import hashlib
import os
import re
from pathlib import Path

from data_pipelines.outputs import FileKind, FolderKind

BLANK = "vlp-checksum-" + "0" * 16
"""A writer puts this near the start of its file."""
_CHECKSUM = re.compile(rb"vlp-checksum-[0-9a-f]{16}")
_OPENING_BYTES = 1 << 10


def fill_checksum(file: Path, folder: Path | None = None) -> None:
    """Replaces the file's `BLANK`. The checksum also covers the other files of `folder`."""
    checksum = _checksum(file, folder)
    with file.open("r+b") as opened:
        opened.seek(opened.read(_OPENING_BYTES).index(BLANK.encode()))
        opened.write(checksum)


def unedited_file(name: str) -> FileKind:
    return FileKind(name, _is_unedited)


def unedited_folder(name: str, marked_file: str) -> FolderKind:
    return FolderKind(name, lambda folder: _is_unedited(folder / marked_file, folder), pattern="(?s).+")


def _is_unedited(file: Path, folder: Path | None = None) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        stored = _CHECKSUM.search(opened.read(_OPENING_BYTES))
    return stored is not None and stored[0] == _checksum(file, folder)


def _checksum(file: Path, folder: Path | None) -> bytes:
    with file.open("rb") as opened:
        digest = hashlib.sha256(_CHECKSUM.sub(BLANK.encode(), opened.read(_OPENING_BYTES), count=1))
        hashlib.file_digest(opened, lambda: digest)
    if folder:
        for other in sorted(set(folder.rglob("*")) - {file}):
            digest.update(os.fsencode(other.relative_to(folder).as_posix()) + b"\0")
            if other.is_file():
                with other.open("rb") as opened:
                    hashlib.file_digest(opened, lambda: digest)
    return f"vlp-checksum-{digest.hexdigest()[:16]}".encode()
