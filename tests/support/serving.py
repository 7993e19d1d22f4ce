"""`vlp serve` in a process of its own."""

import sys
from contextlib import contextmanager

from tests.support import runs


@contextmanager
def served(model, *flags):
    """Yields its URL."""
    process = runs.start([sys.executable, "-m", "vlp", "serve", model, "--port=0", *flags])
    try:
        lines = []
        while not lines or not lines[-1].startswith("Serving"):
            lines.append(process.stderr.readline())
            assert lines[-1], "".join(lines)
        yield lines[-1].split()[-1]
    finally:
        process.terminate()
        _, log = process.communicate(timeout=60)
    assert "Traceback" not in log, log
