"""The few collective operations that training and evaluation need. Alone, each does nothing."""

from typing import TypeVar, cast

import torch
from torch import Tensor, distributed

T = TypeVar("T")


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def index() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_first() -> bool:
    return index() == 0


def own_share(total: int) -> range:
    return range(index() * total // count(), (index() + 1) * total // count())


def concatenate(rows: Tensor) -> Tensor:
    """Each rank's (n, ...) to everyone's (ranks * n, ...)."""
    if count() == 1:
        return rows
    gathered = rows.new_empty(count() * len(rows), *rows.shape[1:])
    distributed.all_gather(list(gathered.chunk(count())), rows.contiguous())
    return gathered


def sum_own_rows(rows: Tensor) -> Tensor:
    """The gradient of `concatenate`: this rank's (n, ...) of the sum of everyone's (ranks * n, ...)."""
    if count() == 1:
        return rows
    shares = list(rows.contiguous().chunk(count()))
    own = torch.empty_like(shares[0])
    distributed.reduce_scatter(own, shares)
    return own


def add_up(tensor: Tensor) -> Tensor:
    """In place."""
    if count() > 1:
        distributed.all_reduce(tensor)
    return tensor


def copy_from_first(tensor: Tensor) -> Tensor:
    """In place."""
    if count() > 1:
        distributed.broadcast(tensor, 0)
    return tensor


def collect(value: T) -> list[T]:
    """Every rank's value, on every rank. It waits for all of them."""
    if count() == 1:
        return [value]
    values: list[T | None] = [None] * count()
    distributed.all_gather_object(values, value)
    return cast(list[T], values)
