"""A collection in which every sample has another one's image: what a model scores there, it scores blind."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.hashing import permutation
from data_pipelines.sample import BadSample, Collection, Sample


class ShuffledImages:
    def __init__(self, collection: Collection, seed: str) -> None:
        self._collection = collection
        self.name, self.counts, self.classes = collection.name, collection.counts, collection.classes
        self.reads_in_runs, self.reads_at_once = collection.reads_in_runs, collection.reads_at_once
        self.fingerprint, self._firsts = collection.fingerprint, np.cumsum([0, *self.counts])
        if self._firsts[-1] < 2:
            raise InputError(f"{self.name} has only one sample, so there is no other image to give it.")
        circle = permutation(int(self._firsts[-1]), seed)
        self._lenders = np.roll(circle, 1)[circle.argsort()]

    def read(self, part: int, start: int, stop: int) -> list[Sample | BadSample]:
        entries = enumerate(self._collection.read(part, start, stop), int(self._firsts[part]) + start)
        return [self._lent(entry, place) if isinstance(entry, Sample) else entry for place, entry in entries]

    def shuffled(self) -> Iterator[tuple[int, int]]:
        return self._collection.shuffled()

    def locate(self, part: int, key: str) -> str:
        return self._collection.locate(part, key)

    def _lent(self, sample: Sample, place: int) -> Sample | BadSample:
        part = int(self._firsts.searchsorted(self._lenders[place], "right")) - 1
        position = int(self._lenders[place] - self._firsts[part])
        (lender,) = self._collection.read(part, position, position + 1)
        if isinstance(lender, BadSample):
            return lender
        return replace(sample, image=lender.image, regions=lender.regions, second=sample.second and lender.second)
