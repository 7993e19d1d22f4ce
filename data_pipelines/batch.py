"""Samples to the tensors that a training step takes."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import default_collate

from data_pipelines.augment import Augment
from data_pipelines.hashing import stable_hash
from data_pipelines.preprocess import Preprocess
from data_pipelines.sample import BadSample, Sample


class Tokens(NamedTuple):
    """B texts laid end to end, T tokens in all, with no padding."""

    ids: Tensor
    """(T,)"""
    positions: Tensor
    """(T,), each token's place in its own text."""
    offsets: Tensor
    """(B + 1,) int32, where each text starts."""
    longest: int

    @staticmethod
    def pack(texts: Sequence[Sequence[int]]) -> "Tokens":
        lengths = torch.tensor([0, *map(len, texts)])
        offsets = lengths.cumsum(0)
        ids = torch.tensor([token for text in texts for token in text])
        positions = torch.arange(len(ids)) - offsets[:-1].repeat_interleave(lengths[1:])
        return Tokens(ids, positions, offsets.int(), int(lengths.max()))

    def map(self, move: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens(move(self.ids), move(self.positions), move(self.offsets), self.longest)


class Targets(NamedTuple):
    """Up to P phrases and M boxes for each of B images."""

    phrases: Tensor
    """(B, P, L) bool, the tokens of each phrase. A spare row has none."""
    corners: Tensor
    """(B, M, 4), as shares of the model's input."""
    names: Tensor
    """(B, M, P) bool, the phrases that name each box. A spare row has none."""
    seeds: list[int]
    """For what a model draws at random for each sample, so that it does not depend on how the batch is split."""
    lost_spans: int
    """Phrases with a box that the token limit cut."""

    def map(self, move: Callable[[Tensor], Tensor]) -> "Targets":
        return self._replace(phrases=move(self.phrases), corners=move(self.corners), names=move(self.names))


@dataclass(frozen=True)
class Batch:
    keys: list[str]
    images: Tensor
    """(B, H, W, 3) uint8."""
    text: Tokens
    identities: Tensor
    """(B, 2) int64, hashes of each image file and each tokenized caption: equal where one repeats."""
    replaced: list[BadSample]
    targets: Targets | None = None

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        images, identities, targets = move(self.images), move(self.identities), self.targets and self.targets.map(move)
        return replace(self, images=images, text=self.text.map(move), identities=identities, targets=targets)

    def pin_memory(self) -> "Batch":
        """Called by torch's DataLoader."""
        return self.map(Tensor.pin_memory)


class Batcher(Protocol):
    def prepare(self, sample: Sample, random: Random) -> Any: ...

    def collate(self, examples: Sequence[Any], replaced: list[BadSample]) -> Batch: ...


def random_caption(sample: Sample, random: Random) -> str:
    return sample.captions[int(random.random() * len(sample.captions))]


class Example(NamedTuple):
    key: str
    image: Tensor
    image_identity: int
    caption: str


@dataclass(frozen=True)
class PairBatcher:
    preprocess: Preprocess
    augment: Augment
    tokenize: Callable[[Sequence[str]], list[list[int]]]

    def prepare(self, sample: Sample, random: Random) -> Example:
        sample.require("captions")
        image = self.augment(sample.image, self.preprocess, random)
        identity = stable_hash(zlib.crc32(sample.image), zlib.adler32(sample.image), len(sample.image))
        return Example(sample.key, image, identity, random_caption(sample, random))

    def collate(self, examples: Sequence[Example], replaced: list[BadSample]) -> Batch:
        texts = self.tokenize([example.caption for example in examples])
        identities = [
            (example.image_identity, stable_hash(text)) for example, text in zip(examples, texts, strict=True)
        ]
        return Batch(
            keys=[example.key for example in examples],
            # In a worker this stacks straight into shared memory.
            images=default_collate([example.image for example in examples]),
            text=Tokens.pack(texts),
            identities=torch.tensor(identities),
            replaced=replaced,
        )
