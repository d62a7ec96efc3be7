"""A connection's transport, which can tell how far the client has read."""

import asyncio
import fcntl
import socket
import struct
import termios
from typing import Any

from hetero.service.settings import SMALL_BYTES

_INT = struct.Struct("i")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class MeteredTransport:
    """Wraps a transport, and passes on whatever it does not define.

    Small writes wait for the next pass of the event loop. So an answer's head and body, which
    uvicorn writes apart, leave in one system call.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._waiting = b""
        self._written = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes | memoryview) -> None:
        if not self._waiting:
            self._loop.call_soon(self._flush)
        self._waiting += data
        if len(self._waiting) > SMALL_BYTES:  # now, so that a full buffer can pause the writer
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def delivered(self) -> int:
        """A count of bytes that grows as the client reads. With TLS it may also fall back."""
        return self._written - self.undelivered()

    def undelivered(self) -> int:
        """The kernel takes more only once megabytes have left, so its own queue counts too."""
        own_socket = self._transport.get_extra_info("socket")
        if own_socket is None:
            return 0
        (in_kernel,) = _INT.unpack(fcntl.ioctl(own_socket, termios.TIOCOUTQ, _INT.pack(0)))
        return int(self._transport.get_write_buffer_size() + in_kernel)

    def reset(self) -> None:
        """Close at once with a TCP reset, so that the kernel frees its buffer."""
        if (own_socket := self._transport.get_extra_info("socket")) is not None:
            own_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._transport.abort()

    def _flush(self) -> None:
        data, self._waiting = self._waiting, b""
        if data and not self._transport.is_closing():
            self._written += len(data)
            self._transport.write(data)
