"""Samples with masks to the tensors that a grounding model with a mask head trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from data_pipelines.fields.masks.field import check_masks
from data_pipelines.fields.masks.tensors import mask_tensors
from data_pipelines.images.decoding import open_image, upright_size
from data_pipelines.sample import BadSample, Sample
from grounding.mask_heads.targets import MaskTargets
from vlp.families.grounding.collator import BoxExample, GroundingBatch, GroundingCollator, moved_example


@dataclass(frozen=True, kw_only=True)
class MaskBatch(GroundingBatch):
    """A grounding batch with the mask of each box."""

    mask_targets: MaskTargets


class MaskExample(NamedTuple):
    """One augmented image with its prompt, and the masks that the prompt names."""

    boxes: BoxExample
    masks: Tensor
    """(boxes, side, side) bool, over the padded image."""


@dataclass(frozen=True)
class MaskCollator(GroundingCollator):
    """Also moves each box's mask with the crop, onto a grid with `stride` pixels to a cell."""

    stride: int

    def prepare(self, sample: Sample, random: Random) -> MaskExample:  # type: ignore[override]
        sample.require("masks")
        check_masks(sample, *upright_size(open_image(sample.image)))
        example, moved = moved_example(sample, random, self.preprocess, self.augment, self.phrases)
        side = self.canvas_side if self.preprocess.resize == "keep_ratio" else self.preprocess.size
        if transform := moved.mask_transform:
            (across, down), (height, width) = transform.extent, example.image.shape[:2]
            moved = replace(
                moved, mask_transform=transform._replace(extent=(across * side / width, down * side / height))
            )
        cells = -(-side // self.stride)
        masks = mask_tensors(moved, cells, cells)
        # A crop keeps every thing, but may leave nothing of a stuff region.
        is_left = [not box.stuff or bool(mask.any()) for box, mask in zip(moved.boxes or (), masks, strict=True)]
        if all(is_left):
            return MaskExample(example, masks)
        xyxy = {index: box for (index, box), left in zip(example.xyxy.items(), is_left, strict=True) if left}
        indices = [[index for index in named if index in xyxy] for named in example.labelled_prompt.box_indices]
        labelled_prompt = example.labelled_prompt._replace(box_indices=indices)
        return MaskExample(example._replace(labelled_prompt=labelled_prompt, xyxy=xyxy), masks[is_left])

    def collate(self, examples: Sequence[MaskExample], replaced: list[BadSample]) -> MaskBatch:  # type: ignore[override]
        batch = super().collate([example.boxes for example in examples], replaced)
        targets = batch.targets
        masks = torch.zeros(*targets.xyxy.shape[:2], *examples[0].masks.shape[1:], dtype=torch.bool)
        for row, example in zip(masks, examples, strict=True):
            row[: len(example.masks)] = example.masks
        sizes = batch.image_sizes
        extent = torch.ones(len(examples), 2) if sizes is None else sizes.flip(1) / self.canvas_side
        xyxy = targets.xyxy * extent.repeat(1, 2)[:, None]
        mask_targets = MaskTargets(masks, targets.positive_map.any(2), xyxy, extent, targets.seeds)
        return MaskBatch(**vars(batch), mask_targets=mask_targets)
