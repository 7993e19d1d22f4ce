"""Embeds a whole collection, each sample once, however many ranks share the work."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.images import decode
from data_pipelines.progress import track
from data_pipelines.sample import BadSample, Collection, Field, Sample, stored_runs
from data_pipelines.transforms import Preprocess
from data_pipelines.workers import map_in_workers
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
    read = partial(_read, collection, model._method.preprocess, needs)
    samples, vectors, skipped = [], [], []
    for usable, pixels, bad in track(map_in_workers(read, own, workers), "Embedding", len(own), ranks.is_first()):
        samples += usable
        skipped += bad
        if usable:
            vectors.append(model._embed_pixels(pixels))
    everyone = ranks.collect((samples, vectors, skipped))
    samples, vectors, skipped = (list(chain.from_iterable(parts)) for parts in zip(*everyone, strict=True))
    if not samples:
        raise InputError(f"{collection.name} has no usable sample. The first of them: {skipped[0]}")
    return Embedded(samples, torch.cat(vectors), skipped)


def embed_texts(model: Model, texts: list[str]) -> Tensor:
    """(N, D)"""
    return torch.cat(ranks.collect(model.embed_texts(texts[index] for index in ranks.own_share(len(texts)))))


def _read(
    collection: Collection, preprocess: Preprocess, needs: Field, run: tuple[int, int, int]
) -> tuple[list[Sample], Tensor, list[BadSample]]:
    usable, pixels, bad = [], [], []
    for entry in collection.read(*run):
        if isinstance(entry, BadSample):
            bad.append(entry)
            continue
        try:
            entry.require(needs)
            pixels.append(preprocess(decode(entry.image)))
            usable.append(replace(entry, image=b""))
        except UnusableSample as error:
            bad.append(BadSample(collection.locate(run[0], entry.key), error.cause, error.detail))
    return usable, torch.stack(pixels) if pixels else torch.empty(0), bad
