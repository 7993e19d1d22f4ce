"""Embeds a data set, each sample once, however many ranks share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from data_pipelines.dataset.scan import ScannedSample, scan
from data_pipelines.dataset.wordnet import with_wordnet_names
from data_pipelines.progress import track, track_runs
from data_pipelines.sample import Dataset, Field, Sample
from vlp import ranks
from vlp.evaluation.sharing import counts_of, from_all_ranks, local_runs
from vlp.modeling.abilities import EmbedsImages, EmbedsTexts, PredictsClasses, require


@dataclass(frozen=True)
class EmbeddedDataset:
    """The image embeddings of a data set's N usable samples."""

    scanned: list[ScannedSample]
    """In stored order."""
    images: Tensor
    """(N, D)"""
    counts: dict[str, Any]
    """For the protocol."""
    device: torch.device
    """The model's, on which the vectors are to be compared."""

    @property
    def samples(self) -> list[Sample]:
        return [item.sample for item in self.scanned]


@dataclass(frozen=True)
class EmbeddingEvaluator:
    """Embeds a data set's images, texts and classes, with the work shared among the ranks."""

    predictor: EmbedsImages
    workers: int
    classifier: PredictsClasses | None = None
    """With it, an image's vector is its logits, and a class's vector is one-hot."""

    def images(
        self, dataset: Dataset, needs: Field, preprocess: Callable[[Image.Image], Tensor] | None = None
    ) -> EmbeddedDataset:
        """Skips the samples that lack the field `needs`. `preprocess` replaces the model's."""
        runs = local_runs(dataset, length=64)
        scanned_runs = scan(dataset, runs, needs, self.workers, preprocess or self.predictor.module.preprocess)
        embed = self.classifier.logits if self.classifier else self.predictor.embed_pixels
        scanned, vectors, skipped = [], [], []
        for run in track_runs(scanned_runs, "Embedding images", runs, ranks.is_first()):
            scanned += run.seen
            skipped += run.bad
            if run.seen:
                vectors.append(embed(run.pixels))
        scanned = from_all_ranks(scanned)
        counts = counts_of(dataset, len(scanned), from_all_ranks(skipped))
        return EmbeddedDataset(scanned, ranks.gather_rows(vectors), counts, self.predictor.device)

    def texts(self, texts: Sequence[str]) -> Tensor:
        """(N, D). Equal texts get exactly equal vectors, so their ties do not depend on rounding or on the ranks."""
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        local_texts = self._local_part(list(numbers))
        vectors = require(self.predictor, EmbedsTexts).embed_texts(
            track(local_texts, "Embedding texts", len(local_texts), ranks.is_first())
        )
        return ranks.gather_rows([vectors])[[numbers[text] for text in texts]]

    def classes(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(classes, D): each name's embedding, averaged over the prompt templates."""
        if self.classifier:
            return torch.eye(len(self.classifier.classes))[logit_columns(self.classifier, names)]
        distinct = list(dict.fromkeys(names))
        local_names = self._local_part(distinct)
        embedder = require(self.predictor, EmbedsTexts)
        vectors = embedder.embed_labels(local_names, templates) if local_names else embedder.embed_texts([])
        return ranks.gather_rows([vectors])[[distinct.index(name) for name in names]]

    @staticmethod
    def _local_part(texts: list[str]) -> list[str]:
        return [texts[index] for index in ranks.local_range(len(texts))]


def logit_columns(classifier: PredictsClasses, names: Sequence[str]) -> list[int]:
    """Each name's column in the logits. A stored model may know by WordNet id what the data now gives by name."""
    known = classifier.classes
    if (in_words := with_wordnet_names(known)) == list(names):
        return list(range(len(known)))
    return classifier.columns([known[in_words.index(name)] if name in in_words else name for name in names])
