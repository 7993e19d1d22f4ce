"""The server's two pages, one to try the model on and the API's reference, and their scripts."""

import json
import os
import re
from importlib.resources import files
from pathlib import PurePosixPath
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse

from data_pipelines.files import user_path
from data_pipelines.pages import render_page
from data_pipelines.storage.urls import is_remote, shown
from vlp.search import storable
from vlp.serve.openapi import Schema
from vlp.serve.reference import operations

_INSIDE_A_RUN = re.compile(r"model|checkpoints|step-\d+")


def page_router(name: str, settings: dict[str, Any], schema: Schema) -> APIRouter:
    """`settings` go to the page's script, which so needs no request to start."""
    values: dict[str, Any] = {"model_name": public_name(name), "settings": settings}
    try_page = render_page("vlp.serve", "try.html", **values)
    docs_page = render_page(
        "vlp.serve",
        "docs.html",
        limits=schema["info"]["description"],
        operations=[(operation, json.dumps(operation.response)) for operation in operations(schema)],
        **values,
    )
    scripts = {file.name: file.read_bytes() for file in files("vlp.serve").joinpath("scripts").iterdir()}
    router = APIRouter(include_in_schema=False)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> HTMLResponse:
        return HTMLResponse(storable(try_page))

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs() -> HTMLResponse:
        return HTMLResponse(storable(docs_page))

    @router.get("/scripts/{file_name}")
    async def script(file_name: str) -> Response:
        if file_name not in scripts:
            raise HTTPException(404)
        return Response(scripts[file_name], media_type="text/javascript")

    return router


def public_name(name: str) -> str:
    """A model's name without the folders, the bucket or the credentials that lead to it."""
    if is_remote(name):
        return _from_run_on(shown(name).partition("://")[2])
    parts = [name] if user_path(name).exists() else name.split(":")  # open_clip's is ARCHITECTURE:FILE.
    return ":".join(
        _from_run_on(os.path.abspath(user_path(part))) if part.startswith(("/", "~", ".")) else part for part in parts
    )


def _from_run_on(path: str) -> str:
    """The last name of a path, and as many before it as it takes to tell one run's `model` from another's."""
    parts = PurePosixPath(path).parts
    first = len(parts) - 1
    while first > 1 and _INSIDE_A_RUN.fullmatch(parts[first]):
        first -= 1
    return "/".join(parts[first:])
