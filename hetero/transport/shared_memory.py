"""The link within a node: small frames on a Unix socket, larger ones in shared buffers.

Sockets are in Linux's abstract namespace, so a killed process leaves no file. They keep message
boundaries: a packet is a whole frame, or a note of where one lies. The only packet that goes the
other way says that the receiver could not map a buffer, and the sender then makes new ones.
"""

import contextlib
import errno
import hmac
import logging
import os
import secrets
import socket
import struct
import threading
import time
from collections import deque

import numpy as np

from hetero.errors import SHORTAGES, ResourceError
from hetero.scheduler.plan import LinkKind
from hetero.transport.buffers import BorrowedBuffers, BufferPool
from hetero.transport.frames import Frame, id_in
from hetero.transport.messages import Failure, undelivered

logger = logging.getLogger(__name__)

INLINE_LIMIT = 65 << 10  # 64 KiB of elements, and their header
_MOST_PARTS = 64  # well within what one system call takes
_NOTE = struct.Struct("<BQq?")  # slot, size, id, whether the buffer is new; shorter than any frame
_UNMAPPED = b"?"
SHORTAGE_SECONDS = 0.01  # between tries, while descriptors or memory are short
_SHORTAGES = (*SHORTAGES, errno.EAGAIN, errno.ENOBUFS, errno.ETOOMANYREFS)
_DESCRIPTOR = struct.Struct("i")
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_ROOM_FOR_RIGHTS = socket.CMSG_SPACE(_DESCRIPTOR.size)
_NOT_INHERITED = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_PATIENTLY = int(getattr(socket, "MSG_NOSIGNAL", 0))
_AT_ONCE = _PATIENTLY | int(socket.MSG_DONTWAIT)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def listen() -> socket.socket:
    listener = _new_socket()
    listener.bind(f"\0hetero-{secrets.token_hex(12)}")
    listener.listen(socket.SOMAXCONN)
    return listener


class SharedMemoryLink:
    """The sending end. It connects on first use, and proves itself with the pipeline's secret."""

    kind: LinkKind = "shared-memory"

    def __init__(self, listener_name: bytes, secret: bytes) -> None:
        self._listener_name = listener_name
        self._secret = secret
        self._socket: socket.socket | None = None
        self._pool = BufferPool()
        self._backlog: deque[tuple[bytes, int | None]] = deque()
        self._lock = threading.Lock()
        self._closed = False

    def send(self, frame: Frame, size: int) -> None:
        with self._lock:
            if self._closed:
                return
            descriptor = None
            if size > INLINE_LIMIT:
                if self._has_complaint():
                    self._pool = BufferPool()
                slot, descriptor = self._pool.fill(frame, size)
                frame = [_NOTE.pack(slot, size, id_in(frame[0]), descriptor is not None)]
            elif len(frame) > _MOST_PARTS:
                frame = [b"".join(frame)]
            if not self._backlog:
                if self._transmit(frame, descriptor, _AT_ONCE):
                    return
                self._start_flushing(descriptor)
            self._backlog.append((b"".join(frame), descriptor))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._pool = BufferPool()
            if self._socket is not None:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)  # wakes a waiting flush
                if not self._backlog:
                    self._socket.close()

    def _has_complaint(self) -> bool:
        """Whether the receiver has said, since the last call, that it lacks one of the buffers."""
        has_complaint = False
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._socket is not None and self._socket.recv(1, socket.MSG_DONTWAIT):
                has_complaint = True
        return has_complaint

    def _start_flushing(self, descriptor: int | None) -> None:
        try:
            threading.Thread(target=self._flush, name="hetero-backlog", daemon=True).start()
        except RuntimeError as error:
            self._pool = BufferPool()  # the receiver will never hear of the slot or the buffer
            if descriptor is not None:
                os.close(descriptor)
            raise ResourceError(
                f"cannot send to another of hetero's processes ({error}); raise this process's "
                "limits on threads and memory"
            ) from error

    def _flush(self) -> None:
        """Wait out a full socket or a shortage on a thread of its own, while the sender goes on."""
        while True:
            with self._lock:
                packet, descriptor = self._backlog[0]
            if not self._transmit([packet], descriptor, _PATIENTLY):
                time.sleep(SHORTAGE_SECONDS)
                continue
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    if self._closed and self._socket is not None:
                        self._socket.close()
                    return

    def _transmit(self, parts: Frame, descriptor: int | None, flags: int) -> bool:
        """False if the socket is full, or if descriptors or memory are short for the moment."""
        try:
            connection = self._socket or self._connect()
            if descriptor is None:
                connection.sendmsg(parts, (), flags)
            else:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor)
                connection.sendmsg(parts, [rights], flags)
        except ConnectionError:
            pass  # the peer is dead
        except OSError as error:
            if error.errno in _SHORTAGES and not self._closed:
                return False
            logger.error("a message was lost, and its run will miss its deadline: %s", error)
        if descriptor is not None:
            os.close(descriptor)
        return True

    def _connect(self) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(_new_socket())
            connection.settimeout(None)
            connection.connect(self._listener_name)
            if not _is_same_user(connection):
                raise ConnectionRefusedError("another user listens under the peer's name")
            connection.send(self._secret, _PATIENTLY)
            on_failure.pop_all()
        self._socket = connection
        return connection


class LinkReceiver:
    """The receiving end of one link."""

    def __init__(self, connection: socket.socket, secret: bytes) -> None:
        self.socket = connection
        self._packet = memoryview(bytearray(INLINE_LIMIT))  # a small frame lies here until the next
        self._awaited_secret: bytes | None = secret
        self._buffers = BorrowedBuffers()

    def read(self) -> memoryview | np.ndarray | Failure | None:
        """The next frame, or its run's failure if it is out of reach; None for the greeting.

        EOFError if the peer is gone, or a stranger.
        """
        try:
            if self._awaited_secret is not None:
                self._greet(self._awaited_secret)
                return None
            size, rights, _, _ = self.socket.recvmsg_into(
                (self._packet,), _ROOM_FOR_RIGHTS, _NOT_INHERITED
            )
        except ConnectionError as error:
            raise EOFError from error
        if not size:
            raise EOFError
        if size != _NOTE.size:
            return self._packet[:size]
        slot, size, id, is_new = _NOTE.unpack_from(self._packet)
        if is_new:  # the kernel drops the descriptor if this process has no room for one
            self._buffers.replace(size, _DESCRIPTOR.unpack(rights[0][2])[0] if rights else None)
        frame = self._buffers.borrow(slot, size)
        if frame is not None:
            return frame
        with contextlib.suppress(BlockingIOError, ConnectionError):  # told already, or dead
            self.socket.send(_UNMAPPED, _AT_ONCE)
        return undelivered(id, "its receiver was out of file descriptors or address space")

    def close(self) -> None:
        self.socket.close()
        self._buffers.close()

    def _greet(self, secret: bytes) -> None:
        greeting = self.socket.recv(len(secret) + 1)
        if not (_is_same_user(self.socket) and hmac.compare_digest(greeting, secret)):
            raise EOFError
        self._awaited_secret = None
