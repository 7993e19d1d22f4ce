"""A run's recipe as rows of text, and the keys in which several recipes differ."""

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from vlp.report.history import History

_UNSET = "\N{EN DASH}"
_LONGEST_VALUE, _LONGEST_COMPARED_VALUE = 200, 80
_CONTEXT = 24
"""The characters that are kept at the start of a long value, and on each side of a difference."""


def recipe_rows(run: History) -> Iterator[list[str]]:
    """Long values are cut short: a model's classes or answers can number thousands."""
    for key, value in run.settings.items():
        text = _as_text(value)
        yield [key, text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}… ({len(text):,} characters)"]


def difference_rows(runs: Sequence[History]) -> Iterator[list[str]]:
    """Each key that differs, with every run's value.

    Last come the keys that differ only in that some runs lack them, as a run with another kind of encoder does.
    """
    settings = [run.settings for run in runs]

    def is_only_missing(key: str) -> bool:
        return len({_as_text(values[key]) for values in settings if key in values}) == 1

    for key in sorted(dict.fromkeys(key for values in settings for key in values), key=is_only_missing):
        texts = [_as_text(values.get(key)) for values in settings]
        if len(distinct := set(texts)) > 1:
            yield [key, *(_excerpt(text, distinct - {text, _UNSET}) for text in texts)]


def _as_text(value: object) -> str:
    if value in (None, {}):
        return _UNSET
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _first_difference(text: str, other: str) -> int:
    return next(index for index, (ours, theirs) in enumerate(zip_longest(text, other)) if ours != theirs)


def _excerpt(text: str, others: set[str]) -> str:
    """The start of a long text, and the place where it first differs from each of the others."""
    if len(text) <= _LONGEST_COMPARED_VALUE:
        return text
    excerpt, end = text[:_CONTEXT], _CONTEXT
    for position in sorted({_first_difference(text, other) for other in others}):
        start = max(end, position - _CONTEXT)
        excerpt += ("…" if start > end else "") + text[start : position + _CONTEXT]
        end = position + _CONTEXT
    return f"{excerpt}{'…' if end < len(text) else ''} ({len(text):,} characters)"
