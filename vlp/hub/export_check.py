"""The inputs that every export is checked on, and the comparison of another library's outputs with ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_pipelines.errors import InputError
from data_pipelines.transforms.preprocess import Preprocess

TEXTS = ["What's this? A red, red ring!", "a cat", "Two dogs (asleep)."]
EXAMPLE_LABELS = '["a cat", "a dog"]'
_TOLERANCE = 1e-4


class Exported(NamedTuple):
    """What an exporter says of the folder that it wrote."""

    classes: Sequence[str] = ()
    """Those of transformers that load it."""
    notes: Sequence[str] = ()
    """Where it is not the model that it came from."""
    example: str = ""
    """Python that uses it on `photo.jpg`, for the model card."""
    fixed_classes: Sequence[str] = ()
    """The only phrases that it looks for, by label."""


def probe_image() -> Image.Image:
    pixels = np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((130, 83), Image.Resampling.BICUBIC)


def resizing_like(
    preprocess: Preprocess, library: Literal["open_clip", "transformers"]
) -> tuple[Preprocess, list[str]]:
    """The rule as that library rounds it, which no configuration can change, with a note if that differs from ours."""
    if level := preprocess.pad_value:
        note = (
            f"{library} pads images with black, and this model expects grey. For its full accuracy, first pad each "
            f"image: `ImageOps.pad(image, [max(image.size)] * 2, color={(level,) * 3}, centering=(0, 0))`."
        )
        return preprocess.model_copy(update={"pad_value": 0}), [note]
    if preprocess.like == library or preprocess.resize == "pad":
        return preprocess, []
    note = f"{library} resizes images a little differently from this model. That moves the scores, most at small sizes."
    return preprocess.model_copy(update={"like": library}), [note]


@contextmanager
def resizing_in_bytes() -> Iterator[None]:
    """Makes torchvision, and so transformers, resize as we do. On a CPU without AVX2 it would go through floats."""
    capability = torch.backends.cpu.get_cpu_capability
    torch.backends.cpu.get_cpu_capability = lambda: "AVX2"
    try:
        yield
    finally:
        torch.backends.cpu.get_cpu_capability = capability


def refusal(library: str, reason: str) -> InputError:
    return InputError(f"This model has no counterpart in {library}: {reason}.")


def require_same(library: str, what: str, ours: Tensor, theirs: Tensor | np.ndarray) -> None:
    theirs = torch.as_tensor(theirs)
    gap = float((ours.flatten() - theirs.flatten()).abs().max()) if ours.numel() == theirs.numel() else torch.inf
    if not gap <= _TOLERANCE * max(1, float(ours.abs().max())):
        raise InputError(f"The export failed its check: {library} gives {what} that differ from ours by {gap:.1e}.")
