"""Asks a dual encoder for vectors, and compares those of images with those of labels."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.functional import normalize

from data_pipelines.batch import Tokens
from data_pipelines.input_batches import chunks
from data_pipelines.sample import fill_template
from vlp.methods.dual import DualEncoder
from vlp.predictions import Prediction, best_first, finite
from vlp.prompts import checked_labels, checked_texts
from vlp.viewer import Viewer

_TEXTS_AT_ONCE_ON_CPU, _TEXTS_AT_ONCE = 32, 512
_REMEMBERED_LABEL_SETS = 16
_NO_LABEL = "something"


class Comparer(Viewer):
    method: DualEncoder

    def __init__(self, method: DualEncoder, autocast: Callable[[], AbstractContextManager[object]]) -> None:
        super().__init__(method, autocast)
        self._label_sets: dict[tuple[tuple[str, ...], tuple[str, ...]], Tensor] = {}

    def embed_texts(self, texts: Iterable[str]) -> Tensor:
        size = _TEXTS_AT_ONCE_ON_CPU if self.device.type == "cpu" else _TEXTS_AT_ONCE
        return self.joined(map(self._embed_text_chunk, chunks(texts, size)))

    def embed_labels(self, labels: Sequence[str], templates: str | Sequence[str]) -> Tensor:
        """(labels, D): the mean of each label's prompts, made a unit vector again. The latest sets are remembered."""
        key = checked_labels(labels, templates)
        if (vectors := self._label_sets.pop(key, None)) is None:
            prompts = (self.embed_texts([fill_template(template, label) for label in key[0]]) for template in key[1])
            vectors = normalize(sum(prompts, torch.zeros(())), dim=1)
        self._label_sets = dict([*self._label_sets.items(), (key, vectors)][-_REMEMBERED_LABEL_SETS:])
        return vectors

    def own_similarities(self, pixels: Tensor, captions: Sequence[Sequence[str]]) -> list[float]:
        """The cosine of each caption in turn with its own image."""
        images = self.embed_pixels(pixels).repeat_interleave(torch.tensor([len(own) for own in captions]), dim=0)
        return (images * self.embed_texts(text for own in captions for text in own)).sum(1).tolist()

    @torch.no_grad()
    def ranked(
        self,
        images: Tensor,
        labels: Sequence[str],
        templates: str | Sequence[str],
        multi_label: bool,
        top_k: int | None,
    ) -> list[list[Prediction]]:
        """From (N, D) image vectors."""
        scaled = images * self.method.scale().cpu()
        logits = finite(scaled @ self.embed_labels(labels, templates).T)
        if self.method.bias is not None:
            scores = (logits + self.method.bias().cpu()).sigmoid()
        elif multi_label:
            scores = (logits - scaled @ self.embed_labels([_NO_LABEL], templates).T).sigmoid()
        else:
            scores = logits.softmax(1)
        return best_first(labels, logits, scores, top_k)

    @torch.no_grad()
    def _embed_text_chunk(self, texts: list[str]) -> Tensor:
        tokens = Tokens.pack(self.method.tokenizer(checked_texts(texts))).map(lambda tensor: tensor.to(self.device))
        with self._autocast():
            return self.method.embed_texts(tokens).cpu()
