"""Ranged reads over http(s). One try each: `retry` makes the others."""

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from data_pipelines.errors import InputError
from data_pipelines.storage.retry import timeout
from data_pipelines.storage.urls import Stat, shown

if TYPE_CHECKING:
    import requests

CONNECTIONS = 16
_WORTH_RETRYING = (408, 425, 429)


def stat(url: str) -> Stat:
    """Asks for one byte: a signed URL is good for GET alone, and only an answer shows whether ranges work."""
    with _get(url, 0, 1) as reply:
        ranges = reply.status_code == 206
        size = reply.headers.get("Content-Range" if ranges else "Content-Length", "").rpartition("/")[2]
        version = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
        if reply.status_code == 416:
            return Stat(0, version, ranges=True)
        return Stat(int(size) if size.isdecimal() else None, version, ranges and size.isdecimal())


def chunks(url: str, start: int, stop: int | None) -> Iterator[bytes]:
    with _get(url, start, stop) as reply:
        if reply.status_code == 416:  # Nothing is left from there.
            return
        stated = re.match(r"bytes (\d+)-\d+/(\d*)", reply.headers.get("Content-Range", ""))
        position = int(stated[1]) if stated else 0  # A server may ignore the range, and send the whole file.
        if position > start:
            raise ConnectionError("the reply starts at another byte")
        while chunk := reply.raw.read1(1 << 20):
            if wanted := chunk[max(0, start - position) : None if stop is None else max(0, stop - position)]:
                yield wanted
            position += len(chunk)
            if stop is not None and position > stop:
                return
        if stop is None and stated and position < int(stated[2] or 0):
            raise ConnectionError("the reply ended early")


def _get(url: str, start: int, stop: int | None) -> "requests.Response":
    headers = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}", "Accept-Encoding": "identity"}
    reply = _session(os.getpid()).get(url, headers=headers, stream=True, timeout=timeout())
    status = reply.status_code
    if status in (200, 206, 416):
        return reply
    reply.close()
    if status in (404, 410):
        raise FileNotFoundError
    if status in (401, 403):
        raise PermissionError
    if status >= 500 or status in _WORTH_RETRYING:
        raise ConnectionError(f"the server answers {status}")
    raise InputError(f"Cannot read {shown(url)}: the server answers {status}.")


@cache
def _session(_process: int) -> "requests.Session":
    """One for each process, because a forked worker must not share its parent's connections."""
    import requests.adapters

    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS))
    return session
