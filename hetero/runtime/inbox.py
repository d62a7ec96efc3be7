"""Who reads the caller's transport: whoever waits alone for an answer, or else a thread.

Handing a message from one thread to another takes as long as a hop between workers. So a lone
waiter mutes the inbox's thread, and reads its own answer. It leaves the thread muted, which makes
the next call cheaper still, until someone else awaits an answer or the next tick comes.
"""

import sys
import threading
import time
from collections.abc import Callable

from hetero.transport.polling import READABLE, Poller
from hetero.transport.transport import Message, Transport

TICK_SECONDS = 0.05
# After this long a thread's wake-up adds little. It also bounds how late a waiter hears of an end
# that no message brings, such as a deadline.
_READ_SECONDS = 0.02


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
        self.gets_all_answers = False  # none comes by Ray, so reading here is sure to bring it
        self.descriptor = -1  # readable while messages wait
        self._transport = transport
        self._on_message = on_message
        self._on_tick = on_tick
        self._on_fault = on_fault
        self._waiters: set[object] = set()
        self._reading = threading.Lock()
        self._is_muted = False  # changed only under `_reading`
        self._closed = False
        self._poller = Poller()
        if sys.platform == "linux":  # elsewhere all messages come by Ray, and not through here
            self.descriptor = transport.poller.fileno()
            self._poller.register(self.descriptor, READABLE)
        self._thread = threading.Thread(target=self._serve, name="hetero-caller", daemon=True)
        self._thread.start()

    def wait_for(self, pending: threading.Lock) -> None:
        """Block until an answer has released this lock."""
        waiters = self._waiters
        try:
            waiters.add(pending)
            # Only while alone, since an interrupt might lose another waiter's answer.
            if len(waiters) == 1 and self.borrow():
                try:
                    while pending.locked() and len(waiters) == 1 and self.read(_READ_SECONDS):
                        pass
                finally:
                    self._reading.release()
            if pending.locked() or len(waiters) > 1:
                self._unmute()
                pending.acquire()
        finally:
            waiters.discard(pending)

    def add_waiter(self, waiter: object) -> None:
        """For one that does not block: messages are read as they come, until `remove_waiter`."""
        self._waiters.add(waiter)
        self._unmute()

    def remove_waiter(self, waiter: object) -> None:
        self._waiters.discard(waiter)

    def borrow(self) -> bool:
        """If this gives True, nobody else reads until `give_back`."""
        if self._closed or not (self.gets_all_answers and self._reading.acquire(False)):
            return False
        if not self._is_muted:
            self._is_muted = True
            self._poller.modify(self.descriptor, 0)
        return True

    def give_back(self) -> None:
        self._reading.release()
        self._unmute()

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
        self._unmute()
        self._closed = True
        self._transport.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _unmute(self) -> None:
        """If someone is reading, that one sees the other waiters afterwards, and does this."""
        if self._is_muted and not self._closed and self._reading.acquire(False):
            try:
                self._poller.modify(self.descriptor, READABLE)
                self._is_muted = False
            finally:
                self._reading.release()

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
                if self._waiters:
                    self._unmute()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + TICK_SECONDS
                self._unmute()  # for messages that nobody waits for
                self._on_tick()
