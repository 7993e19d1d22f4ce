"""The file that `vlp pack` leaves beside its shards, so that a run starts without opening any of them."""

from typing import NamedTuple

from data_pipelines.errors import InputError
from data_pipelines.files import parse_versioned_json, versioned_json

MANIFEST_NAME = "vlp-shards.json"
_FORMAT, _VERSION = "vlp-shards", 1


class ShardEntry(NamedTuple):
    name: str
    samples: int
    size: int
    checksum: int
    """CRC-32 of the file."""


class Manifest(NamedTuple):
    shards: list[ShardEntry]
    classes: list[str]
    source: int = 0
    """A hash of what was packed and how, to tell a repeated `pack` from one of other data."""

    def to_json(self) -> str:
        return versioned_json(
            _FORMAT, _VERSION, {**self._asdict(), "shards": [shard._asdict() for shard in self.shards]}
        )

    @staticmethod
    def from_json(data: bytes, where: object) -> "Manifest":
        content = parse_versioned_json(data, where, _FORMAT, _VERSION)
        try:
            shards = [
                ShardEntry(str(shard["name"]), int(shard["samples"]), int(shard["size"]), int(shard["checksum"]))
                for shard in content["shards"]
            ]
            return Manifest(shards, [str(name) for name in content["classes"]], int(content["source"]))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{where} is damaged: {error!r}") from error
