"""The server's log on stderr: one line an event, as JSON or text, with the request's id.

Lines pass through a queue to a thread, so that a reader of stderr that falls behind holds up no
request. The oldest lines are lost instead, as are those that stderr refuses. They are counted, and
the log says so when it can.
"""

import atexit
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

Event = dict[str, Any]
"""It starts with `time`, `level`, `logger` and `message`."""

current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_STDERR = 2
_WRITE_EVERY_SECONDS = 0.05
_FLUSH_SECONDS = 1.0
_MOST_UNWRITTEN = 100_000


def configure_logging(level: str, log_format: str = "json") -> None:
    """Other libraries, uvicorn among them, log only warnings and errors."""
    threshold = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(threshold, logging.WARNING), handlers=[log_writer], force=True)
    logging.getLogger("hetero").setLevel(threshold)
    logging.captureWarnings(True)
    log_writer.start(msgspec.json.encode if log_format == "json" else _as_text)


class LogWriter(QueueHandler):
    """Queues each event as a finished line, and writes the queue from a thread.

    A `QueueListener` would wake for every line, which costs as much as a third of a small request.
    """

    queue: deque[bytes]  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(deque(maxlen=_MOST_UNWRITTEN))  # type: ignore[arg-type]
        self._render: Callable[[Event], bytes] = msgspec.json.encode
        self._thread = threading.Thread(target=self._write_forever, name="hetero-log", daemon=True)
        self._wakeups: SimpleQueue[threading.Event | None] = SimpleQueue()
        self._dropped = 0  # because the queue was full
        self._failed = 0  # because a write failed
        self._reported = 0
        self._failure = ""
        self._is_mid_line = False

    @property
    def lost(self) -> int:
        return self._dropped + self._failed

    def start(self, render: Callable[[Event], bytes]) -> None:
        self._render = render
        self._thread.start()
        atexit.register(self.flush)

    def prepare(self, record: logging.LogRecord) -> Event:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _as_utf8(record.getMessage()),
        }
        if request_id := current_request_id.get():
            event["request_id"] = request_id
        if record.exc_info:
            event["traceback"] = _as_utf8(logging.Formatter().formatException(record.exc_info))
        return event

    def enqueue(self, event: Any) -> None:
        if len(self.queue) == self.queue.maxlen:
            self._dropped += 1
        self.queue.append(self._render(event) + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        """Wake the thread now, since the record may be the last before a crash."""
        super().emit(record)
        if self._wakeups.empty():
            self._wakeups.put(None)

    def flush(self) -> None:
        """Wait until all is written, unless stderr takes too long."""
        if self._thread.is_alive():
            self._wakeups.put(written := threading.Event())
            written.wait(_FLUSH_SECONDS)

    def _write_forever(self) -> None:
        while True:
            written = None
            with suppress(Empty):
                written = self._wakeups.get(timeout=_WRITE_EVERY_SECONDS)
            lines = [self.queue.popleft() for _ in range(len(self.queue))]
            try:
                self._report_loss()
                self._write(b"".join(lines))
            except OSError as error:
                self._failed += len(lines)
                self._failure = self._failure or f"{type(error).__name__}: {error}"
            if written is not None:
                written.set()

    def _report_loss(self) -> None:
        if (lost := self.lost) > self._reported:
            cause = self._failure or "the reader of stderr fell behind"
            message = (
                f"up to {lost - self._reported:,} lines of this log were lost ({cause}); "
                "see that stderr is read, or that its disk has room"
            )
            notice = logging.LogRecord(__name__, logging.ERROR, "", 0, message, None, None)
            self._write(self._render(self.prepare(notice)) + b"\n")
            self._reported, self._failure = lost, ""

    def _write(self, lines: bytes) -> None:
        """Not through sys.stderr, whose lock this thread could hold as the interpreter exits."""
        rest = memoryview(b"\n" + lines if lines and self._is_mid_line else lines)
        while rest:
            try:
                count = os.write(_STDERR, rest)
            except BlockingIOError:  # a process that shares stderr has made it non-blocking
                select.select([], [_STDERR], [])
            else:
                self._is_mid_line, rest = rest[count - 1 : count] != b"\n", rest[count:]


log_writer = LogWriter()


def _as_text(event: Event) -> bytes:
    """Line breaks and control characters are escaped, so that a client cannot forge a line."""
    moment, level, message = event.pop("time"), event.pop("level"), event.pop("message")
    traceback = event.pop("traceback", None)
    del event["logger"]
    parts = [f"{moment.astimezone():%H:%M:%S}", f"{level:7}", message]
    parts += [f"{key}={value}" for key, value in event.items()]
    line = " ".join(part if part.isprintable() else repr(part) for part in parts)
    return (f"{line}\n{traceback}" if traceback else line).encode()


def _as_utf8(text: str) -> str:
    """A message may quote a client's lone surrogate, which is not UTF-8."""
    return text.encode(errors="replace").decode()
