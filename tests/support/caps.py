"""A cap on time and memory, for readers that are given damaged files."""

import resource
import signal
from contextlib import contextmanager

import psutil
import pytest


@contextmanager
def capped(seconds=5, more_bytes=1 << 29):
    """In processor time, so that a busy machine does not fail the test. No `except Exception` hides the failure."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("It takes too long."))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + more_bytes, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)
