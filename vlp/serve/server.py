"""Runs the server."""

import ipaddress
import socket
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI

from data_pipelines.errors import InputError
from data_pipelines.progress import console
from vlp.api.load import load
from vlp.search import Embeddings
from vlp.serve.app import create_app
from vlp.serve.connections import HeaderTimeoutProtocol


def run(
    name: str,
    precision: Literal["fp32", "bf16", "int8"],
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    index: Path | None = None,
    exact: bool = False,
    mask_model: str | None = None,
) -> None:
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""):
        raise InputError("The API key must be ASCII text that does not start or end with a space.")
    embeddings = Embeddings(index, exact) if index else None  # Before the model, which takes longer to fail.
    model = load(name, precision=precision, mask_model=mask_model)
    app = create_app(model, api_key, max_queue, name, embeddings)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --port or --host."
        ) from error
    address, port = listener.getsockname()[:2]
    if not api_key and not ipaddress.ip_address(address).is_loopback:
        exposed = "use the model and see the indexed images" if index else "use the model"
        console.print(f"Warning: anyone who can reach this port can {exposed}. Set VLP_API_KEY.")
    url_host = f"[{address}]" if ":" in address else address
    console.print(f"Serving {name} at http://{url_host}:{port}")
    http_server(app).run([listener])


def http_server(app: FastAPI) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(app, http=HeaderTimeoutProtocol, log_level="warning"))
