"""Names a run's bottleneck, and reads it from the summary of the throughput that the trainer keeps as `pace`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from vlp.report.history import History

_SUMMARY = re.compile(
    r".* samples a second: (?P<data>-?\d+)% waiting for data, (?P<compute>-?\d+)% computing, "
    r"(?P<communication>-?\d+)% communicating; (?P<usage>.*)\nThe bottleneck is (?P<name>[^.]+)\. (?P<advice>.*)"
)
_PARTS = {"compute": "computing", "data": "waiting for data", "communication": "communicating"}
_NAMES = {"compute": "computing", "data": "the data", "communication": "communication"}


class Bottleneck(NamedTuple):
    """What takes most of a run's time, and the setting that would speed the run up."""

    name: str
    advice: str
    percentages: dict[str, int]
    """Of a step's time, by what it is spent on."""
    usage: str
    """The model FLOPs utilisation (MFU) and the peak memory."""


def diagnosis(percentages: Mapping[str, int], advised_part: str, advice: str) -> tuple[str, str]:
    """The name of the largest of "compute", "data" and "communication", and the advice to give after it.

    A wait is easier to remove than computing is, so the advice may be about a smaller part. It then says so.
    """
    largest = max(percentages, key=percentages.__getitem__)
    if percentages[advised_part] == percentages[largest]:
        return _NAMES[advised_part], advice
    return _NAMES[largest], f"{_PARTS[advised_part].capitalize()} also takes {percentages[advised_part]}%. {advice}"


def bottleneck(run: History) -> Bottleneck | None:
    """None while the run is too short to tell. The summary's speed is dropped: a report gives the logged median."""
    if not (match := _SUMMARY.match(run.state.pace or "")):
        return None
    percentages = {part: max(0, int(match[part])) for part in _PARTS}
    name, advice = match["name"], match["advice"]
    # Earlier releases named any long wait as the bottleneck, even beside more computing.
    for part in ("data", "communication"):
        if match["name"] == _NAMES[part]:
            name, advice = diagnosis(percentages, part, advice)
    return Bottleneck(name, advice, {_PARTS[part]: percentages[part] for part in _PARTS}, match["usage"])
