"""One pass over a collection that decodes every image, for `inspect`, `filter` and evaluation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from data_pipelines.boxes import check_boxes
from data_pipelines.errors import UnusableSample
from data_pipelines.hashing import content_hash, stable_hash
from data_pipelines.images import as_viewed, open_image, upright_size
from data_pipelines.sample import BadSample, Collection, Field, Sample
from data_pipelines.workers import map_in_workers

Need = Field | Literal["its main field"]


class Seen(NamedTuple):
    sample: Sample
    """Without its image file."""
    place: tuple[int, int]
    """(part, position)"""
    size: tuple[int, int] = (0, 0)
    """(width, height), if the image was opened."""
    image_hash: int = 0


class Surveyed(NamedTuple):
    entries: list[Seen | BadSample]
    pixels: Tensor
    """(n, H, W, 3) uint8 for the n entries that are `Seen`, if there is a `preprocess`."""

    @property
    def seen(self) -> list[Seen]:
        return [entry for entry in self.entries if isinstance(entry, Seen)]

    @property
    def bad(self) -> list[BadSample]:
        return [entry for entry in self.entries if isinstance(entry, BadSample)]


def survey(
    collection: Collection,
    runs: Sequence[tuple[int, int, int]],
    needs: Need | None,
    workers: int,
    preprocess: Callable[[Image.Image], Tensor] | None = None,
) -> Iterator[Surveyed]:
    """A result for each (part, start, stop) run, in order."""
    return map_in_workers(partial(_survey_run, collection, needs, preprocess), runs, workers)


def _survey_run(
    collection: Collection,
    needs: Need | None,
    preprocess: Callable[[Image.Image], Tensor] | None,
    run: tuple[int, int, int],
) -> Surveyed:
    entries, pixels = list[Seen | BadSample](), []
    for position, entry in enumerate(collection.read(*run), run[1]):
        if isinstance(entry, BadSample):
            entries.append(entry)
            continue
        try:
            field = entry.main_field if needs == "its main field" else needs
            if field:
                entry.require(field)
            image = open_image(entry.image)
            size = upright_size(image)
            if field == "boxes":
                check_boxes(entry, *size)
            if preprocess:
                pixels.append(preprocess(as_viewed(image)))
            else:
                as_viewed(image, scale=1 / 8)
            image_hash = content_hash(entry.image)
            if entry.second:  # A pair is as small as its smaller image, and recurs with other statements.
                size = min(size, upright_size(second := open_image(entry.second.image)), key=min)
                as_viewed(second, scale=1 / 8)
                image_hash = stable_hash(image_hash, content_hash(entry.second.image), entry.queries)
            entries.append(Seen(entry.without_files(), (run[0], position), size, image_hash))
        except UnusableSample as error:
            entries.append(BadSample(collection.locate(run[0], entry.key), error.cause, error.detail))
    return Surveyed(entries, torch.stack(pixels) if pixels else torch.empty(0))
