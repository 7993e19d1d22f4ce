"""Asks an image tower for vectors, and a supervised model for its classes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from data_pipelines.errors import InputError
from vlp.methods.dual import DualEncoder
from vlp.methods.image_method import ImageMethod
from vlp.methods.supervised import Supervised
from vlp.predictions import Prediction, best_first, finite
from vlp.train.recipe_files import suggestion

# A CPU is fastest on pieces whose activations stay in its caches.
_PIXELS_IN_A_PASS_ON_CPU = 8 * 224 * 224


class Viewer:
    """All its vectors are unit vectors, in fp32 on the CPU."""

    def __init__(
        self, method: DualEncoder | ImageMethod, autocast: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self.method, self._autocast = method, autocast

    @property
    def device(self) -> torch.device:
        return next(self.method.parameters()).device

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self._in_pieces(self.method.embed_images, pixels)

    def joined(self, vectors: Iterable[Tensor]) -> Tensor:
        return torch.cat(
            [torch.empty(0, getattr(self.method.settings, "embed_dim", self.method.image.width)), *vectors]
        )

    @torch.no_grad()
    def _in_pieces(self, run: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        on_cpu = max(1, _PIXELS_IN_A_PASS_ON_CPU // self.method.preprocess.size**2)
        parts = pixels.to(self.device).split(on_cpu if self.device.type == "cpu" else len(pixels))
        with self._autocast():
            return torch.cat([run(part) for part in parts]).cpu()


class Classifier(Viewer):
    method: Supervised

    def logits(self, pixels: Tensor) -> Tensor:
        """(B, classes)"""
        return finite(self._in_pieces(self.method.logits, pixels))

    def columns(self, names: Sequence[str]) -> list[int]:
        """Of each name's logit."""
        if list(names) == (classes := self.method.settings.classes):  # Even if, as in ImageNet, a name repeats.
            return list(range(len(classes)))
        if unknown := [name for name in names if name not in classes]:
            raise InputError(
                f"This model is not zero-shot, and was trained on no class {unknown[0]!r}."
                + suggestion(unknown[0], classes, cutoff=0)
            )
        return [classes.index(name) for name in names]

    def ranked(self, pixels: Tensor, labels: Sequence[str], top_k: int | None) -> list[list[Prediction]]:
        logits = self.logits(pixels)[:, self.columns(labels)]
        return best_first(labels, logits, logits.softmax(1), top_k)
