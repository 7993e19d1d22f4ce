"""What an evaluation gives."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    metrics: dict[str, float]
    """Fractions."""
    protocol: dict[str, Any]
    """What was counted, and how."""
