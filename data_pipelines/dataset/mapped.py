"""The base class of data sets that transform another's samples and keep their positions."""

from collections.abc import Iterator
from itertools import accumulate

from data_pipelines.sample import BadSample, Dataset, Sample, bad_boxes_of
from data_pipelines.shards.shard_files import files_of


class MappedDataset:
    """A view of another data set that passes each sample through `_map`."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.name = dataset.name
        self.counts = dataset.counts
        self.classes = dataset.classes
        self.reads_in_runs, self.reads_at_once = dataset.reads_in_runs, dataset.reads_at_once
        self.files = files_of(dataset)
        self.bad_boxes = bad_boxes_of(dataset)
        self.fingerprint = dataset.fingerprint
        self._part_starts = [0, *accumulate(self.counts)]
        """The place in stored order at which each part starts, and then the total."""

    @property
    def unmapped(self) -> Dataset:
        """The data set under every view."""
        return self._dataset.unmapped if isinstance(self._dataset, MappedDataset) else self._dataset

    def read(self, part: int, start: int, stop: int) -> list[Sample | BadSample]:
        entries = enumerate(self._dataset.read(part, start, stop), self._part_starts[part] + start)
        return [self._map(entry, part, place) if isinstance(entry, Sample) else entry for place, entry in entries]

    def shuffled(self) -> Iterator[tuple[int, int]]:
        return self._dataset.shuffled()

    def locate(self, part: int, key: str) -> str:
        return self._dataset.locate(part, key)

    def _map(self, sample: Sample, part: int, place: int) -> Sample | BadSample:
        """`place` is in the stored order of the whole data set."""
        raise NotImplementedError
