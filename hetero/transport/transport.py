"""One process's end of all its links: send by address, receive from anyone."""

import socket
import sys
import time
from collections import deque
from dataclasses import dataclass

from hetero.transport import shared_memory
from hetero.transport.frames import Downloader, decode_or_fail, encode, size_of
from hetero.transport.link import Link
from hetero.transport.messages import Failure, Header
from hetero.transport.meter import Meter
from hetero.transport.polling import READABLE, Poller
from hetero.transport.shared_memory import (
    SHORTAGE_SECONDS,
    LinkReceiver,
    SharedMemoryLink,
)
from hetero.transport.values import NOTHING, FlatValue

CALLER_ADDRESS = "(caller)"
_MOST_EVENTS = 32  # few enough for Python's own allocator; any others come next time
Message = tuple[Header, FlatValue]


@dataclass(frozen=True)
class Endpoint:
    """How others reach a transport by shared memory."""

    listener_name: bytes | None


class Transport:
    """Any thread may send or deliver. One at a time receives, and sleeps while nothing comes."""

    def __init__(self, address: str, secret: bytes, meter: Meter) -> None:
        self.address = address
        self.meter = meter
        self.downloader: Downloader | None = None
        self._secret = secret
        self._links: dict[str, Link] = {}
        self._delivered: deque[Message] = deque()
        self._receivers: dict[int, LinkReceiver] = {}  # by descriptor
        self.poller = Poller()
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self.poller.register(self._wakeup, READABLE)
        self._listener = shared_memory.listen() if sys.platform == "linux" else None
        if self._listener is not None:
            self.poller.register(self._listener, READABLE)
        self.endpoint = Endpoint(self._listener.getsockname() if self._listener else None)

    def link(self, address: str, link: Link | Endpoint) -> None:
        """Send to `address` by this link from now on."""
        if isinstance(link, Endpoint):
            assert link.listener_name is not None
            link = SharedMemoryLink(link.listener_name, self._secret)
        previous, self._links[address] = self._links.get(address), link
        if previous is not None and previous is not link:
            previous.close()

    def send(self, address: str, header: Header, payload: FlatValue = NOTHING) -> None:
        started = time.perf_counter()
        link = self._links[address]
        frame = encode(header, payload, self.downloader if link.kind == "shared-memory" else None)
        size = size_of(frame)
        self.meter.count_link(address, link.kind, size)
        link.send(frame, size)
        self.meter.time_link(address, size, started)

    def deliver(self, message: Message) -> None:
        """Hand the receiving thread a message that came by no socket."""
        self._delivered.append(message)
        self.wake()

    @property
    def has_deliveries(self) -> bool:
        return bool(self._delivered)

    def wake(self) -> None:
        try:
            self._wakeup_writer.send(b"!")
        except OSError:
            return  # a wake-up is pending already, or nobody listens any more

    def receive(self, timeout: float | None) -> list[Message]:
        """What has arrived, at most one message a link. Waits up to `timeout` for anything."""
        messages: list[Message] = []
        for descriptor, _ in self.poller.poll(timeout, _MOST_EVENTS):
            receiver = self._receivers.get(descriptor)
            if receiver is not None:
                try:
                    data = receiver.read()
                except EOFError:
                    self.poller.unregister(descriptor)
                    self._receivers.pop(descriptor).close()
                    continue
                if isinstance(data, Failure):
                    messages.append((data, NOTHING))
                elif data is not None:
                    messages.append(decode_or_fail(data))
            elif descriptor == self._wakeup.fileno():
                messages += self._take_delivered()
            else:
                self._admit()
        return messages

    def close(self) -> None:
        """Call it when nobody receives any more."""
        for receiver in self._receivers.values():
            receiver.close()
        for resource in (*self._links.values(), self._listener, self._wakeup, self._wakeup_writer):
            if resource is not None:
                resource.close()
        self._receivers.clear()
        self.poller.close()

    def _take_delivered(self) -> list[Message]:
        self._wakeup.recv(4096)
        return [self._delivered.popleft() for _ in range(len(self._delivered))]

    def _admit(self) -> None:
        assert self._listener is not None
        try:
            connection, _ = self._listener.accept()
        except OSError:  # out of descriptors; the connection waits in the listener's queue
            time.sleep(SHORTAGE_SECONDS)
            return
        self._receivers[connection.fileno()] = LinkReceiver(connection, self._secret)
        self.poller.register(connection, READABLE)
