"""The limits on an HTTP connection that uvicorn does not set: left alone, it waits and buffers for ever."""

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jetstream_pt.serving.settings import STALL_SECONDS

MAX_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    """Closed when its client stops reading, sends endless headers, or does not get to the end of them."""

    _header_bytes = 0
    _idle: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # The kernel alone can tell a slow reader from a stopped one, and it sees beneath TLS.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, option, int(1000 * STALL_SECONDS))
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._idle:
            self._idle.cancel()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.transport.is_closing():
            self._await_request()

    def _await_request(self) -> None:
        """uvicorn's own timer starts only after a response, and any byte stops it."""
        if self._idle:
            self._idle.cancel()
        self._idle = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
