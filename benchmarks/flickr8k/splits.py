"""Flickr8k's standard splits, or their first photos, as CSV files."""

import csv
from collections import defaultdict
from pathlib import Path


def captions_of(source: Path, split: str, count: int | None = None):
    """Each photo's path and five captions. `source` holds Flicker8k_Dataset/ and Flickr8k_text/."""
    captions = defaultdict(list)
    for line in (source / "Flickr8k_text/Flickr8k.token.txt").read_text().splitlines():
        name, _, caption = line.partition("\t")
        captions[name.partition("#")[0]].append(caption)
    names = (source / f"Flickr8k_text/Flickr_8k.{split}Images.txt").read_text().split()[:count]
    return {(source / "Flicker8k_Dataset" / name).absolute(): captions[name] for name in names}


def as_csv(path: Path, captions):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        rows = ((photo, caption) for photo, texts in captions.items() for caption in texts)
        csv.writer(file).writerows([("image", "caption"), *rows])
    return str(path)
