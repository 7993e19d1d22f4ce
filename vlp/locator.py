"""Asks a grounding model about images, and gives its boxes in their pixels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from data_pipelines.errors import InputError
from data_pipelines.wording import Wording
from grounding.boxes import to_corners
from vlp.methods.grounded import Grounder
from vlp.predictions import finite

_PIXELS_IN_A_PASS = {"cpu": 1 << 20, "cuda": 1 << 24}
_SAME_OBJECT = 0.6


@dataclass(frozen=True)
class Detection:
    phrase: str
    score: float
    box: tuple[float, float, float, float]
    """(x0, y0, x1, y1), in pixels of the image as a viewer shows it."""


class Answer(NamedTuple):
    """To one text about one image."""

    corners: Tensor
    """(Q, 4) in pixels."""
    scores: Tensor
    """(Q, P). All 0 for a phrase that the token limit cuts."""


@dataclass(frozen=True)
class Locator:
    method: Grounder
    autocast: Callable[[], AbstractContextManager[object]]

    def split(self, phrases: Sequence[str]) -> list[Wording]:
        """Into as few texts as the model can take, with every phrase whole and in its order."""
        wordings = []
        while phrases:
            some = phrases[: self.method.settings.phrases]
            whole = [*self.method.encode([Wording.of(some)])[1][0].any(1).tolist(), False].index(False)
            if not whole:
                limit = self.method.settings.tokenizer.length
                raise InputError(f"The phrase {phrases[0][:200]!r} is empty, or past the model's {limit} tokens.")
            wordings.append(Wording.of(some[:whole]))
            phrases = phrases[whole:]
        return wordings

    def fitting(self, phrases: Sequence[str]) -> list[str]:
        """Those that the token limit leaves whole."""
        wordings = [Wording.of([phrase]) for phrase in phrases]
        return list(compress(phrases, self.method.encode(wordings)[1].any(2)[:, 0])) if phrases else []

    def ground(
        self, pixels: Tensor, sizes: Sequence[tuple[int, int]], phrases: Sequence[str], threshold: float | None
    ) -> list[list[Detection]]:
        return self.ground_each(pixels, sizes, [phrases] * len(sizes), threshold)

    def ground_each(
        self,
        pixels: Tensor,
        sizes: Sequence[tuple[int, int]],
        phrases: Sequence[Sequence[str]],
        threshold: float | None,
    ) -> list[list[Detection]]:
        """Each image has its own phrases. Best first; of boxes for one phrase that overlap much, the best stays."""
        threshold, split = self.method.settings.threshold if threshold is None else threshold, cache(self.split)
        answers = self.answer(pixels, sizes, [split(tuple(own)) for own in phrases])
        return [_detections(*pair, threshold) if pair[0] else [] for pair in zip(answers, phrases, strict=True)]

    def answer(
        self, pixels: Tensor, sizes: Sequence[tuple[int, int]], wordings: Sequence[Sequence[Wording]]
    ) -> Iterator[list[Answer]]:
        """For (B, H, W, 3) pixels, each image's (width, height) and its texts. The image tower sees each image once."""
        device = next(self.method.parameters()).device
        at_once = max(1, _PIXELS_IN_A_PASS.get(device.type, 1 << 20) // self.method.preprocess.size**2)
        for first in range(0, len(pixels), at_once):
            part = slice(first, first + at_once)
            answers = self._pass(pixels[part].to(device), wordings[part], at_once)
            for (width, height), own in zip(sizes[part], wordings[part], strict=True):
                extent, edge = torch.tensor([self.method.preprocess.extent(width, height) * 2, (width, height) * 2])
                yield [
                    Answer((shares * extent).clamp(min=0).minimum(edge), scores[:, : len(wording.phrases)])
                    for wording, (shares, scores) in zip(own, answers, strict=False)
                ]

    @torch.no_grad()
    def _pass(self, pixels: Tensor, wordings: Sequence[Sequence[Wording]], at_once: int) -> Iterator[Answer]:
        asked = [(image, wording) for image, own in enumerate(wordings) for wording in own]
        with self.autocast():
            maps = self.method.image(pixels)
        for first in range(0, len(asked), at_once):
            images, texts = zip(*asked[first : first + at_once], strict=True)
            tokens, phrases = self.method.encode(texts)
            tokens, phrases = tokens.map(lambda tensor: tensor.to(pixels.device)), phrases.to(pixels.device)
            with self.autocast():
                boxes, scores = self.method.candidates([plane[list(images)] for plane in maps], tokens, phrases)
            yield from map(Answer, to_corners(finite(boxes)).cpu(), finite(scores).clamp(max=1).cpu())


def _detections(answers: Sequence[Answer], phrases: Sequence[str], threshold: float) -> list[Detection]:
    corners, scores, numbers = pairs(answers)
    kept = ((scores >= threshold) & (scores > 0) & (corners[:, 2:] > corners[:, :2]).all(1)).nonzero()[:, 0]
    kept = kept[batched_nms(corners[kept], scores[kept], numbers[kept], _SAME_OBJECT)]
    rows = zip(numbers[kept].tolist(), scores[kept].tolist(), corners[kept].tolist(), strict=True)
    return [Detection(phrases[number], score, tuple(box)) for number, score, box in rows]


def pairs(answers: Sequence[Answer]) -> tuple[Tensor, Tensor, Tensor]:
    """Every box with every phrase: (N, 4) corners, (N,) scores, and (N,) numbers of the phrases, through all texts."""
    corners = torch.cat([boxes.repeat(scores.shape[1], 1) for boxes, scores in answers])
    counts = torch.tensor([len(scores) for _, scores in answers for _ in range(scores.shape[1])])
    return corners, torch.cat([scores.T.flatten() for _, scores in answers]), torch.repeat_interleave(counts)
