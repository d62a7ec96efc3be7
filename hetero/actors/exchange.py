"""One process's end of all its links: send by address, receive from anyone."""

import selectors
import socket
import sys
import time
from collections import deque
from dataclasses import dataclass

from hetero.actors.links import Link, shared_memory
from hetero.actors.links.shared_memory import Inlet, SharedMemoryLink
from hetero.actors.meter import Meter
from hetero.wire.frames import decode, encode, size_of
from hetero.wire.messages import Header
from hetero.wire.values import NOTHING, Parcel

CALLER_ADDRESS = "(caller)"
Message = tuple[Header, Parcel]


@dataclass(frozen=True)
class Endpoint:
    """How others reach an exchange by shared memory."""

    listener_name: bytes | None


class Exchange:
    """Any thread may send or deliver. One thread receives, and sleeps while nothing comes."""

    def __init__(self, address: str, secret: bytes, meter: Meter) -> None:
        self.address = address
        self.meter = meter
        self._secret = secret
        self._links: dict[str, Link] = {}
        self._delivered: deque[Message] = deque()
        self._selector = selectors.DefaultSelector()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._listener = shared_memory.listen() if sys.platform == "linux" else None
        if self._listener is not None:
            self._selector.register(self._listener, selectors.EVENT_READ)
        self.endpoint = Endpoint(self._listener.getsockname() if self._listener else None)

    def link(self, address: str, link: Link | Endpoint) -> None:
        """Send to `address` by this link from now on."""
        if isinstance(link, Endpoint):
            assert link.listener_name is not None
            link = SharedMemoryLink(link.listener_name, self._secret)
        previous, self._links[address] = self._links.get(address), link
        if previous is not None and previous is not link:
            previous.close()

    def send(self, address: str, header: Header, parcel: Parcel = NOTHING) -> None:
        started = time.perf_counter()
        link = self._links[address]
        frame = encode(header, parcel)
        link.send(frame)
        self.meter.count_link(address, link.kind, size_of(frame), started)

    def deliver(self, message: Message) -> None:
        """Hand the receiving thread a message that came by Ray."""
        self._delivered.append(message)
        self.wake()

    def wake(self) -> None:
        try:
            self._bell_push.send(b"!")
        except OSError:
            return  # the bell is ringing already, or nobody listens any more

    def receive(self, timeout: float | None) -> list[Message]:
        """What has arrived, at most one message a link. Waits up to `timeout` for anything."""
        messages = []
        for key, _ in self._selector.select(timeout):
            if key.data is not None:
                messages += self._read(key.data)
            elif key.fileobj is self._bell:
                self._bell.recv(4096)
                messages += [self._delivered.popleft() for _ in range(len(self._delivered))]
            elif self._listener is not None:
                inlet = Inlet(self._listener.accept()[0], self._secret)
                self._selector.register(inlet.socket, selectors.EVENT_READ, inlet)
        return messages

    def close(self) -> None:
        """Call it when the receiving thread has ended."""
        for link in self._links.values():
            link.close()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self._bell_push.close()

    def _read(self, inlet: Inlet) -> list[Message]:
        try:
            data = inlet.read()
        except EOFError:
            self._selector.unregister(inlet.socket)
            inlet.socket.close()
            return []
        return [] if data is None else [decode(data)]
