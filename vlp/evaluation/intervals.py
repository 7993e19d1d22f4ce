"""Shares with 95% confidence intervals, for the luck of which test images were drawn."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

METHOD = "95%, over the draw of test images"
_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: Tensor, images: Tensor | None = None) -> Estimate:
    """The mean of (N,) hits. Those that come from one image, by the (N,) `images`, are not independent."""
    value = hits.double().mean().item()
    if images is None:
        return wilson(value, len(hits))
    variance = images.bincount(hits.double() - value).square().sum().item() / len(hits) ** 2
    independent = len(images.unique())
    return wilson(value, min(len(hits), value * (1 - value) / variance) if variance > 1e-18 else independent)


def mean(values: Tensor, images: Tensor | None = None) -> Estimate:
    """Of (N,) values that are never below 0, and are not shares. `images` is as for `share`."""
    value = values.double().mean().item()
    groups = torch.arange(len(values)) if images is None else images
    return around(value, groups.bincount(values.double() - value).norm().item() / len(values))


def around(value: float, error: float) -> Estimate:
    return Estimate(value, max(0.0, value - _Z * error), value + _Z * error)


def mean_per_class(hits: Tensor, labels: Tensor) -> Estimate:
    sizes = labels.bincount()
    recalls, sizes = (labels.bincount(hits.double()) / sizes)[sizes > 0], sizes[sizes > 0]
    return wilson(recalls.mean().item(), len(sizes) ** 2 / (1 / sizes).sum().item())


def mean_of_draws(values: list[float], images: int) -> Estimate:
    """Of shares of one test set. It widens with the spread between the draws."""
    draws = torch.tensor(values, dtype=torch.float64)
    value, between = draws.mean().item(), draws.var().item() / len(values)
    spread = value * (1 - value)
    return wilson(value, spread / (spread / images + between) if spread else images)


def wilson(value: float, trials: float) -> Estimate:
    """Wilson's (1927) interval, which stays honest at 0 and at 1. `trials` is the number of independent ones."""
    pull = _Z**2 / trials
    centre, half = value + pull / 2, math.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return Estimate(
        value, max(0.0, min(value, (centre - half) / (1 + pull))), min(1.0, max(value, (centre + half) / (1 + pull)))
    )
