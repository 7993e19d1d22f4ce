"""Reads the summary of the throughput that the trainer prints, and keeps in its state as `pace`."""

import re
from typing import NamedTuple

from vlp.report.history import History

_SUMMARY = re.compile(
    r".* samples a second: (?P<data>-?\d+)% waiting for data, (?P<compute>-?\d+)% computing, "
    r"(?P<communication>-?\d+)% communicating; (?P<usage>.*)\nThe bottleneck is (?P<name>[^.]+)\. (?P<advice>.*)"
)
_PARTS = {"compute": "computing", "data": "waiting for data", "communication": "communicating"}


class Bottleneck(NamedTuple):
    """What limits a run's speed, and the setting that would change that."""

    name: str
    advice: str
    percentages: dict[str, int]
    """Of a step's time, by what it is spent on."""
    usage: str
    """The model FLOPs utilisation (MFU) and the peak memory."""


def bottleneck(run: History) -> Bottleneck | None:
    """None while the run is too short to tell. The summary's speed is dropped: a report gives the logged median."""
    if not (match := _SUMMARY.match(run.state.pace or "")):
        return None
    percentages = {label: max(0, int(match[part])) for part, label in _PARTS.items()}
    return Bottleneck(match["name"], match["advice"], percentages, match["usage"])
