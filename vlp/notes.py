"""Tells the user of a choice that loading a model or a recipe made for them."""

import os

from data_pipelines.progress import console, one_line
from vlp import ranks


def note(message: str) -> None:
    if ranks.is_first() and os.environ.get("RANK", "0") == "0":  # A recipe is read before the ranks have met.
        console.print(one_line(message))
