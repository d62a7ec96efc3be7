"""uvicorn's HTTP connection, with bounds on the time and the memory that a client can take."""

import asyncio
import logging
from collections.abc import Collection
from typing import Any

import orjson
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from hetero.api.codecs.bodies import BODY_ERROR
from hetero.api.middleware.budgets import Budget
from hetero.api.server.send_queue import SendQueue
from hetero.errors import HeteroError, TooLargeError, UnreadableError

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 * 1024
MIN_BYTES_PER_SECOND = 4096
CHECK_SECONDS = 0.25

_MIN_STALL_SECONDS = 2.0  # a network's own hiccups must not count, however short the deadline
_LINGER_SECONDS = 1.0  # an idle client never answers the end of TLS, and would hold up a stop
_PARSED_BYTES = 16 * 1024  # at a time, since a parsed head may take a hundred times its size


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
    """Serves one request at a time, and the next only once the last answer has left.

    It closes the connection if the head is too long, or if the client sends or reads too slowly.
    """

    # With these beside uvicorn's own, Python would give each connection a slower kind of dict.
    __slots__ = (
        *("_answers", "_download", "_stall_seconds", "_running", "_sending", "_upload"),
        *("_body_left", "_head_bytes", "_is_answer_leaving", "_is_in_body", "_received"),
        *("_expects_data", "_is_parsing", "_lingered"),
    )

    flow: _BoundedFlowControl

    def __init__(self, deadline: float, answers: Budget, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._stall_seconds = max(deadline, _MIN_STALL_SECONDS)
        self._answers = answers
        self._upload, self._download = RateMonitor(), RateMonitor()
        self._lingered = 0.0
        self._received = 0
        self._head_bytes = 0
        self._body_left = 0
        self._expects_data = True
        self._is_parsing = False
        self._is_in_body = False
        self._is_answer_leaving = False
        self._running: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._sending = SendQueue(transport, self._answers)
        super().connection_made(self._sending)  # type: ignore[arg-type]
        self.flow = _BoundedFlowControl(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._sending.discard()
        self._unset_keepalive_if_required()
        self.flow.unparsed = b""
        self.pipeline.clear()
        if self._running is not None and not self._running.response_complete:
            self._running.disconnected = True  # uvicorn tells only the request that came last
            self._running.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self.flow.unparsed += data
        self._parse()

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the transport open until the queue is empty, which TLS does not allow."""
        if self._sending.is_paused and self.scheme == "http":
            self._sending.close()
            return True
        return False

    def on_message_begin(self) -> None:
        self._is_parsing = self._expects_data = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_body, self._head_bytes = True, 0
        self._body_left = int(dict(self.headers).get(b"content-length", 0))
        super().on_headers_complete()
        if not self.pipeline:
            self._running = self.cycle

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_left -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_parsing = self._is_in_body = self._expects_data = False
        self._head_bytes = self._body_left = 0
        self._upload.seconds_behind = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._is_answer_leaving = self._sending.is_paused
        if self._is_answer_leaving:
            return
        if self.pipeline:
            self._running = self.pipeline[-1][0]
        super().on_response_complete()
        self._parse()

    def pause_writing(self) -> None:
        self._sending.is_paused = True
        super().pause_writing()

    def resume_writing(self) -> None:
        self._sending.resume()
        if self._sending.is_paused:
            return
        super().resume_writing()
        if self._is_answer_leaving:
            self.on_response_complete()
        else:
            self._parse()

    def check_progress(self) -> None:
        """Called every `CHECK_SECONDS`. Ends the connection if its client has stalled."""
        if self._sending.is_waiting():
            self._lingered = self._lingered + CHECK_SECONDS if self._sending.is_lingering() else 0
            seconds_behind = self._download.update(self._sending.delivered())
            if seconds_behind > self._stall_seconds or self._lingered > _LINGER_SECONDS:
                self._cut_off()
            return
        self._download.seconds_behind = 0
        if not self._is_waiting_for_data():
            self._upload.seconds_behind = 0
        elif self._upload.update(self._received) > self._stall_seconds:
            self._give_up_waiting()

    def _parse(self) -> None:
        """Feed the parser until a request has to wait. Reading pauses while bytes are left over."""
        if not (data := self.flow.unparsed):
            return
        start, self.flow.unparsed = 0, b""
        self.flow.resume_reading()
        while start < len(data) and not (
            self.pipeline or self._sending.is_paused or self._sending.is_closing()
        ):
            piece = data[start : start + max(self._body_left, _PARSED_BYTES)]
            start += len(piece)
            self._expects_data = True
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                cause = f"the request's address and headers are over {MAX_HEAD_BYTES:,} bytes"
                self._refuse(431, TooLargeError(f"{cause}; send shorter ones"))
        if start < len(data):
            self.flow.unparsed = data[start:]
            self.flow.pause_reading()
        elif not (self._expects_data or self._is_serving()):  # it was answered before its end came
            self._close_if_idle_in(self.timeout_keep_alive)

    def _close_if_idle_in(self, seconds: float) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(
            seconds, self.timeout_keep_alive_handler
        )

    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_waiting_for_data(self) -> bool:
        if not self._expects_data or self.flow.read_paused:
            return False
        if self._is_in_body:
            return not (self.pipeline or self.cycle.waiting_for_100_continue)
        return not self._is_serving()

    def _give_up_waiting(self) -> None:
        fault = (
            f"stopped for {self._stall_seconds:g} s, or came at under "
            f"{MIN_BYTES_PER_SECOND:,} bytes a second; send it again"
        )
        if self._is_serving():
            self.scope[BODY_ERROR] = UnreadableError(f"the body {fault}")  # type: ignore[literal-required]
            self.cycle.keep_alive = False
            self.cycle.message_event.set()
        elif self._is_parsing:
            self._refuse(408, UnreadableError(f"the request's head {fault}"))
        else:
            self._sending.close()

    def _refuse(self, status: int, error: HeteroError) -> None:
        """Answer a request that the application has not seen, and close the connection."""
        logger.info("closed the connection from %s: %s", self._client_host(), error)
        if not (self._is_in_body or self._is_serving()):
            body = orjson.dumps({"error": str(error), "code": error.code})
            self._sending.write(
                b"%bcontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b" % (STATUS_LINE[status], len(body), body)
            )
        self._sending.close()

    def _cut_off(self) -> None:
        if self._sending.is_paused:
            logger.warning(
                "closed the connection from %s: it read no more of its answer for %g s, "
                "or read under %d bytes a second",
                *(self._client_host(), self._stall_seconds, MIN_BYTES_PER_SECOND),
            )
        self._sending.abort()

    def _client_host(self) -> str:
        return self.client[0] if self.client else "an unknown client"
