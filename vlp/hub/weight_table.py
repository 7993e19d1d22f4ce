"""A foreign weight layout as one table, which serves import and export alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Change(NamedTuple):
    """How a tensor is reshaped on the way in, and on the way out."""

    to_ours: Callable[[Tensor], Tensor]
    to_theirs: Callable[[Tensor], Tensor]


SAME = Change(lambda tensor: tensor, lambda tensor: tensor)
TRANSPOSED = Change(torch.t, torch.t)
SCALAR = Change(lambda tensor: tensor.reshape(1), lambda tensor: tensor.reshape(()))


def convolution(patch_size: int) -> Change:
    """Their (width, 3, P, P) kernel, and our (width, P * P * 3) matrix."""
    return Change(
        lambda kernel: kernel.permute(0, 2, 3, 1).flatten(1),
        lambda matrix: matrix.unflatten(1, (patch_size, patch_size, 3)).permute(0, 3, 1, 2),
    )


class Row(NamedTuple):
    ours: str
    theirs: str
    change: Change = SAME


def layer(ours: str, theirs: str) -> list[Row]:
    """The rows of a layer with a weight and a bias."""
    return [Row(f"{ours}.{part}", f"{theirs}.{part}") for part in ("weight", "bias")]


def to_ours(table: Iterable[Row], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {row.ours: row.change.to_ours(weights[row.theirs]) for row in table}


def to_theirs(table: Iterable[Row], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {row.theirs: row.change.to_theirs(weights[row.ours]) for row in table}
