"""uvicorn's HTTP connection, which offers each request to the lane before it parses it."""

import asyncio
import logging
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from hetero.api.bodies import SMALL_BYTES
from hetero.api.errors import CLIENT_LEFT, response_to
from hetero.api.express.dialects import Reply, Write, reply_of
from hetero.api.express.heads import HEAD_END, MOST_HEAD_BYTES
from hetero.api.express.lane import Lane, Pass
from hetero.api.messages import size_of_answer
from hetero.api.observe.logs import current_request_id
from hetero.errors import HeteroError
from hetero.service.batching import Inference, Values
from hetero.service.served import ServedPipeline

logger = logging.getLogger(__name__)

_BODY_SECONDS = 0.1  # many clients send a head by itself; a slower body is the application's


class Connection(HttpToolsProtocol):
    """At any time the connection belongs to uvicorn, or to one request in the lane, or is idle."""

    # Of the request in the lane.
    _served: ServedPipeline
    _write: Write
    _id: bytes
    _started: float

    def __init__(self, lane: Lane, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._lane = lane
        self._pass: Pass | None = None
        self._inference: Inference | None = None
        self._held = b""  # read, but given to nobody yet
        self._holding: asyncio.TimerHandle | None = None
        self._is_parsing = False
        self._is_last = False

    def data_received(self, data: bytes) -> None:
        if self._pass is not None:  # the next request, sent ahead
            self._held += data
            self.flow.pause_reading()
            return
        if self._held:
            data = self._take_held() + data
        if not self._enter_lane(data):
            super().data_received(data)

    def on_message_begin(self) -> None:
        self._is_parsing = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._is_parsing = False
        super().on_message_complete()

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
        if self._is_parsing or self.flow.write_paused:
            return False
        if self.cycle is not None and not self.cycle.response_complete:
            return False
        head_length = data.find(HEAD_END, 0, MOST_HEAD_BYTES) + len(HEAD_END)
        permit = self._lane.pass_for(data[:head_length])
        if permit is None or len(data) > head_length + permit.body_length:
            return False
        self._unset_keepalive_if_required()
        if len(data) < head_length + permit.body_length:
            if len(data) > head_length:  # it comes in pieces, and might trickle
                return False
            self._held, self._holding = data, self.loop.call_later(_BODY_SECONDS, self._hand_over)
            return True
        return self._begin(permit, data[head_length:])

    def _begin(self, permit: Pass, body: bytes) -> bool:
        self._started = time.perf_counter()
        try:
            served = self._served = self._lane.service.get(permit.pipeline)
            served.check_room()
            question = permit.dialect.read(body, served.spec)
        except Exception:  # the application will meet it too, and answer or log it
            return False
        if question is None:
            return False
        inputs, outputs, self._write = question
        self._inference = served.infer_if_familiar(inputs, outputs, self._finish)
        if self._inference is None:
            return False
        self._pass, self._id = permit, permit.given_id or self._lane.ledger.new_id()
        return True

    def _finish(self, outputs: Values, error: BaseException | None) -> None:
        self._inference = None
        if error is not None:
            self._fail(error)
            return
        try:
            size = size_of_answer(self._lane.service.settings, outputs)
            if size > SMALL_BYTES:
                writing = self.loop.run_in_executor(None, self._write, outputs, size)
                writing.add_done_callback(self._finish_large)
                return
            reply = self._write(outputs, size)
        except Exception as failure:
            self._fail(failure)
        else:
            self._reply(200, reply)

    def _finish_large(self, writing: "asyncio.Future[Reply]") -> None:
        error = writing.exception()
        if self._pass is None:
            return  # the client has left
        if error is None:
            self._reply(200, writing.result())
        else:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        assert self._pass is not None
        before = current_request_id.set(self._id.decode())
        if not isinstance(error, HeteroError):
            logger.error("a request failed", exc_info=error)
        response = response_to(error, "POST", self._pass.path)
        current_request_id.reset(before)
        self._reply(response.status_code, reply_of(response))

    def _reply(self, status: int, reply: Reply) -> None:
        lines, body = reply
        for header in self.server_state.default_headers:
            lines += b"%b: %b\r\n" % header
        if self._is_last:
            lines += b"connection: close\r\n"
        if not self.transport.is_closing():
            self.transport.write(
                b"%b%bx-request-id: %b\r\n\r\n%b" % (STATUS_LINE[status], lines, self._id, body)
            )
        self._record(status)
        if self._is_last:
            self.transport.close()
        self.on_response_complete()
        if self._held:
            self.loop.call_soon(self._hand_over)

    def _record(self, status: int) -> None:
        permit, self._pass = self._pass, None
        assert permit is not None
        seconds = time.perf_counter() - self._started
        self._lane.ledger.record(
            self._id,
            "POST",
            permit.route,
            permit.path,
            permit.pipeline,
            status,
            seconds,
            self.client,
        )

    def _hand_over(self) -> None:
        if self._held and self._pass is None and not self.transport.is_closing():
            super().data_received(self._take_held())

    def _take_held(self) -> bytes:
        if self._holding is not None:
            self._holding.cancel()
        held, self._held, self._holding = self._held, b"", None
        return held
