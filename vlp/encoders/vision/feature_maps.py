"""Feature maps from any backbone, in one layout and at the strides that a model asks for."""

import math
from collections.abc import Sequence

from torch import Tensor, nn


def as_feature_map(features: Tensor) -> Tensor:
    """A square map in any usual layout, or (B, tokens, channels) with a few leading tokens, to (B, H, H, channels)."""
    if features.ndim == 3:
        side = math.isqrt(features.shape[1])
        return features[:, -side * side :].unflatten(1, (side, side))
    return features.permute(0, 2, 3, 1) if features.shape[2] == features.shape[3] else features


def nearest_stages(reductions: Sequence[float], strides: Sequence[int]) -> list[int]:
    """For each stride, the deepest stage whose own is nearest.

    A stride that repeats takes evenly spaced stages of that resolution, such as every third layer of a ViT.
    """
    stages = []
    for index, stride in enumerate(strides):
        nearest = min(reversed(reductions), key=lambda reduction: abs(math.log(reduction / stride)))
        alike = [stage for stage, reduction in enumerate(reductions) if reduction == nearest]
        stages.append(alike[-1 - len(alike) // strides.count(stride) * strides[index + 1 :].count(stride)])
    return stages


def at_stride(plane: Tensor, image_size: Sequence[int], stride: int) -> Tensor:
    """A (B, H, W, channels) map, resampled if its cells are not `stride` pixels. `image_size` is (height, width)."""
    sides = [(side + stride - 1) // stride for side in image_size]
    if all(plane.shape[1 + axis] in (sides[axis], image_size[axis] // stride) for axis in (0, 1)):
        return plane
    mode = "area" if sum(sides) < sum(plane.shape[1:3]) else "bilinear"
    return nn.functional.interpolate(plane.permute(0, 3, 1, 2), sides, mode=mode).permute(0, 2, 3, 1)
