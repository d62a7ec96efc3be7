"""When a group's workers were compiling. That time counts towards no deadline and no hang."""

import math
import threading
import time
from collections import deque

MOST_SECONDS = 1800.0  # of one compilation; beyond it the compiler itself counts as hung
_REMEMBERED = 4096


class CompileTime:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._compiling: set[object] = set()
        self._spans: deque[list[float]] = deque(maxlen=_REMEMBERED)
        self._lock = threading.Lock()

    def note(self, worker: object, is_compiling: bool) -> None:
        with self._lock:
            if is_compiling == (worker in self._compiling):
                return
            now = time.monotonic()
            if self._compiling:
                self._spans[-1][1] = now
            self._compiling ^= {worker}
            if self._compiling:
                self._spans.append([now, math.inf])

    def since(self, moment: float) -> float:
        """The seconds for which any worker has compiled, after this `time.monotonic()`."""
        now, seconds = time.monotonic(), 0.0
        with self._lock:
            for start, end in reversed(self._spans):
                if end <= moment:
                    break
                seconds += max(0.0, min(end, now, start + MOST_SECONDS) - max(start, moment))
        return seconds
