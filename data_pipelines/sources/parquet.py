"""Parquet tables, with images as file names or as bytes."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.sources.columns import Row, read_rows
from data_pipelines.sources.record import Options, Source


def read(path: Path, options: Options) -> Source:
    return read_files([path], options)


def read_files(paths: Sequence[Path], options: Options) -> Source:
    import pyarrow.parquet

    classes: dict[str, list[str]] = {}

    def rows() -> Iterator[Row]:
        for path in paths:
            try:
                with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                    classes.update(_class_names(file.schema_arrow))
                    listed = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
                    yield from ((f"{path}: row {number}", row) for number, row in enumerate(listed, start=1))
            except (pyarrow.ArrowException, OSError, UnicodeError) as error:
                raise InputError(f"{path} cannot be read as Parquet: {error}") from error

    return read_rows(paths[0], rows, options, classes)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` keeps them in the file's metadata."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kinds = {name: kind.get("feature", kind) for name, kind in features.items() if isinstance(kind, dict)}
    return {name: kind["names"] for name, kind in kinds.items() if "names" in kind}
