"""The samples of global step n, and their augmentation, as a function of (data, seed, batch size, n) alone."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from random import Random
from typing import TypeVar

import numpy as np

from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.hashing import random_integers, stable_hash
from data_pipelines.sample import BadBox, BadSample, Dataset, Sample
from data_pipelines.shards.shard_files import ShardFiles, files_of
from data_pipelines.streaming.lane_order import LaneOrder, lane_edges
from data_pipelines.streaming.order import FullOrder, Integers, Order, OrderName, Places, samples_per_source
from data_pipelines.streaming.window_order import WindowOrder, run_length

T = TypeVar("T")
_Run = tuple[int, int, int]
_SAMPLES_IN_A_GROUP = 32

_MAX_REPLACEMENTS = 200


def suitable_order(datasets: Sequence[Dataset]) -> OrderName:
    """What `data.order=auto` comes to."""
    return "full" if all(files.is_random_access for files in filter(None, map(files_of, datasets))) else "lanes"


class Stream:
    """The deterministic, resumable stream of global batches, mixed from weighted data sets."""

    def __init__(
        self,
        sources: Sequence[tuple[Dataset, float]],
        seed: int,
        batch_size: int,
        order: OrderName = "full",
        generated_captions: float = 0.0,
    ) -> None:
        """`sources` pairs each data set with its weight: its fraction of every batch, relative to the others.

        `generated_captions` is the probability that a sample's generated captions take the place of its own.
        """
        self._generated_captions = generated_captions
        self.datasets = [dataset for dataset, _ in sources]
        self.batch_size, self.order, self._seed = batch_size, order, seed
        self._weights = [weight for _, weight in sources]
        self._slot_counts = slots_per_source(self._weights, batch_size)
        self.orders = [self._order_of(source) for source in range(len(sources))]

    def read(self, step: int, slots: range, prepare: Callable[[Sample, Random], T]) -> tuple[list[T], list[BadSample]]:
        """What `prepare` makes of the samples in some slots of a step's global batch. Steps count from 1.

        A sample that is damaged, or on which `prepare` raises `UnusableSample`, is reported and replaced in its own
        slot, so the order never shifts.
        """
        sources, positions = self._lay_out(step, slots)
        bad = list[BadSample]()
        entries = {
            source: self.entries(source, self.orders[source].places(positions[sources == source]), bad)
            for source in np.unique(sources).tolist()
        }
        prepared = [
            self._prepare_or_replace(source, position, *next(entries[source]), prepare, bad)
            for source, position in zip(sources.tolist(), positions.tolist(), strict=True)
        ]
        return prepared, bad

    def places(self, source: int, step: int, slots: range) -> Places:
        """Where a source's samples in these slots are stored."""
        sources, positions = self._lay_out(step, slots)
        return self.orders[source].places(positions[sources == source])

    def fetched_whole(self) -> dict[int, ShardFiles]:
        """The sources whose shards are copied to the cache before they are read, by their number."""
        shards = enumerate(map(files_of, self.datasets))
        return {source: files for source, files in shards if files and files.needs_copies and self.order == "lanes"}

    def _order_of(self, source: int) -> Order:
        dataset, seed = self.datasets[source], stable_hash(self._seed, source)
        if self.order == "windows":
            return WindowOrder(dataset.counts, seed, run_length(self.batch_size) if dataset.reads_in_runs else 1)
        if self.order == "lanes" and dataset.reads_in_runs:
            return LaneOrder(dataset.counts, seed, self._slot_counts[source])
        return FullOrder(dataset.counts, seed)

    def _lay_out(self, step: int, slots: range) -> tuple[Integers, Integers]:
        """The source of each slot, and its position in that source's order."""
        before, after = (np.array(samples_per_source(self._weights, n * self.batch_size)) for n in (step - 1, step))
        sources = np.repeat(np.arange(len(before)), after - before)
        positions = np.concatenate([np.arange(*ends) for ends in zip(before, after, strict=True)])
        filling = np.arange(self.batch_size)
        if self.order != "windows":
            # Each source is spread evenly over the batch, lane by lane. Then the slots of each lane are permuted.
            slot_counts = np.array(self._slot_counts)[sources]
            spread = np.argsort((positions % slot_counts + 0.5) / slot_counts, kind="stable")
            edges = lane_edges(max(order.lanes for order in self.orders), self.batch_size)
            draws = random_integers(self.batch_size, self._seed, step, "slots")
            filling = spread[np.lexsort((draws, edges.searchsorted(filling, side="right")))]
        chosen = filling[slots.start : slots.stop]
        return sources[chosen], positions[chosen]

    def entries(self, source: int, places: Places, bad: list[BadSample]) -> Iterator[tuple[int, Sample | BadSample]]:
        """Adds to `bad` a shard that holds more than its stated count, when its last counted sample is read."""
        dataset, files = self.datasets[source], files_of(self.datasets[source])
        threads = dataset.reads_at_once
        if copied := self.fetched_whole().get(source):
            copied.fetch(np.unique(places.parts).tolist())
            threads = 1
        runs = _runs(places)
        with ThreadPoolExecutor(threads) as pool:
            map_runs = pool.map if threads > 1 else _map_in_groups
            for (part, _, stop), entries in zip(runs, map_runs(lambda run: dataset.read(*run), runs), strict=True):
                if files and stop == dataset.counts[part]:
                    bad += files.uncounted_samples(part)
                yield from ((part, entry) for entry in entries)

    def _prepare_or_replace(
        self,
        source: int,
        position: int,
        part: int,
        entry: Sample | BadSample,
        prepare: Callable[[Sample, Random], T],
        bad: list[BadSample],
    ) -> T:
        dataset = self.datasets[source]
        random = Random(stable_hash(self._seed, source, position))
        first = None
        for attempt in range(_MAX_REPLACEMENTS):
            if isinstance(entry, Sample):
                try:
                    return prepare(self._with_drawn_captions(entry, source, position), random)
                except UnusableSample as error:
                    entry = BadSample.of(dataset.locate(part, entry.key), error)
            first = first or entry
            # A bad replacement is counted when its own turn comes. A bad box was reported with the listing.
            if attempt == 0 and not isinstance(entry, BadBox):
                bad.append(entry)
            substitute = self.orders[source].substitute(position, attempt, random.random())
            part, entry = next(self.entries(source, substitute, []))
        raise InputError(f"{dataset.name}: {_MAX_REPLACEMENTS} samples in a row were unusable. First: {first}")

    def _with_drawn_captions(self, sample: Sample, source: int, position: int) -> Sample:
        if not (self._generated_captions and sample.generated_captions):
            return sample
        # A generator of its own, so that the probability changes nothing but the captions.
        draw = Random(stable_hash(self._seed, source, position, "generated captions")).random()
        return sample.with_generated_captions() if draw < self._generated_captions or not sample.captions else sample


def slots_per_source(weights: Sequence[float], batch_size: int) -> list[int]:
    """The usual number of each source's samples in a batch, and at least 1."""
    return [max(1, round(batch_size * weight / sum(weights))) for weight in weights]


def _map_in_groups(read: Callable[[_Run], T], runs: Sequence[_Run]) -> Iterator[T]:
    """`map` that reads a group of samples ahead. Alternating reads with decoding would keep the CPU's caches cold."""
    group, samples = list[T](), 0
    for run in runs:
        group.append(read(run))
        samples += run[2] - run[1]
        if samples >= _SAMPLES_IN_A_GROUP:
            yield from group
            group, samples = [], 0
    yield from group


def _runs(places: Places) -> list[_Run]:
    """(part, start, stop) for each stretch of stored neighbours, which one read can fetch."""
    breaks = np.flatnonzero((np.diff(places.parts) != 0) | (np.diff(places.offsets) != 1)) + 1
    parts, offsets = places.parts.tolist(), places.offsets.tolist()
    return [(parts[a], offsets[a], offsets[b - 1] + 1) for a, b in pairwise([0, *breaks.tolist(), len(parts)])]
