"""Tells the annotation tools' formats by the start of a file."""

import re
from pathlib import Path

from data_pipelines.sources.folders.tree import opening

# The format, its files' suffixes, and patterns that the start of such a file matches.
_SIGNATURES = [
    ("cvat", (".xml",), [rb"<annotations[\s>]", rb"<(image|track|meta)[\s>]"]),
    ("voc", (".xml",), [rb"<annotation[\s>]", rb"<(bndbox|size|filename)>"]),
    ("labelme", (".json",), [rb'"shapes"\s*:', rb'"(imagePath|imageData|shape_type)"\s*:']),
    ("label-studio", (".json", ".jsonl"), [rb'"(annotations|completions|predictions)"\s*:', rb'"from_name"\s*:']),
    ("label-studio", (".json", ".jsonl"), [rb'"(rectangle|polygon|ellipse)labels"\s*:']),
]


def format_of(path: Path) -> str | None:
    """As `--format` names it."""
    signatures = [(name, patterns) for name, suffixes, patterns in _SIGNATURES if path.suffix.lower() in suffixes]
    start = opening(path) if signatures else b""
    return next((name for name, patterns in signatures if all(re.search(p, start) for p in patterns)), None)
