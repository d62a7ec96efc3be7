"""The server's log on stderr: one line an event, as JSON or text, with the request's id."""

import atexit
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import orjson

Event = dict[str, Any]
Render = Callable[[Event], bytes]

current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_WRITE_EVERY_SECONDS = 0.05
_MOST_UNWRITTEN = 100_000
_LEVEL_NAMES = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warning"}


def configure_logging(level: str, log_format: str = "json") -> None:
    """Other libraries, uvicorn among them, are heard from warnings up."""
    render = _as_json if log_format == "json" else _as_text
    threshold = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EventFormatter(render))
    logging.basicConfig(level=max(threshold, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("hetero").setLevel(threshold)
    logging.captureWarnings(True)
    request_log.start(threshold, render)


class RequestLog:
    """A line for each request, written in batches by a thread.

    The `logging` module and a write for each line would cost a tenth of a small request, and a
    reader of stderr that falls behind would stop the event loop. Here it loses the oldest lines.
    """

    def __init__(self) -> None:
        self._threshold = logging.CRITICAL
        self._unwritten: deque[tuple] = deque(maxlen=_MOST_UNWRITTEN)

    def start(self, threshold: int, render: Render) -> None:
        self._threshold = threshold
        stopping = threading.Event()
        writer = threading.Thread(
            target=self._write_until, args=(stopping, render), name="hetero-log", daemon=True
        )
        writer.start()
        atexit.register(writer.join, timeout=1)
        atexit.register(stopping.set)

    def add(
        self,
        request_id: bytes,
        method: str,
        path: str,
        status: int,
        seconds: float,
        client: tuple[str, int] | None,
        is_routine: bool,
    ) -> None:
        """A routine request, such as a health check that passed, is logged at debug level."""
        level = logging.WARNING if status >= 500 else logging.DEBUG if is_routine else logging.INFO
        if level >= self._threshold:
            self._unwritten.append(
                (time.time(), level, request_id, method, path, status, seconds, client)
            )

    def _write_until(self, stopping: threading.Event, render: Render) -> None:
        is_last = False
        while not is_last:
            is_last = stopping.wait(_WRITE_EVERY_SECONDS)
            requests = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            lines = b"".join([render(_request_event(*request)) + b"\n" for request in requests])
            # Not through sys.stderr, whose lock this thread could hold as the interpreter exits.
            with suppress(OSError):
                while lines:
                    lines = lines[os.write(sys.stderr.fileno(), lines) :]


request_log = RequestLog()


def _request_event(
    ended: float,
    level: int,
    request_id: bytes,
    method: str,
    path: str,
    status: int,
    seconds: float,
    client: tuple[str, int] | None,
) -> Event:
    return {
        "time": datetime.fromtimestamp(ended, UTC),
        "level": _LEVEL_NAMES[level],
        "logger": "hetero.requests",
        "message": "request",
        "request_id": request_id.decode(),
        "method": method,
        "path": path,
        "status": status,
        "duration_ms": round(seconds * 1e6) / 1000,
        "client": client and client[0],
    }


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
        return self._render(event).decode()


def _as_json(event: Event) -> bytes:
    return orjson.dumps(event, option=orjson.OPT_UTC_Z)


def _as_text(event: Event) -> bytes:
    """Line breaks and control characters are escaped, so that a client cannot forge a line."""
    moment, level, message = event.pop("time"), event.pop("level"), event.pop("message")
    traceback = event.pop("traceback", None)
    del event["logger"]
    parts = [f"{moment.astimezone():%H:%M:%S}", f"{level:7}", message]
    parts += [f"{key}={value}" for key, value in event.items()]
    line = " ".join(part if part.isprintable() else repr(part) for part in parts)
    return (f"{line}\n{traceback}" if traceback else line).encode()
