"""Waiting on descriptors: epoll on Linux, where a whole set is itself a descriptor to wait on."""

import select
import sys

READABLE = select.POLLIN

if sys.platform == "linux":
    Poller = select.epoll
else:

    class Poller:
        """As much of epoll as a system without the shared-memory link needs."""

        def __init__(self) -> None:
            self._poll = select.poll()
            self.register = self._poll.register

        def poll(self, seconds: float | None, most_events: int = 0) -> list[tuple[int, int]]:
            return self._poll.poll(seconds and seconds * 1000)

        def close(self) -> None:
            pass
