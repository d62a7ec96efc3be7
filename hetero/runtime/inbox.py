"""Who reads the caller's transport: a thread of its own, or whoever is waiting for the answer.

Handing a message from one thread to another takes as long as a hop between workers. So a waiter
may borrow the inbox, and the thread then sleeps through what arrives.
"""

import sys
import threading
import time
from collections.abc import Callable

from hetero.transport.polling import READABLE, Poller
from hetero.transport.transport import Message, Transport

TICK_SECONDS = 0.05


class Inbox:
    """`on_tick` is always called by the thread, and `on_message` by whoever reads.

    If the thread dies, `on_fault` is told.
    """

    def __init__(
        self,
        transport: Transport,
        on_message: Callable[[Message], None],
        on_tick: Callable[[], None],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self._transport = transport
        self._on_message = on_message
        self._on_tick = on_tick
        self._on_fault = on_fault
        self._reading = threading.Lock()
        self._closed = False
        self._poller = Poller()
        self.descriptor = -1
        """Readable while messages wait."""
        if sys.platform == "linux":  # elsewhere all messages come by Ray, and not through here
            self.descriptor = transport.poller.fileno()
            self._poller.register(self.descriptor, READABLE)
        self._thread = threading.Thread(target=self._serve, name="hetero-caller", daemon=True)
        self._thread.start()

    def borrow(self) -> bool:
        """If this gives True, nobody else reads until `give_back`."""
        if self._closed or not self._reading.acquire(False):
            return False
        self._poller.modify(self.descriptor, 0)
        return True

    def give_back(self) -> None:
        try:
            if not self._closed:
                self._poller.modify(self.descriptor, READABLE)
        finally:
            self._reading.release()

    def read(self, timeout: float = 0.0) -> bool:
        """For the borrower. False if nothing came."""
        messages = self._transport.receive(timeout)
        for message in messages:
            self._on_message(message)
        return bool(messages)

    def read_for_others(self) -> None:
        """For an event loop, which would only log an error, and leave its runs waiting."""
        try:
            self.read()
        except Exception as error:
            self._on_fault(error)

    def close(self) -> None:
        self._closed = True
        self._transport.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            self._read_and_tick()
        except BaseException as error:
            self._on_fault(error)
        self._closed = True
        self._reading.acquire(timeout=0.5)  # an event loop that has ended never gives it back
        self._poller.close()
        self._transport.close()

    def _read_and_tick(self) -> None:
        next_tick = 0.0
        while not self._closed:
            if self._poller.poll(TICK_SECONDS) and self._reading.acquire(False):
                self.read()
                self._reading.release()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + TICK_SECONDS
                self._on_tick()
