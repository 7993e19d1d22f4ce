"""Image-to-text and text-to-image recall at k. An image is a hit if any one of its captions is in the top k."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.sample import Dataset, Sample
from vlp.evaluation import chance
from vlp.evaluation.evaluators.embedding import EmbeddingEvaluator
from vlp.evaluation.intervals import Estimate, proportion
from vlp.evaluation.ranking import best_ranks
from vlp.evaluation.result import MISTAKES_SHOWN, Mistake, Result

_RECALL_AT = (1, 5, 10)


def captions_of(sample: Sample, caption_on_each_line: bool) -> Sequence[str]:
    return [line for text in sample.captions for line in text.splitlines()] if caption_on_each_line else sample.captions


class Gallery(NamedTuple):
    """N images and their T captions."""

    scanned: list[ScannedSample]
    texts: list[str]
    owners: Tensor
    """(T,), each text's image."""

    @staticmethod
    def of(scanned: list[ScannedSample], caption_on_each_line: bool) -> "Gallery":
        captions = [captions_of(item.sample, caption_on_each_line) for item in scanned]
        owners = torch.repeat_interleave(torch.tensor([len(texts) for texts in captions]))
        return Gallery(scanned, [text for texts in captions for text in texts], owners)

    def result(self, to_image: Tensor, to_text: Tensor, protocol: dict[str, Any]) -> Result:
        """From the (T,) and (N,) ranks of the right answers."""
        worst = [number for number in to_image.argsort(descending=True)[:MISTAKES_SHOWN].tolist() if to_image[number]]
        mistakes = [
            Mistake(self.scanned[self.owners[n]].place, f"Ranked {to_image[n] + 1:,} for: {self.texts[n]}")
            for n in worst
        ]
        protocol = {**protocol, "captions": len(self.texts)}
        return Result(recalls(to_image, to_text, self.owners), protocol, mistakes, chance=self._chance())

    def _chance(self) -> dict[str, float]:
        captions_per_image = self.owners.bincount(minlength=len(self.scanned)).tolist()
        return {
            **{f"text_to_image_r{k}": chance.recall_at(k, len(self.scanned)) for k in _RECALL_AT},
            **{f"image_to_text_r{k}": chance.recall_at(k, len(self.texts), captions_per_image) for k in _RECALL_AT},
        }


def evaluate(evaluator: EmbeddingEvaluator, dataset: Dataset, caption_on_each_line: bool) -> Result:
    embedded = evaluator.images(dataset, "captions")
    gallery = Gallery.of(embedded.scanned, caption_on_each_line)
    to_image, to_text = both_ranks(embedded.images, evaluator.texts(gallery.texts), gallery.owners, embedded.device)
    return gallery.result(to_image, to_text, embedded.counts)


def both_ranks(images: Tensor, texts: Tensor, owners: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """From (N, D) and (T, D) vectors: the (T,) rank of each text's image, and the (N,) of each image's best text."""
    numbers = torch.arange(len(images))
    return best_ranks(texts, owners, images, numbers, device), best_ranks(images, numbers, texts, owners, device)


def recalls(to_image: Tensor, to_text: Tensor, owners: Tensor) -> dict[str, Estimate]:
    """R@1, R@5 and R@10, from the ranks that `both_ranks` gives and each text's (T,) image."""
    return {
        **{f"text_to_image_r{k}": proportion(to_image < k, owners) for k in _RECALL_AT},
        **{f"image_to_text_r{k}": proportion(to_text < k) for k in _RECALL_AT},
    }
