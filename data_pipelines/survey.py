"""One pass over a collection that decodes every image, for `inspect`, `filter` and evaluation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor

from data_pipelines.boxes import check_boxes
from data_pipelines.errors import UnusableSample
from data_pipelines.hashing import content_hash, stable_hash
from data_pipelines.images import as_viewed, open_image, upright_size
from data_pipelines.sample import BadSample, Collection, Field, Sample
from data_pipelines.workers import map_in_workers

T = TypeVar("T")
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


def use_each(
    collection: Collection, run: tuple[int, int, int], use: Callable[[Sample, tuple[int, int]], T]
) -> list[T | BadSample]:
    """What `use` makes of each sample of a run, given its (part, position). It may raise `UnusableSample`."""
    part, start, stop = run
    results = list[T | BadSample]()
    for position, entry in enumerate(collection.read(part, start, stop), start):
        try:
            results.append(entry if isinstance(entry, BadSample) else use(entry, (part, position)))
        except UnusableSample as error:
            assert isinstance(entry, Sample)
            results.append(BadSample.of(collection.locate(part, entry.key), error))
    return results


def _survey_run(
    collection: Collection,
    needs: Need | None,
    preprocess: Callable[[Image.Image], Tensor] | None,
    run: tuple[int, int, int],
) -> Surveyed:
    pixels = list[Tensor]()

    def look(sample: Sample, place: tuple[int, int]) -> Seen:
        field = sample.main_field if needs == "its main field" else needs
        if field:
            sample.require(field)
        image = open_image(sample.image)
        size, image_hash = upright_size(image), content_hash(sample.image)
        if field == "boxes":
            check_boxes(sample, *size)
        image = as_viewed(image, scale=1 if preprocess else 1 / 8)
        if sample.second:  # A pair is as small as its smaller image, and recurs with other statements.
            second = open_image(sample.second.image)
            size = min(size, upright_size(second), key=min)
            as_viewed(second, scale=1 / 8)
            image_hash = stable_hash(image_hash, content_hash(sample.second.image), sample.queries)
        if preprocess:  # Last, so that a sample which fails leaves no pixels to be taken for the next one's.
            pixels.append(preprocess(image))
        return Seen(sample.without_files(), place, size, image_hash)

    entries = use_each(collection, run, look)
    return Surveyed(entries, torch.stack(pixels) if pixels else torch.empty(0))
