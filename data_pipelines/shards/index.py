"""A shard's index: the byte offset at which each of its samples starts."""

import gzip
import struct
import zlib
from array import array
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_pipelines.errors import InputError
from data_pipelines.files import check_version
from data_pipelines.images import IMAGE_EXTENSIONS
from data_pipelines.shards.fields import first_members, is_data, split_name
from data_pipelines.shards.tar import BLOCK, DamagedTar, Member, members

INDEX_SUFFIX = ".idx"
_FORMAT, _VERSION = "vlp-index", 1
_HEADER = struct.Struct("<12sIQQ")  # Format name, version, samples, checksum.
_MAX_OFFSET = 1 << 43  # File systems refuse to seek much further.


class ShardIndex(NamedTuple):
    offsets: NDArray[np.int64]
    """(samples + 1,), into the uncompressed tar. In a cut shard, an empty last entry stands for what was lost."""
    checksum: int
    """CRC-32 of the members' names and sizes, and of the start of each that is not an image."""

    @property
    def samples(self) -> int:
        return len(self.offsets) - 1

    def to_bytes(self) -> bytes:
        return (
            _HEADER.pack(_FORMAT.encode(), _VERSION, self.samples, self.checksum) + self.offsets.astype("<i8").tobytes()
        )

    @staticmethod
    def from_bytes(data: bytes, where: object) -> "ShardIndex":
        name, version, samples, checksum = _HEADER.unpack_from(data.ljust(_HEADER.size))
        check_version({"format": name.rstrip(b"\0").decode("latin-1"), "version": version}, where, _FORMAT, _VERSION)
        if len(data) != _HEADER.size + 8 * (samples + 1):
            raise InputError(f"{where} is cut short. Delete it, and it will be made again.")
        offsets = np.frombuffer(data, "<i8", offset=_HEADER.size)
        if offsets[0] < 0 or offsets[-1] > _MAX_OFFSET or (offsets[1:] < offsets[:-1]).any() or (offsets % BLOCK).any():
            raise InputError(f"{where} is damaged. Delete it, and it will be made again.")
        return ShardIndex(offsets, checksum)


def is_gzipped(name: str) -> bool:
    return name.lower().endswith((".tgz", ".gz"))


def scan(shard: BinaryIO, gzipped: bool) -> ShardIndex:
    """One pass over the headers, seeking past the images."""
    tar = gzip.GzipFile(fileobj=shard) if gzipped else shard

    def read(offset: int, size: int) -> bytes:
        tar.seek(offset)
        return tar.read(size)

    starts, end, checksum, cut = array("q"), 0, 0, False

    def readable_members() -> Iterator[Member]:
        nonlocal checksum, cut
        try:
            for member in filter(is_data, members(read)):
                is_image = split_name(member.name)[2] in IMAGE_EXTENSIONS
                text = b"" if is_image else read(member.content, min(member.size, BLOCK))
                checksum = zlib.crc32(f"{member.name} {member.size} ".encode() + text, checksum)
                yield member
        except (DamagedTar, EOFError, zlib.error, gzip.BadGzipFile):
            cut = True

    for member, starts_sample in first_members(readable_members()):
        if starts_sample:
            starts.append(member.start)
        end = member.end
    if cut:  # The last sample may have lost members that would have followed, so it cannot be trusted either.
        starts = starts or array("q", [0])
        end = starts[-1]
    return ShardIndex(np.array([*starts, end], dtype=np.int64), checksum)
