"""The server's HTTP connection, which offers each request to the lane before it parses it."""

import asyncio
import logging
import math
import time
from functools import partial
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from hetero.api.errors import CLIENT_LEFT, response_to
from hetero.api.monitoring.logs import current_request_id
from hetero.api.server.connection import BoundedConnection
from hetero.api.server.express.dialects import Reply, Write, lines_of, reply_of
from hetero.api.server.express.heads import HEAD_END, MOST_HEAD_BYTES
from hetero.api.server.express.lane import Lane, Pass
from hetero.api.v1.codec import size_of_answer
from hetero.errors import HeteroError
from hetero.service.batching import Inference
from hetero.service.merging import Values
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.settings import SMALL_BYTES

logger = logging.getLogger("hetero.api.express.connection")  # its released name

_HEAD_END_BYTES = len(HEAD_END)
_ID_NAME = b"x-request-id: "
_BODY_SECONDS = 0.1  # many clients send a head by itself; a slower body is the application's


class Connection(BoundedConnection):
    """At any time the connection belongs to uvicorn, or to one request in the lane, or is idle."""

    # Side by side, since each connection is out of the cache by the time of its next request.
    __slots__ = (
        *("_answered", "_held", "_is_last", "_lane", "_pass"),
        *("_inference", "_served", "_started", "_write", "_common_headers", "_common_lines"),
    )

    # Of the request in the lane.
    _served: ServedPipeline
    _write: Write
    _started: float

    def __init__(self, lane: Lane, **arguments: Any) -> None:
        super().__init__(lane.service.settings.deadline, lane.answers, **arguments)
        self._lane = lane
        self._pass: Pass | None = None
        self._inference: Inference | None = None
        self._held = b""  # read, but given to nobody yet
        self._holding: asyncio.TimerHandle | None = None
        self._is_last = False
        self._answered = -math.inf  # when the lane last did
        self._common_headers: list[tuple[bytes, bytes]] = []
        self._common_lines = b""

    def data_received(self, data: bytes) -> None:
        if self._pass is not None:  # the next request, sent ahead
            self._held += data
            self.flow.pause_reading()
            return
        if self._held:
            data = self._take_held() + data
        if not self._enter_lane(data):
            super().data_received(data)

    def timeout_keep_alive_handler(self) -> None:
        """The lane lets this timer run, since setting one costs a tenth of a request."""
        is_busy = self._pass or self._held or self.flow.write_paused
        idle = 0 if is_busy else time.monotonic() - self._answered
        if idle < self.timeout_keep_alive:
            self._close_if_idle_in(self.timeout_keep_alive - idle)
        else:
            super().timeout_keep_alive_handler()

    def connection_lost(self, exc: Exception | None) -> None:
        self._take_held()
        if self._pass is not None:
            if self._inference is not None:
                self._served.withdraw(self._inference)
            self._record(CLIENT_LEFT)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._pass is not None:
            self._is_last = True
            return
        self._hand_over()
        super().shutdown()

    def _enter_lane(self, data: bytes) -> bool:
        """False unless `data` is one request that the lane takes, or the start of one."""
        if self._is_parsing or self.flow.write_paused or self.flow.unparsed:
            return False
        if self.cycle is not None and not self.cycle.response_complete:
            return False
        head_length = data.find(HEAD_END, 0, MOST_HEAD_BYTES) + _HEAD_END_BYTES
        permit = self._lane.pass_for(data[:head_length])
        if permit is None:
            return False
        if len(data) - head_length != permit.body_length:
            if len(data) > head_length:  # several requests, or pieces that might trickle
                return False
            self._held, self._holding = data, self.loop.call_later(_BODY_SECONDS, self._hand_over)
            return True
        self._started, body = time.monotonic(), data[head_length:]
        served = self._lane.service.pipelines.get(permit.target.pipeline)
        if served is None or (inference := self._begin(served, permit, body)) is None:
            return False
        self._served, self._inference, self._pass = served, inference, permit
        self._expects_data = False
        return True

    def _begin(self, served: ServedPipeline, permit: Pass, body: bytes) -> Inference | None:
        try:
            served.check_room()
            question = permit.dialect.read(body, served.spec)
        except Exception:  # the application will meet it too, and answer or log it
            return None
        if question is None:
            return None
        inputs, outputs, self._write = question
        return served.infer_if_familiar(inputs, outputs, self._finish)

    def _finish(self, outputs: Values, error: BaseException | None) -> None:
        self._inference = None
        if error is None:
            self._write_answer(outputs)
        else:
            self._fail(error)

    def _write_answer(self, outputs: Values) -> None:
        try:
            size = size_of_answer(self._lane.service.settings, outputs)
            if size > SMALL_BYTES:
                self._lane.answers.take(size, room=1)
                writing = self.loop.run_in_executor(None, self._write, outputs, size)
                writing.add_done_callback(partial(self._finish_large, size))
                return
            reply = self._write(outputs, size)
        except Exception as failure:
            self._fail(failure)
        else:
            self._reply(200, *reply)

    def _finish_large(self, size: int, writing: "asyncio.Future[Reply]") -> None:
        self._lane.answers.release(size)  # the connection counts it from here on
        error = writing.exception()
        if self._pass is None:
            return  # the client has left
        if error is None:
            self._reply(200, *writing.result())
        else:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        assert self._pass is not None
        request_id = self._pass.given_id or self._lane.recorder.new_id()
        before = current_request_id.set(request_id.decode())
        if not isinstance(error, HeteroError):
            logger.error("a request failed", exc_info=error)
        response = response_to(error, "POST", self._pass.target.path)
        current_request_id.reset(before)
        self._reply(response.status_code, *reply_of(response), request_id)

    def _reply(self, status: int, lines: bytes, body: bytes, request_id: bytes = b"") -> None:
        request_id = self._record(status, request_id)
        if self._common_headers is not self.server_state.default_headers:  # the date has changed
            self._common_headers = self.server_state.default_headers
            self._common_lines = lines_of(self._common_headers)
        if self._is_last:
            lines += b"connection: close\r\n"
        transport = self.transport
        if transport.is_closing():
            return
        first, common = STATUS_LINE[status], self._common_lines
        transport.write(b"".join((first, lines, common, _ID_NAME, request_id, HEAD_END, body)))
        if self._is_last:
            transport.close()
        elif self._held:
            self.flow.resume_reading()
            self.loop.call_soon(self._hand_over)
        elif self.timeout_keep_alive_task is None:
            self._close_if_idle_in(self.timeout_keep_alive)

    def _record(self, status: int, request_id: bytes = b"") -> bytes:
        permit, recorder, self._pass = self._pass, self._lane.recorder, None
        assert permit is not None
        request_id = request_id or permit.given_id or recorder.new_id()
        self._answered = ended = time.monotonic()
        recorder.note((permit.target, request_id, status, self._started, ended, self.client))
        return request_id

    def _hand_over(self) -> None:
        if self._held and self._pass is None and not self.transport.is_closing():
            super().data_received(self._take_held())

    def _take_held(self) -> bytes:
        if self._holding is not None:
            self._holding.cancel()
        held, self._held, self._holding = self._held, b"", None
        return held
