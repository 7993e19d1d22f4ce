"""Labelled images, each perhaps mixed with the next: Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019).

timm's version mixes within a micro-batch, so its result would depend on how the batch is split.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from data_pipelines.augment import Augment
from data_pipelines.errors import UnusableSample
from data_pipelines.image_batch import ImageBatch
from data_pipelines.preprocess import Preprocess
from data_pipelines.sample import BadSample, Sample
from data_pipelines.workers import stacked


class _Example(NamedTuple):
    key: str
    image: Tensor
    label: int
    seed: int


@dataclass(frozen=True)
class LabelBatcher:
    """Its extras: (B, 2) `labels`, of each image and the next, and if it mixes, (B, H, H) uint8 `foreign`.

    That says how much of each pixel, out of 255, is the next image's.
    """

    preprocess: Preprocess
    augment: Augment
    classes: int
    mixup: float = 0.0
    cutmix: float = 0.0

    @property
    def rivals(self) -> int:
        return int(bool(self.mixup or self.cutmix))

    def prepare(self, sample: Sample, random: Random) -> _Example:
        sample.require("label")
        if sample.label is None:
            raise UnusableSample("several labels")
        if not 0 <= sample.label < self.classes:
            raise UnusableSample("a label without a class name", str(sample.label))
        image = self.augment(sample.image, self.preprocess, random)
        return _Example(sample.key, image, sample.label, random.getrandbits(63))

    glance = prepare

    def collate(
        self, examples: Sequence[_Example], replaced: list[BadSample], following: Sequence[_Example] = ()
    ) -> ImageBatch:
        pairs = list(zip(examples, [*examples[1:], *following] if self.rivals else examples, strict=True))
        extras, images = {"labels": torch.tensor([(one.label, other.label) for one, other in pairs])}, []
        if self.rivals:
            extras["foreign"] = torch.stack([self._foreign(Random(one.seed)) for one in examples])
            for (one, other), share in zip(pairs, extras["foreign"], strict=True):
                images.append(one.image.float().lerp_(other.image.float(), share[..., None] / 255).round_().byte())
        pixels = stacked(images or [one.image for one in examples])
        return ImageBatch([one.key for one in examples], replaced, pixels, extras)

    def _foreign(self, random: Random) -> Tensor:
        size = self.preprocess.size
        shares = torch.zeros(size, size, dtype=torch.uint8)
        if not self.cutmix or (self.mixup and random.random() < 0.5):
            return shares.fill_(round(255 * random.betavariate(self.mixup, self.mixup)))
        half = size * math.sqrt(random.betavariate(self.cutmix, self.cutmix)) / 2
        centre = random.uniform(0, size), random.uniform(0, size)
        shares[tuple(slice(max(0, round(middle - half)), round(middle + half)) for middle in centre)] = 255
        return shares
