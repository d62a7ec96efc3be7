"""The server's log on stderr: one line an event, as JSON or text, with the request's id."""

import atexit
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import msgspec

Event = dict[str, Any]
Render = Callable[[Sequence[Any]], bytes]
"""Gives a line for each event."""

current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_WRITE_EVERY_SECONDS = 0.05
_MOST_UNWRITTEN = 100_000
_LEVEL_NAMES = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warning"}


def configure_logging(level: str, log_format: str = "json") -> None:
    """Other libraries, uvicorn among them, are heard from warnings up."""
    render = msgspec.json.Encoder().encode_lines if log_format == "json" else _as_text
    threshold = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EventFormatter(render))
    logging.basicConfig(level=max(threshold, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("hetero").setLevel(threshold)
    logging.captureWarnings(True)
    request_log.start(threshold, render)


class Entry(msgspec.Struct, gc=False):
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


class RequestLog:
    """A line for each request, written in batches by a thread.

    The `logging` module and a write for each line would cost a tenth of a small request, and a
    reader of stderr that falls behind would stop the event loop. Here it loses the oldest lines.
    """

    def __init__(self) -> None:
        self._levels: set[str] = set()
        self._unwritten: deque[Entry] = deque(maxlen=_MOST_UNWRITTEN)

    def start(self, threshold: int, render: Render) -> None:
        self._levels = {name for level, name in _LEVEL_NAMES.items() if level >= threshold}
        stopping = threading.Event()
        writer = threading.Thread(
            target=self._write_until, args=(stopping, render), name="hetero-log", daemon=True
        )
        writer.start()
        atexit.register(writer.join, timeout=1)
        atexit.register(stopping.set)

    def add(self, entries: list[Entry]) -> None:
        self._unwritten += [entry for entry in entries if entry.level in self._levels]

    def _write_until(self, stopping: threading.Event, render: Render) -> None:
        is_last = False
        while not is_last:
            is_last = stopping.wait(_WRITE_EVERY_SECONDS)
            lines = render([self._unwritten.popleft() for _ in range(len(self._unwritten))])
            # Not through sys.stderr, whose lock this thread could hold as the interpreter exits.
            with suppress(OSError):
                while lines:
                    lines = lines[os.write(sys.stderr.fileno(), lines) :]


request_log = RequestLog()


class _EventFormatter(logging.Formatter):
    def __init__(self, render: Render) -> None:
        super().__init__()
        self._render = render

    def format(self, record: logging.LogRecord) -> str:
        texts = {
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": current_request_id.get(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        event: Event = {"time": datetime.fromtimestamp(record.created, UTC)}
        # A message may quote a client's lone surrogate, which is not UTF-8.
        event |= {
            key: text.encode(errors="replace").decode() for key, text in texts.items() if text
        }
        return self._render([event]).decode().removesuffix("\n")


def _as_text(events: Sequence[Event | Entry]) -> bytes:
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
