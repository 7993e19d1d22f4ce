"""A loaded model, and what it can do. Evaluation and the commands depend on these abilities alone."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar, overload

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from data_pipelines.batch import Tokens
from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.files import atomic
from data_pipelines.images import as_viewed, decode
from data_pipelines.sample import DEFAULT_TEMPLATE, fill_template
from vlp.hub.folder import CONFIG_NAME, TOKENIZER_NAME, WEIGHTS_NAME, write_model
from vlp.methods.dual import DualEncoder

T = TypeVar("T")
ImageInput = str | os.PathLike | bytes | Image.Image

_IMAGES_AT_ONCE, _TEXTS_AT_ONCE = 64, 256


@dataclass(frozen=True)
class Prediction:
    label: str
    score: float


class Model:
    """Get one from `vlp.load`."""

    def __init__(self, method: DualEncoder) -> None:
        self._method = method.eval()

    @property
    def device(self) -> torch.device:
        return self._method.log_scale.weight.device

    def embed_images(self, images: ImageInput | Iterable[ImageInput]) -> Tensor:
        """(N, D) unit vectors, in fp32 on the CPU."""
        chunks = _chunks([images] if isinstance(images, ImageInput) else images, _IMAGES_AT_ONCE)
        return self._joined(
            self._embed_pixels(torch.stack([self._pixels(image) for image in chunk])) for chunk in chunks
        )

    def embed_texts(self, texts: str | Iterable[str]) -> Tensor:
        """(N, D) unit vectors, in fp32 on the CPU."""
        return self._joined(map(self._embed_text_chunk, _chunks(_listed(texts), _TEXTS_AT_ONCE)))

    @overload
    def classify(  # type: ignore[overload-overlap]  # A str is an iterable of them too.
        self, images: ImageInput, labels: Sequence[str], *, templates: str | Sequence[str] = ...
    ) -> list[Prediction]: ...
    @overload
    def classify(
        self, images: Iterable[ImageInput], labels: Sequence[str], *, templates: str | Sequence[str] = ...
    ) -> list[list[Prediction]]: ...
    def classify(
        self,
        images: ImageInput | Iterable[ImageInput],
        labels: Sequence[str],
        *,
        templates: str | Sequence[str] = DEFAULT_TEMPLATE,
    ) -> list[Prediction] | list[list[Prediction]]:
        """Every label with its score, best first; for several images, such a list for each."""
        labels = _listed(labels)
        label_vectors = self._embed_labels(labels, _listed(templates))
        scores, order = self._scores(self.embed_images(images) @ label_vectors.T).sort(descending=True, stable=True)
        ranked = [
            [Prediction(labels[index], score) for index, score in zip(*row, strict=True)]
            for row in zip(order.tolist(), scores.tolist(), strict=True)
        ]
        return ranked[0] if isinstance(images, ImageInput) else ranked

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a complete model folder. An earlier model there is replaced; other files are never touched."""
        path = Path(folder).expanduser().resolve()
        if path.exists() and not set(os.listdir(path)) <= {CONFIG_NAME, WEIGHTS_NAME, TOKENIZER_NAME}:
            raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
        with atomic(path) as scratch:
            write_model(scratch, self._method, self._method.state_dict())

    def _pixels(self, image: ImageInput) -> Tensor:
        """(H, W, 3) uint8, by the model's own resize rule."""
        if isinstance(image, Image.Image):
            return self._method.preprocess(as_viewed(image))
        if isinstance(image, bytes):
            return self._method.preprocess(decode(image))
        try:
            return self._pixels(Path(image).read_bytes())
        except OSError as error:
            raise InputError(f"{image}: {error.strerror}.") from error
        except UnusableSample as error:
            raise InputError(f"{image}: {error}.") from error

    @torch.no_grad()
    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        return self._method.embed_images(pixels.to(self.device)).cpu()

    @torch.no_grad()
    def _embed_text_chunk(self, texts: list[str]) -> Tensor:
        tokens = Tokens.pack(self._method.tokenizer(texts)).map(lambda tensor: tensor.to(self.device))
        return self._method.embed_texts(tokens).cpu()

    def _own_similarities(self, pixels: Tensor, captions: Sequence[Sequence[str]]) -> list[float]:
        """The cosine of each caption in turn with its own image."""
        images = self._embed_pixels(pixels).repeat_interleave(torch.tensor([len(own) for own in captions]), dim=0)
        return (images * self.embed_texts(text for own in captions for text in own)).sum(1).tolist()

    def _embed_labels(self, labels: Sequence[str], templates: Sequence[str]) -> Tensor:
        """(labels, D): the mean of each label's prompts, made a unit vector again."""
        if not labels or not templates:
            raise InputError("Give at least one label and one template.")
        for template in templates:
            if "{}" not in template:
                raise InputError(f"The template {template!r} has no {{}} to put the label in.")
        prompts = (self.embed_texts([fill_template(template, label) for label in labels]) for template in templates)
        return normalize(sum(prompts, torch.zeros(())), dim=1)

    @torch.no_grad()
    def _scores(self, similarities: Tensor) -> Tensor:
        logits = similarities * self._method.scale().cpu()
        return logits.softmax(1) if self._method.bias is None else (logits + self._method.bias().cpu()).sigmoid()

    def _joined(self, embeddings: Iterable[Tensor]) -> Tensor:
        return torch.cat([torch.empty(0, self._method.settings.embed_dim), *embeddings])


def _listed(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk
