"""`vlp serve` in a process of its own, or its application in a thread."""

import socket
import sys
import threading
from contextlib import contextmanager

from tests.support import runs
from vlp.serve.server import http_server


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


@contextmanager
def serving(app):
    """Yields its URL. Much faster to start than `served`."""
    server = http_server(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)
