"""Shows a fused model a whole collection, each sample once, however many ranks share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from data_pipelines.errors import UnusableSample
from data_pipelines.pictures import Picture, PictureMaker
from data_pipelines.progress import track
from data_pipelines.sample import BadSample, Collection, Field
from data_pipelines.survey import Seen
from data_pipelines.workers import map_in_workers
from vlp import ranks
from vlp.evaluation.sharing import counts_of, from_all_ranks, own_runs
from vlp.reader import Reader

T = TypeVar("T")


@dataclass(frozen=True)
class Examiner:
    reader: Reader
    workers: int

    def judged(
        self, collection: Collection, needs: Field, judge: Callable[[list[Seen], list[Picture]], Sequence[T]]
    ) -> tuple[list[Seen], list[T], dict[str, Any]]:
        """The usable samples in stored order, a verdict for each, and the protocol's counts.

        `judge` takes a few samples with their pictures, which for statements are two to a sample.
        """
        own = own_runs(collection, length=16)
        read = map_in_workers(partial(_read_run, collection, needs, self.reader.maker), own, self.workers)
        seen, verdicts, skipped = list[Seen](), list[T](), list[BadSample]()
        for usable, pictures, bad in track(read, "Reading", len(own), ranks.is_first()):
            seen += usable
            verdicts += judge(usable, pictures) if usable else ()
            skipped += bad
        seen = from_all_ranks(seen)
        return seen, from_all_ranks(verdicts), counts_of(collection, len(seen), from_all_ranks(skipped))


def _read_run(
    collection: Collection, needs: Field, maker: PictureMaker, run: tuple[int, int, int]
) -> tuple[list[Seen], list[Picture], list[BadSample]]:
    seen, pictures, bad = [], [], []
    for position, entry in enumerate(collection.read(*run), run[1]):
        if isinstance(entry, BadSample):
            bad.append(entry)
            continue
        try:
            entry.require(needs)
            pictures += [maker.of_sample(one) for one in (entry, needs == "statements" and entry.second) if one]
            seen.append(Seen(entry.without_files(), (run[0], position)))
        except UnusableSample as error:
            bad.append(BadSample(collection.locate(run[0], entry.key), error.cause, error.detail))
    return seen, pictures, bad
