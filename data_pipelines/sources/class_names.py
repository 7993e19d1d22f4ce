"""The classes of detection data, from the ids that a format gives them."""

from collections.abc import Iterable

from data_pipelines.errors import UnusableSample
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
        return ClassNames((name, name) for name in names if name.replace("_", " ").strip())

    def __contains__(self, written: object) -> bool:
        return id_text(written) in self._numbers

    def number(self, written: object) -> int:
        if (number := self._numbers.get(id_text(written))) is None:
            raise UnusableSample("box of an unknown class", f"{written!r:.100} has no name")
        return number


def _order(key: str) -> tuple[bool, int, str]:
    return (False, int(key), key) if key.removeprefix("-").isdecimal() and len(key) < 100 else (True, 0, key)
