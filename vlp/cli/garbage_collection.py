"""Keeps the garbage collector from walking over torch's modules, which takes a quarter of a short run's time."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pauses the collector, and hides from it what the block made. A process that has torch already is left alone."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)  # The loader unfreezes, and Python collects several times as it exits.
