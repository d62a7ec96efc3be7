"""The server's HTTP connection, which offers each request to the lane before it parses it."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from hetero.api.codecs.interface import EncodeOutputs
from hetero.api.codecs.limits import size_of_answer
from hetero.api.codecs.replies import Reply
from hetero.api.errors import CLIENT_LEFT, response_to
from hetero.api.monitoring.logs import current_request_id
from hetero.api.monitoring.recorder import RequestRecorder
from hetero.api.server.connection import BoundedConnection
from hetero.api.server.express.heads import HEAD_END, MOST_HEAD_BYTES
from hetero.api.server.express.router import ExpressRouter, RouteMatch
from hetero.errors import HeteroError
from hetero.service.request_queue import Inference
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.service import Service
from hetero.service.settings import SMALL_BYTES
from hetero.service.signatures import Values

logger = logging.getLogger(__name__)

_HEAD_END_BYTES = len(HEAD_END)
_ID_NAME = b"x-request-id: "
_CONTENT_LINES = b"content-length: %d\r\ncontent-type: %b\r\n"
_BODY_SECONDS = 0.1  # many clients send a head by itself; a slower body is the application's


class ExpressConnection(BoundedConnection):
    """At any time the connection belongs to uvicorn, or to one request in the lane, or is idle.

    A request in the lane goes through `_enter_lane`, `_on_end`, `_send_reply` and `_send`.
    """

    # Slots lie side by side, and a connection is out of the CPU's cache by its next request.
    __slots__ = (
        *("_held", "_is_last", "_last_answered", "_match", "_recorder", "_router", "_service"),
        *("_inference", "_served", "_started", "_encode", "_common_headers", "_common_lines"),
    )

    # Of the request in the lane.
    _served: ServedPipeline
    _encode: EncodeOutputs
    _started: float

    def __init__(self, app: FastAPI, router: ExpressRouter, **arguments: Any) -> None:
        service: Service = app.state.service
        super().__init__(service.settings.deadline, app.state.budgets.answers, **arguments)
        self._service = service
        self._recorder: RequestRecorder = app.state.recorder
        self._router = router
        self._match: RouteMatch | None = None  # set while a request is in the lane
        self._inference: Inference | None = None  # set while the pipeline has it
        self._held = b""  # read, but given to neither the lane nor uvicorn yet
        self._hold_timer: asyncio.TimerHandle | None = None
        self._is_last = False  # the server is shutting down
        self._last_answered = -math.inf  # by the lane
        self._common_headers: list[tuple[bytes, bytes]] = []
        self._common_lines = b""

    def data_received(self, data: bytes) -> None:
        if self._match is not None:  # the next request, sent ahead
            self._held += data
            self.flow.pause_reading()
            return
        if self._held:
            data = self._take_held() + data
        if not self._enter_lane(data):
            super().data_received(data)

    def timeout_keep_alive_handler(self) -> None:
        """Close the connection if it has been idle for long enough, or else set the timer again.

        The lane does not reset the timer for each request: that would cost a tenth of one.
        """
        is_busy = self._match or self._held or self.flow.write_paused
        idle = 0 if is_busy else time.monotonic() - self._last_answered
        if idle < self.timeout_keep_alive:
            self._close_if_idle_in(self.timeout_keep_alive - idle)
        else:
            super().timeout_keep_alive_handler()

    def connection_lost(self, exc: Exception | None) -> None:
        self._take_held()
        if self._match is not None:
            if self._inference is not None:
                self._served.withdraw(self._inference)
            self._leave_lane(CLIENT_LEFT)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._match is not None:
            self._is_last = True
            return
        self._hand_to_uvicorn()
        super().shutdown()

    def _enter_lane(self, data: bytes) -> bool:
        """False unless `data` is one request that the lane takes, or the start of one."""
        if self._is_parsing or self.flow.write_paused or self.flow.unparsed:
            return False
        if self.cycle is not None and not self.cycle.response_complete:
            return False
        head_length = data.find(HEAD_END, 0, MOST_HEAD_BYTES) + _HEAD_END_BYTES
        match = self._router.match(data[:head_length])
        if match is None:
            return False
        if len(data) - head_length != match.body_length:
            if len(data) > head_length:  # several requests, or pieces that might trickle
                return False
            self._held = data
            self._hold_timer = self.loop.call_later(_BODY_SECONDS, self._hand_to_uvicorn)
            return True
        self._started = time.monotonic()
        try:
            served = self._service.pipelines[match.labels.pipeline]
            served.check_capacity()  # under overload, do not pay for decoding
            decoded = match.codec.decode_plain(data[head_length:], served.spec)
            if decoded is None:
                return False
            inputs, outputs, self._encode = decoded
            self._inference = served.submit(inputs, outputs, self._on_end)
        except Exception:  # the application will meet it too, and answer or log it
            return False
        self._served, self._match, self._expects_data = served, match, False
        return True

    def _on_end(self, outputs: Values, error: BaseException | None) -> None:
        self._inference = None
        if error is not None:
            self._send_error(error)
            return
        try:
            size = size_of_answer(self._service.settings, outputs)
            if size > SMALL_BYTES:
                self._answers.take(size, room=1)
                encoding = self.loop.run_in_executor(None, self._encode, outputs, size)
                encoding.add_done_callback(partial(self._on_encoded_in_thread, size))
                return
            reply = self._encode(outputs, size)
        except Exception as failure:
            self._send_error(failure)
        else:
            self._send_reply(reply)

    def _on_encoded_in_thread(self, size: int, encoding: "asyncio.Future[Reply]") -> None:
        self._answers.release(size)  # the send queue counts it from here on
        error = encoding.exception()
        if self._match is None:
            return  # the client has left
        if error is None:
            self._send_reply(encoding.result())
        else:
            self._send_error(error)

    def _send_reply(self, reply: Reply) -> None:
        lines = _CONTENT_LINES % (sum(map(len, reply.parts)), reply.media_type)
        self._send(200, _lines_of(reply.headers) + lines if reply.headers else lines, reply.parts)

    def _send_error(self, error: BaseException) -> None:
        assert self._match is not None
        request_id = self._match.request_id or self._recorder.new_id()
        before = current_request_id.set(request_id.decode())
        if not isinstance(error, HeteroError):
            logger.error("a request failed", exc_info=error)
        response = response_to(error, "POST", self._match.labels.path)
        current_request_id.reset(before)
        self._send(
            response.status_code, _lines_of(response.raw_headers), [response.body], request_id
        )

    def _send(
        self, status: int, lines: bytes, body: Sequence[bytes | memoryview], request_id: bytes = b""
    ) -> None:
        """Write the response, whose own headers are `lines`, and get ready for the next request."""
        request_id = self._leave_lane(status, request_id)
        if self._common_headers is not self.server_state.default_headers:  # the date has changed
            self._common_headers = self.server_state.default_headers
            self._common_lines = _lines_of(self._common_headers)
        if self._is_last:
            lines += b"connection: close\r\n"
        transport = self.transport
        if transport.is_closing():
            return
        first, common = STATUS_LINE[status], self._common_lines
        transport.write(b"".join((first, lines, common, _ID_NAME, request_id, HEAD_END, *body)))
        if self._is_last:
            transport.close()
        elif self._held:
            self.flow.resume_reading()
            self.loop.call_soon(self._hand_to_uvicorn)
        elif self.timeout_keep_alive_task is None:
            self._close_if_idle_in(self.timeout_keep_alive)

    def _leave_lane(self, status: int, request_id: bytes = b"") -> bytes:
        """Record the request for the metrics and the log. Returns its id."""
        match, recorder, self._match = self._match, self._recorder, None
        assert match is not None
        request_id = request_id or match.request_id or recorder.new_id()
        self._last_answered = ended = time.monotonic()
        recorder.record((match.labels, request_id, status, self._started, ended, self.client))
        return request_id

    def _hand_to_uvicorn(self) -> None:
        if self._held and self._match is None and not self.transport.is_closing():
            super().data_received(self._take_held())

    def _take_held(self) -> bytes:
        if self._hold_timer is not None:
            self._hold_timer.cancel()
        held, self._held, self._hold_timer = self._held, b"", None
        return held


def _lines_of(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])
