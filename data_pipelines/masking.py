"""Chooses the words and patches to hide."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple


class Text(NamedTuple):
    ids: list[int]
    words: list[list[int]]
    """The places of each word's tokens. The start and end tokens belong to no word."""


def some_of(count: int, share: float, random: Random) -> list[int]:
    """So large a share of the numbers below `count` on average, and never none of them."""
    return sorted(random.sample(range(count), min(count, max(1, int(count * share + random.random())))))


def chosen_places(words: Sequence[Sequence[int]], share: float, whole_words: bool, random: Random) -> list[int]:
    """With only a piece hidden, the rest of a word gives it away, and the image is not needed."""
    units = words if whole_words else [[place] for word in words for place in word]
    return [place for number in some_of(len(units), share, random) for place in units[number]]


def spoiled(token: int, mask: int, vocabulary: int, random: Random) -> int:
    """BERT's rule: mostly the mask, else any token or the token itself."""
    draw = random.random()
    return mask if draw < 0.8 else random.randrange(vocabulary) if draw < 0.9 else token
