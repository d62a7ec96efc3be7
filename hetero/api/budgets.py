"""Bounds on the bytes that all requests hold together."""

import threading

from hetero.errors import QueueFullError
from hetero.service.settings import Settings


class Budget:
    """A limit on the bytes held for one purpose. Any thread may use it."""

    def __init__(self, limit: int, contents: str) -> None:
        self._limit = limit
        self._contents = contents
        self._held = 0
        self._lock = threading.Lock()

    def take(self, size: int, *, room: int) -> None:
        """Count `size` more bytes, if at least `room` are free. With no `room`, it never fails."""
        with self._lock:
            if room and self._held + room > self._limit:
                raise QueueFullError(
                    f"the server holds as many bytes of {self._contents} as it may; "
                    "try again shortly, or raise HETERO_MAX_BUFFERED_BYTES"
                )
            self._held += size

    def release(self, size: int) -> None:
        with self._lock:
            self._held -= size


class Budgets:
    """Separate budgets, so that clients that do not read cannot keep others from sending."""

    def __init__(self, settings: Settings) -> None:
        limit = settings.max_buffered_bytes
        self.bodies = Budget(max(limit, settings.max_body_bytes), "requests")
        self.answers = Budget(limit, "answers that are not yet read")
        self.files = Budget(max(limit, settings.max_weight_bytes), "weights on their way in or out")
