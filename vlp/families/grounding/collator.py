"""Samples with boxes to the tensors that a grounding model trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipelines.errors import UnusableSample
from data_pipelines.fields.boxes import check_boxes, clipped
from data_pipelines.images.decoding import open_image, upright_size
from data_pipelines.sample import BadSample, Sample
from data_pipelines.streaming.batch import Batch, Tokens
from data_pipelines.streaming.workers import stacked
from data_pipelines.transforms.augment import Augment
from data_pipelines.transforms.position_words import may_name_place, may_name_side
from data_pipelines.transforms.preprocess import Preprocess
from grounding.prompts import LabelledPrompt, PromptEncoder, random_prompt
from grounding.targets import Targets


@dataclass(frozen=True, kw_only=True)
class GroundingBatch(Batch):
    """B images, each with a prompt of several phrases and the boxes that those name."""

    images: Tensor
    """(B, H, W, 3) uint8."""
    text: Tokens
    targets: Targets

    def counts(self) -> dict[str, int]:
        return {"lost_spans": self.targets.lost_spans}


class BoxExample(NamedTuple):
    """One augmented image with the prompt that was drawn for it."""

    key: str
    image: Tensor
    labelled_prompt: LabelledPrompt
    xyxy: dict[int, tuple[float, ...]]
    """Of each box that the prompt names, by its index in the sample, as fractions of the augmented image."""
    seed: int


def box_example(sample: Sample, random: Random, preprocess: Preprocess, augment: Augment, phrases: int) -> BoxExample:
    sample.require("boxes")
    image = open_image(sample.image)
    size = upright_size(image)
    check_boxes(sample, *size)
    labelled_prompt = random_prompt(sample, phrases, random)
    if not labelled_prompt.box_indices:
        raise UnusableSample("no phrase", "no box has words or a class, and no phrase is absent")
    indices = sorted({index for of_phrase in labelled_prompt.box_indices for index in of_phrase})
    xyxy = [clipped((sample.boxes or ())[index].xyxy, *size) for index in indices]
    pixels, moved = safe_augment(augment, labelled_prompt.prompt.text).with_boxes(image, xyxy, preprocess, random)
    return BoxExample(
        sample.key, pixels, labelled_prompt, dict(zip(indices, moved, strict=True)), random.getrandbits(62)
    )


def safe_augment(augment: Augment, text: str) -> Augment:
    """Without what would make `text` untrue: a flip falsifies "left", and a crop "leftmost"."""
    sided = may_name_side(text)
    placed = sided or may_name_place(text)
    return Augment(
        crop_area=1 if placed else augment.crop_area, flip=augment.flip and not sided, fixed_views=augment.fixed_views
    )


@dataclass(frozen=True)
class GroundingCollator:
    """Draws a prompt for each sample, moves its boxes with the crop, and builds the positive map."""

    preprocess: Preprocess
    augment: Augment
    encode: PromptEncoder
    phrases: int

    def prepare(self, sample: Sample, random: Random) -> BoxExample:
        return box_example(sample, random, self.preprocess, self.augment, self.phrases)

    def collate(self, examples: Sequence[BoxExample], replaced: list[BadSample]) -> GroundingBatch:
        text, phrases = self.encode([example.labelled_prompt.prompt for example in examples])
        is_uncut = phrases.any(2).numpy()
        max_boxes = max(1, *(len(example.xyxy) for example in examples))
        xyxy = np.tile(np.array([0, 0, 1, 1], np.float32), (len(examples), max_boxes, 1))
        # The positive map says which phrases name each box. A phrase that the token limit cut names none.
        positive_map = np.zeros((len(examples), max_boxes, phrases.shape[1]), bool)
        lost = 0
        for row, example in enumerate(examples):
            slots = {index: slot for slot, index in enumerate(example.xyxy)}
            xyxy[row, : len(slots)] = np.reshape(list(example.xyxy.values()), (-1, 4))
            for column, of_phrase in enumerate(example.labelled_prompt.box_indices):
                if is_uncut[row, column]:
                    positive_map[row, [slots[index] for index in of_phrase], column] = True
                elif of_phrase:
                    lost += 1
        targets = Targets(
            phrases,
            torch.from_numpy(xyxy),
            torch.from_numpy(positive_map),
            [example.seed for example in examples],
            lost,
        )
        keys = [example.key for example in examples]
        images = stacked([example.image for example in examples])
        return GroundingBatch(keys=keys, replaced=replaced, images=images, text=text, targets=targets)
