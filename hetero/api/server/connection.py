"""uvicorn's HTTP connection, with bounds on the time and the memory that a client can take.

uvicorn has no such bounds, and no public way to add them. This file builds on its private names,
and so pyproject.toml bounds its version.
"""

import asyncio
import logging
from collections.abc import Collection
from typing import Any, Literal

import msgspec
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from hetero.api.request import BODY_ERROR, CLIENT_LEFT, TASK_TO_CANCEL
from hetero.api.server.transport import MeteredTransport
from hetero.errors import HeteroError, TooLargeError, UnreadableError
from hetero.service.settings import SMALL_BYTES

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 * 1024
MIN_BYTES_PER_SECOND = 4096
IDLE_SECONDS = 75  # longer than proxies and clients keep their connections, so they close first
CHECK_SECONDS = 0.25

_MIN_STALL_SECONDS = 2.0  # a network's own hiccups must not count, however short the deadline
_LINGER_SECONDS = 1.0  # an idle client never answers the end of TLS, and would hold up a stop
_PARSED_BYTES = 16 * 1024  # at a time, since a parsed head may take a hundred times its size

_Expecting = Literal["request", "head", "body", "nothing"]
"""What the client has yet to send. Between a whole request and the next byte, it owes nothing."""


def watch_for_stalls(connections: Collection[Any]) -> None:
    """From now on, end the connections whose clients stall. A timer for each would cost more."""
    asyncio.get_running_loop().call_later(CHECK_SECONDS, watch_for_stalls, connections)
    for connection in list(connections):
        connection.check_progress()


class RateMonitor:
    """How many seconds a client lags behind `MIN_BYTES_PER_SECOND`. Going faster builds no credit.

    Time is counted in checks, so that a client is not blamed while the server itself is held up.
    """

    def __init__(self) -> None:
        self.seconds_behind = 0.0
        self._position = 0

    def update(self, position: int) -> float:
        """Call it once a check, with the bytes moved so far. Returns the seconds behind."""
        earned = max(position - self._position, 0) / MIN_BYTES_PER_SECOND
        self._position = position
        self.seconds_behind = max(self.seconds_behind + CHECK_SECONDS - earned, 0)
        return self.seconds_behind


class _BoundedFlowControl(FlowControl):
    """Stays paused while bytes wait unparsed. uvicorn's own would buffer without limit."""

    unparsed = b""

    def resume_reading(self) -> None:
        if not self.unparsed:
            super().resume_reading()


class BoundedConnection(HttpToolsProtocol):
    """Closes the connection if a head is too long, or if the client sends or reads too slowly.

    Requests that are sent ahead wait in the network until the one before has been answered.
    """

    flow: _BoundedFlowControl
    transport: MeteredTransport  # type: ignore[assignment]

    def __init__(self, deadline: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._stall_seconds = max(deadline, _MIN_STALL_SECONDS)
        self._upload, self._download = RateMonitor(), RateMonitor()
        self._idle_seconds = self._lingered_seconds = 0.0
        self._received_bytes = 0
        self._head_bytes = 0
        self._expecting: _Expecting = "request"
        # uvicorn's `cycle` is the request parsed last, which may be waiting behind this one.
        self._running: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        transport.set_write_buffer_limits(SMALL_BYTES)
        super().connection_made(MeteredTransport(transport))  # type: ignore[arg-type]
        self.flow = _BoundedFlowControl(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.flow.unparsed = b""
        self.pipeline.clear()
        if self._running is not None and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
            scope: Any = self._running.scope
            scope[CLIENT_LEFT] = True
            if TASK_TO_CANCEL in scope:
                scope[TASK_TO_CANCEL].cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        self.flow.unparsed += data
        self._parse()

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the transport open for the rest of an answer, which TLS does not allow."""
        running = self._running
        if running is None or running.response_complete or not running.response_started:
            self.transport.close()
            return False
        running.keep_alive = False
        return self.scheme == "http"

    def on_message_begin(self) -> None:
        self._expecting = "head"
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._expecting, self._head_bytes = "body", 0
        super().on_headers_complete()
        if not self.pipeline:
            self._running = self.cycle

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._expecting, self._head_bytes = "nothing", 0
        self._upload.seconds_behind = 0
        super().on_message_complete()
        if self.flow.read_paused and not self.pipeline:  # or a client could leave unnoticed
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        """With no request waiting, uvicorn's own would only set a timer for an idle connection."""
        if self.pipeline:
            self._running = self.pipeline[-1][0]
            super().on_response_complete()
        self._idle_seconds = 0
        self.flow.resume_reading()
        self._parse()

    def check_progress(self) -> None:
        """Called every `CHECK_SECONDS`. Ends the connection if its client is idle or stalled."""
        if self.transport.get_write_buffer_size() or self.transport.is_closing():
            self._check_download()
            return
        self._download.seconds_behind = 0
        if self._expecting == "nothing" and not self._is_serving():
            self._idle_seconds += CHECK_SECONDS
            if self._idle_seconds > IDLE_SECONDS:
                self.transport.close()
        elif not self._is_waiting_for_client():
            self._upload.seconds_behind = 0
        elif self._upload.update(self._received_bytes) > self._stall_seconds:
            self._end_stalled_upload()

    def _parse(self) -> None:
        """Feed the parser until a request has to wait. Reading pauses while bytes are left over."""
        if not (data := self.flow.unparsed):
            return
        start, self.flow.unparsed = 0, b""
        self.flow.resume_reading()
        while start < len(data) and not (self.pipeline or self.transport.is_closing()):
            piece = data[start : start + _PARSED_BYTES]
            start += len(piece)
            if self._expecting == "nothing":  # blank lines begin no head, yet must not hold it open
                self._expecting = "request"
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                cause = f"the request's address and headers are over {MAX_HEAD_BYTES:,} bytes"
                self._refuse(431, TooLargeError(f"{cause}; send shorter ones"))
        if start < len(data):
            self.flow.unparsed = data[start:]
            self.flow.pause_reading()

    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_waiting_for_client(self) -> bool:
        if self._expecting == "nothing" or self.flow.read_paused:
            return False
        if self._expecting == "body":
            return not (self.pipeline or self.cycle.waiting_for_100_continue)
        return not self._is_serving()

    def _end_stalled_upload(self) -> None:
        fault = (
            f"stopped for {self._stall_seconds:g} s, or came at under "
            f"{MIN_BYTES_PER_SECOND:,} bytes a second; send it again"
        )
        if self._is_serving():
            self.scope[BODY_ERROR] = UnreadableError(f"the body {fault}")  # type: ignore[literal-required]
            self.cycle.keep_alive = False
            self.cycle.message_event.set()
        elif self._expecting == "request":
            self.transport.close()
        else:
            self._refuse(408, UnreadableError(f"the request's head {fault}"))

    def _check_download(self) -> None:
        is_lingering = self.transport.is_closing() and not self.transport.undelivered()
        self._lingered_seconds = self._lingered_seconds + CHECK_SECONDS if is_lingering else 0
        if self._lingered_seconds > _LINGER_SECONDS:
            self.transport.abort()
        elif self._download.update(self.transport.delivered()) > self._stall_seconds:
            logger.warning(
                "closed the connection from %s: it read no more of its answer for %g s, "
                "or read under %d bytes a second",
                *(self._client_host(), self._stall_seconds, MIN_BYTES_PER_SECOND),
            )
            self.transport.reset()

    def _refuse(self, status: int, error: HeteroError) -> None:
        """Answer a request that the application has not seen, and close the connection."""
        logger.info("closed the connection from %s: %s", self._client_host(), error)
        if not (self._expecting == "body" or self._is_serving()):
            body = msgspec.json.encode({"error": str(error), "code": error.code})
            self.transport.write(
                b"%bcontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b" % (STATUS_LINE[status], len(body), body)
            )
        self.transport.close()

    def _client_host(self) -> str:
        return self.client[0] if self.client else "an unknown client"
