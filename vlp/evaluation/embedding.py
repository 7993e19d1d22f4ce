"""Embeds a whole collection, each sample once, however many ranks share the work."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.progress import track
from data_pipelines.sample import BadSample, Collection, Field, Sample, stored_runs
from data_pipelines.survey import survey
from vlp import ranks
from vlp.model import Model


@dataclass(frozen=True)
class Embedded:
    samples: list[Sample]
    """In stored order, without their image files."""
    images: Tensor
    """(N, D)"""
    skipped: list[BadSample]

    def counts(self) -> dict[str, object]:
        return {"images": len(self.samples), "skipped": dict(Counter(bad.cause for bad in self.skipped))}


def embed_collection(model: Model, collection: Collection, needs: Field, workers: int) -> Embedded:
    runs = list(stored_runs(collection))
    own = [runs[index] for index in ranks.own_share(len(runs))]
    surveyed = survey(collection, own, needs, workers, model._preprocess)
    samples, vectors, skipped = [], [], []
    for run in track(surveyed, "Embedding", len(own), ranks.is_first()):
        samples += [seen.sample for seen in run.seen]
        skipped += run.bad
        if run.seen:
            vectors.append(model._embed_pixels(run.pixels))
    everyone = ranks.collect((samples, vectors, skipped))
    samples, vectors, skipped = (list(chain.from_iterable(parts)) for parts in zip(*everyone, strict=True))
    if not samples:
        raise InputError(f"{collection.name} has no usable sample. The first of them: {skipped[0]}")
    return Embedded(samples, torch.cat(vectors), skipped)


def embed_texts(model: Model, texts: list[str]) -> Tensor:
    """(N, D)"""
    return torch.cat(ranks.collect(model.embed_texts(texts[index] for index in ranks.own_share(len(texts)))))
