"""Closes connections that never finish a request's headers. uvicorn itself would keep them for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEADER_SECONDS = 10


class HeaderTimeoutProtocol(H11Protocol):
    """HTTP/1.1 with a deadline for each request's headers, from the connection's start or the previous response.

    The deadline also ends a body that keeps trickling in after its request was refused.
    """

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()  # First, since the base class may start a pipelined request.
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        previous_request = self.cycle

        def close_unless_begun() -> None:
            if self.cycle is previous_request:
                self.transport.close()

        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = self.loop.call_later(MAX_HEADER_SECONDS, close_unless_begun)
