"""Losses of (B, classes, H, W) fp32 logits against (B, H, W) int64 labels, as sums. Void pixels add nothing."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from data_pipelines.fields.masks.tensors import VOID


def pixel_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Summed over the labelled pixels."""
    return cross_entropy(logits, labels, ignore_index=VOID, reduction="sum")


def class_dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """V-Net's Dice loss (Milletari et al., 2016), averaged over the classes in each image and summed over images."""
    probabilities = logits.softmax(1) * (labels != VOID)[:, None]
    truth = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    areas = truth.sum((2, 3))
    dice = 2 * (probabilities * truth).sum((2, 3)) / (probabilities.square().sum((2, 3)) + areas).clamp(min=1)
    present = areas > 0
    return (((1 - dice) * present).sum(1) / present.sum(1).clamp(min=1)).sum()
