"""The classes of detection data, from the ids that a format gives them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from data_pipelines.errors import UnusableSample
from data_pipelines.progress import console, one_line
from data_pipelines.sources.faults import as_text, id_text


class ClassNames:
    """A detection data set's classes, ordered by id. Ids with one name are one class, as text cannot part them."""

    def __init__(self, named: Iterable[tuple[object, object]]) -> None:
        by_id = dict[str, str]()
        numbers = dict[str, int]()
        for written, name in named:
            words = " ".join(as_text("" if name is None else name).replace("_", " ").split())
            if not words:
                raise ValueError(f"class {written} has no name")
            if by_id.setdefault(id_text(written), words) != words:
                raise ValueError(f"class {written} is both {by_id[id_text(written)]!r} and {words!r}")
        self._numbers = {key: numbers.setdefault(by_id[key], len(numbers)) for key in sorted(by_id, key=_order)}
        self.names = list(numbers)

    @staticmethod
    def of_names(names: Iterable[str]) -> "ClassNames":
        """For a format that has no ids. The order is that of the names, whatever the order of the files."""
        spellings = defaultdict[str, list[str]](list)
        for name in sorted(names):
            if words := " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split()):
                spellings[words].append(name)
        # As two classes, each would be taught as absent where the other is.
        if repeated := [alike for alike in spellings.values() if len(alike) > 1]:
            console.print(one_line(f"Warning: names that differ only in spelling are one class: {repeated!s:.300}."))
        named = ((name, unicodedata.normalize("NFC", alike[0])) for alike in spellings.values() for name in alike)
        return ClassNames(named)

    def __contains__(self, written: object) -> bool:
        return id_text(written) in self._numbers

    def number(self, written: object) -> int:
        if (number := self._numbers.get(id_text(written))) is None:
            raise UnusableSample("box of an unknown class", f"{written!r:.100} has no name")
        return number


def _order(key: str) -> tuple[bool, int, str]:
    return (False, int(key), key) if key.removeprefix("-").isdecimal() and len(key) < 100 else (True, 0, key)
