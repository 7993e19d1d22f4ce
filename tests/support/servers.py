"""Real servers on loopback, and a proxy that cuts and stalls their replies."""

import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from random import Random

import flask
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


@contextmanager
def running(server):
    """Yields the port."""
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()


def http_server(folder, asked=None, refuse=lambda: None):
    """Flask's, which takes ranges. `asked` gets each (file, range); `refuse` may give a status to answer with."""
    app = flask.Flask(__name__)

    @app.get("/<path:name>")
    def file(name):
        if asked is not None:
            asked.append((name, flask.request.headers.get("Range")))
        return ("", status) if (status := refuse()) else flask.send_from_directory(folder, name)

    return running(make_server("127.0.0.1", 0, app, threaded=True))


def http_server_without_ranges(folder):
    """What `python -m http.server` runs."""
    return running(ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)))


def s3_server():
    return running(make_server("127.0.0.1", 0, DomainDispatcherApplication(create_backend_app), threaded=True))


class FlakyProxy(socketserver.ThreadingTCPServer):
    """Passes a random number of bytes on each connection, then cuts it or, less often, goes silent."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port, most_bytes, spare_some=False):
        """Without ranges, a file longer than `most_bytes` can come only over a connection that is spared."""
        super().__init__(("127.0.0.1", 0), None)
        self.spare_some = spare_some
        self.port, self.most_bytes, self.faults, self._connections = port, most_bytes, Counter(), count()

    def finish_request(self, client, _address):
        number = next(self._connections)
        allowance = 1 << 40 if self.spare_some and number % 3 == 0 else Random(number).randrange(self.most_bytes)
        with socket.create_connection(("127.0.0.1", self.port)) as server, suppress(OSError):
            asking = threading.Thread(target=self._pass_requests, args=(client, server), daemon=True)
            asking.start()
            while data := server.recv(65536):
                client.sendall(data[:allowance])
                if (allowance := allowance - len(data)) < 0:
                    fault = "stall" if self.faults.total() % 8 == 1 else "cut"
                    self.faults[fault] += 1
                    if fault == "stall":
                        asking.join()  # Until the client gives up.
                    break
            client.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _pass_requests(client, server):
        with suppress(OSError):
            while data := client.recv(65536):
                server.sendall(data)
