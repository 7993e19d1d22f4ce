"""Objectives that a user's program adds to the dual encoder's. A recipe can name them, but never imports one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from data_pipelines.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """The global batch of N pairs, in fp32. An objective is asked about n of its `rows` at a time."""

    image: Tensor
    """(N, D) unit vectors."""
    text: Tensor
    """(N, D) unit vectors."""
    scale: Tensor
    """(N, 1) copies of the learned inverse temperature."""
    rows: slice


Objective = TypeVar("Objective", bound=Callable[[Pairs], Tensor])
_added: dict[str, Callable[[Pairs], Tensor]] = {}


def objective(function: Objective) -> Objective:
    """Lets a recipe weigh this function, as `loss.added.NAME`. It gives the (n,) losses of `pairs.rows`."""
    if not getattr(function, "__name__", "").isidentifier():
        raise InputError(f"An objective is known by its name, and {function!r} has none. Write it with `def`.")
    _added[function.__name__] = function
    return function


def check_added(name: str) -> None:
    if name not in _added:
        known = f" This program has {', '.join(_added)}." * bool(_added)
        raise InputError(
            f"loss.added.{name}: there is no such objective.{known} Train with the script that defines it under "
            "@vlp.objective, and ends in vlp.main()."
        )


def added_loss(name: str, pairs: Pairs) -> Tensor:
    """The rows' share of its mean over the global batch."""
    losses, wanted = _added[name](pairs), pairs.image[pairs.rows].shape[:1]
    if not isinstance(losses, Tensor) or losses.shape != wanted:
        given = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(f"The objective {name} must give a loss for each of pairs.rows: {tuple(wanted)}, not {given}.")
    return losses.sum() / len(pairs.image)
