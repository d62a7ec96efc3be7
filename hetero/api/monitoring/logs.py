"""The server's log on stderr: one line an event, as JSON or text, with the request's id."""

import atexit
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

Event = dict[str, Any]
Render = Callable[[Sequence[Any]], bytes]
"""Gives a line for each event."""

current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_STDERR = 2
_WRITE_EVERY_SECONDS = 0.05
_FLUSH_SECONDS = 1.0
_MOST_UNWRITTEN = 100_000
_LEVEL_NAMES = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warning"}


def configure_logging(level: str, log_format: str = "json") -> None:
    """Other libraries, uvicorn among them, log only warnings and errors."""
    render = msgspec.json.Encoder().encode_lines if log_format == "json" else _as_text
    threshold = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(threshold, logging.WARNING), handlers=[_Handler()], force=True)
    logging.getLogger("hetero").setLevel(threshold)
    logging.captureWarnings(True)
    log_writer.start(threshold, render)


class RequestEntry(msgspec.Struct, gc=False):
    """One request, as the log has it and the metrics count it."""

    time: datetime
    level: str
    logger: str
    message: str
    request_id: str
    method: str
    route: str
    path: str
    pipeline: str
    status: int
    duration_ms: float
    client: str | None


class LogWriter:
    """Writes every line, in batches, from a thread.

    The `logging` module and a write for each line would cost a tenth of a small request, and a
    reader of stderr that falls behind would stop the event loop. Here the oldest lines are lost
    instead, as are those that stderr refuses. They are counted, and the log says so when it can.
    """

    def __init__(self) -> None:
        self._levels: set[str] = set()
        self._unwritten: deque[RequestEntry | Event] = deque(maxlen=_MOST_UNWRITTEN)
        self._wakeups: SimpleQueue[threading.Event | None] = SimpleQueue()
        self._dropped = 0  # because the queue was full
        self._failed = 0  # because a write failed
        self._reported = 0
        self._failure = ""
        self._is_mid_line = False

    @property
    def lost(self) -> int:
        return self._dropped + self._failed

    def start(self, threshold: int, render: Render) -> None:
        self._levels = {name for level, name in _LEVEL_NAMES.items() if level >= threshold}
        threading.Thread(target=self._run, args=(render,), name="hetero-log", daemon=True).start()
        atexit.register(self.flush)

    def add(self, entries: list[RequestEntry]) -> None:
        self._append([entry for entry in entries if entry.level in self._levels])

    def add_urgent(self, event: Event) -> None:
        """Wake the thread now, since the event may be the last before a crash."""
        self._append([event])
        if self._wakeups.empty():
            self._wakeups.put(None)

    def flush(self) -> None:
        """Wait until all is written, unless stderr takes too long."""
        self._wakeups.put(written := threading.Event())
        written.wait(_FLUSH_SECONDS)

    def _append(self, events: Sequence[RequestEntry | Event]) -> None:
        self._dropped += max(len(self._unwritten) + len(events) - _MOST_UNWRITTEN, 0)
        self._unwritten.extend(events)

    def _run(self, render: Render) -> None:
        while True:
            written = None
            with suppress(Empty):
                written = self._wakeups.get(timeout=_WRITE_EVERY_SECONDS)
            events = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            lost = self.lost
            try:
                if lost > self._reported:
                    self._write(render([self._notice_of_loss(lost - self._reported)]))
                    self._reported, self._failure = lost, ""
                self._write(render(events))
            except Exception as error:  # whatever it is, later lines must have their chance
                self._failed += len(events)
                self._failure = self._failure or f"{type(error).__name__}: {error}"
            if written is not None:
                written.set()

    def _notice_of_loss(self, count: int) -> Event:
        cause = self._failure or "the reader of stderr fell behind"
        return {
            "time": datetime.now(UTC),
            "level": "error",
            "logger": __name__,
            "message": f"up to {count:,} lines of this log were lost ({cause}); "
            "see that stderr is read, or that its disk has room",
        }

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


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            log_writer.add_urgent(self._event_of(record))
        except Exception:  # such as arguments that do not fit the message
            self.handleError(record)

    def flush(self) -> None:
        log_writer.flush()

    def _event_of(self, record: logging.LogRecord) -> Event:
        texts = {
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": current_request_id.get(),
            "traceback": logging.Formatter().formatException(record.exc_info)
            if record.exc_info
            else None,
        }
        event: Event = {"time": datetime.fromtimestamp(record.created, UTC)}
        # A message may quote a client's lone surrogate, which is not UTF-8.
        event |= {
            key: text.encode(errors="replace").decode() for key, text in texts.items() if text
        }
        return event


def _as_text(events: Sequence[Event | RequestEntry]) -> bytes:
    fields = (each if isinstance(each, dict) else msgspec.structs.asdict(each) for each in events)
    return "".join(map(_line_of_text, fields)).encode()


def _line_of_text(event: Event) -> str:
    """Line breaks and control characters are escaped, so that a client cannot forge a line."""
    moment, level, message = event.pop("time"), event.pop("level"), event.pop("message")
    traceback = event.pop("traceback", None)
    del event["logger"]
    parts = [f"{moment.astimezone():%H:%M:%S}", f"{level:7}", message]
    parts += [f"{key}={value}" for key, value in event.items()]
    line = " ".join(part if part.isprintable() else repr(part) for part in parts)
    return f"{line}\n{traceback}\n" if traceback else f"{line}\n"
