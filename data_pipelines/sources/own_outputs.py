"""Recognises vlp's outputs, which may lie inside a data folder but are never part of the data."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from data_pipelines.files import PACK_LOCK_NAME
from data_pipelines.images.decoding import IMAGE_EXTENSIONS
from data_pipelines.shards.manifest import MANIFEST_NAME

# A run's models are known by their contents, since `model` and `best` may also be classes beside it.
_RUN_ENTRIES = frozenset({"recipe.yaml", "metrics.jsonl", "report.html", "checkpoints", "tensorboard", "wandb"})
_MODEL_FILES = (
    "vlp.json",
    "model.safetensors",
    "open_clip_model.safetensors",
    "image_model.onnx",
    "model.onnx",
    "nlvr2.onnx",
    "caption_encoder.onnx",
)
_MARKED_SUFFIXES = (".jpg", ".jpeg", ".png", ".html")
_MARK = re.compile(
    rb'(\xff\xd8|\x89PNG).{0,300}, drawn by vlp|<!doctype html><meta name="generator" content="vlp ', re.DOTALL
)


def run_entries(names: Collection[str]) -> frozenset[str]:
    """Of a folder with these entries, the names that a run writes there. Any others are the user's."""
    is_run = "recipe.yaml" in names and (".lock" in names or "checkpoints" in names)
    return _RUN_ENTRIES if is_run else frozenset()


def is_vlp_folder(folder: Path) -> bool:
    """Packed shards, or a saved or exported model."""
    if not any(os.path.exists(folder / name) for name in (PACK_LOCK_NAME, *_MODEL_FILES)):
        return False
    if os.path.exists(folder / MANIFEST_NAME):
        return True
    # Weights that were dropped into a class folder, or the lock of a pack that failed there, must not hide the class.
    return not any(path.suffix[1:].lower() in IMAGE_EXTENSIONS and not is_vlp_file(path) for path in folder.iterdir())


def is_vlp_file(path: Path) -> bool:
    """A contact sheet, a picture of boxes, a report or a file of embeddings."""
    name = path.name.lower()
    if name.endswith(".parquet"):
        return _holds_embeddings(path)
    if name.endswith(_MARKED_SUFFIXES) and os.path.isfile(path):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            return bool(_MARK.match(file.read(512)))
    return False


def _holds_embeddings(path: Path) -> bool:
    import pyarrow.parquet

    try:
        schema = pyarrow.parquet.read_schema(path)
    except (pyarrow.ArrowException, OSError, ValueError):
        return False
    return b"vlp" in (schema.metadata or {}) and "embedding" in schema.names
