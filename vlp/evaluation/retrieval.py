"""Retrieval both ways. An image is a hit if any one of its captions is in the top k."""

from itertools import islice

import torch
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.sample import Collection, Sample, label_captions, stored_entries
from vlp.evaluation.embedding import Embedder
from vlp.evaluation.intervals import Estimate, share
from vlp.evaluation.ranking import best_ranks
from vlp.evaluation.result import MISTAKES_SHOWN, Mistake, Result


def require_own_captions(collection: Collection) -> None:
    """Captions made from labels tie within each class, so that any model would score 0."""
    samples = [
        entry for entry in islice(stored_entries(collection), 64) if isinstance(entry, Sample) and entry.captions
    ]
    if samples and all(one.captions == label_captions(one.label, one.labels, collection.classes) for one in samples):
        raise InputError(f"{collection.name} has labels but no captions. Its task is classification, not retrieval.")


def evaluate(embedder: Embedder, collection: Collection, caption_on_each_line: bool) -> Result:
    embedded = embedder.images(collection, "captions")
    captions = [
        [line for text in sample.captions for line in text.splitlines()] if caption_on_each_line else sample.captions
        for sample in embedded.samples
    ]
    texts = [text for own in captions for text in own]
    owners = torch.arange(len(captions)).repeat_interleave(torch.tensor([len(own) for own in captions]))
    estimates, places = score(embedded.images, embedder.texts(texts), owners)
    worst = [number for number in places.argsort(descending=True)[:MISTAKES_SHOWN].tolist() if places[number]]
    mistakes = [Mistake(embedded.seen[owners[n]].place, f"Ranked {places[n] + 1:,} for: {texts[n]}") for n in worst]
    return Result(estimates, {**embedded.counts(), "captions": len(texts)}, mistakes)


def score(images: Tensor, texts: Tensor, owners: Tensor) -> tuple[dict[str, Estimate], Tensor]:
    """From (N, D) and (T, D) vectors and each text's image. Also gives the (T,) rank of that image for each text."""
    numbers = torch.arange(len(images))
    to_image, to_text = best_ranks(texts, owners, images, numbers), best_ranks(images, numbers, texts, owners)
    return {
        **{f"text_to_image_r{k}": share(to_image < k, owners) for k in (1, 5, 10)},
        **{f"image_to_text_r{k}": share(to_text < k) for k in (1, 5, 10)},
    }, to_image
