"""The bytes of a connection's answers, from when they are written until the client takes them."""

import asyncio
import fcntl
import socket
import struct
import termios
from collections import deque

from hetero.api.middleware.budgets import Budget
from hetero.service.settings import SMALL_BYTES

_PIECE_BYTES = 256 * 1024
_INT = struct.Struct("i")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class SendQueue:
    """Wraps a transport, with the same interface, and hands it a piece at a time.

    A transport takes any amount at once, and with TLS cannot say how much of that is still there.
    What waits here is counted in the budget.
    """

    def __init__(self, transport: asyncio.Transport, budget: Budget) -> None:
        self.is_paused = False
        self.get_extra_info = transport.get_extra_info
        self.pause_reading = transport.pause_reading
        self.resume_reading = transport.resume_reading
        self._transport = transport
        self._budget = budget
        self._queue: deque[memoryview] = deque()
        self._offset = 0  # into the first of the queue
        self._written = 0
        self._is_closing = False
        transport.set_write_buffer_limits(SMALL_BYTES)

    def write(self, data: bytes | memoryview) -> None:
        if self._is_closing:
            return
        if len(data) <= _PIECE_BYTES and not self.is_paused:
            self._written += len(data)
            self._transport.write(data)
        else:
            self._budget.take(len(data), room=0)
            self._queue.append(memoryview(data))
            self._flush()

    def resume(self) -> None:
        """The transport has room again. Unless this pauses it anew, the queue is then empty."""
        self.is_paused = False
        self._flush()

    def close(self) -> None:
        """Close the transport once everything has been sent."""
        self._is_closing = True
        self._flush()

    def is_closing(self) -> bool:
        return self._is_closing or self._transport.is_closing()

    def is_waiting(self) -> bool:
        """Whether the client has yet to read something, or to end a closing connection."""
        return self._transport.get_write_buffer_size() > 0 or self.is_closing()

    def is_lingering(self) -> bool:
        """The client has everything, and only TLS still waits for it to close its own side."""
        return self._transport.is_closing() and not self._under_way()

    def delivered(self) -> int:
        """A count that grows as the client reads. With TLS it may also fall back."""
        return self._written - self._under_way()

    def abort(self) -> None:
        """Close at once. Mid-answer it sends a TCP reset, so that the kernel frees its buffer."""
        if self.is_paused and (own_socket := self.get_extra_info("socket")) is not None:
            own_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.discard()
        self._transport.abort()

    def discard(self) -> None:
        self._is_closing = True
        self._budget.release(sum(map(len, self._queue)))
        self._queue.clear()

    def _under_way(self) -> int:
        """The kernel takes more only once megabytes have left, so its own queue is asked too."""
        own_socket = self.get_extra_info("socket")
        if own_socket is None:
            return 0
        (in_kernel,) = _INT.unpack(fcntl.ioctl(own_socket, termios.TIOCOUTQ, _INT.pack(0)))
        return int(self._transport.get_write_buffer_size() + in_kernel)

    def _flush(self) -> None:
        while self._queue and not self.is_paused:
            piece = self._queue[0][self._offset : self._offset + _PIECE_BYTES]
            self._offset += len(piece)
            self._written += len(piece)
            if self._offset < len(self._queue[0]):
                self._transport.write(piece)
            else:
                self._budget.release(len(self._queue.popleft()))
                self._offset = 0
                self._transport.write(bytes(piece))  # a view would keep the whole, uncounted
        if self._is_closing and not self._queue and not self._transport.is_closing():
            self._transport.close()
