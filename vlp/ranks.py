"""The few collective operations that training and evaluation need. Alone, each does nothing."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor, distributed

from data_pipelines.errors import InputError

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


def on_first(work: Callable[[], T]) -> T:
    """Runs in the first rank alone. Every rank gets its result, or its `InputError`, so none is left waiting."""
    outcome: T | InputError | None = None
    if is_first():
        try:
            outcome = work()
        except InputError as error:
            outcome = error
    if isinstance(outcome := collect(outcome)[0], InputError):
        raise outcome
    return cast(T, outcome)


def collect(value: T) -> list[T]:
    """Every rank's value, on every rank. It waits for all of them."""
    if count() == 1:
        return [value]
    values: list[T | None] = [None] * count()
    distributed.all_gather_object(values, value)
    return cast(list[T], values)
