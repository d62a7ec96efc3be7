"""The link between nodes: Ray actor calls, whose large buffers go by the object store.

The caller is no actor, so frames for it wait in a mailbox that it polls.
"""

import queue
from typing import Any

import numpy as np
import ray

from hetero.scheduler.plan import LinkKind
from hetero.wire.frames import ALIGNMENT, Frame, decode, size_of, write_into
from hetero.wire.messages import Header
from hetero.wire.values import Parcel

_INLINE_LIMIT = 96 << 10  # Ray puts arguments of up to 100 KiB in the call itself


Letter = Any
"""A frame in a mailbox: itself if it is small, else a reference to it in the object store."""


def fetch(letter: Letter, timeout: float) -> Frame:
    return letter if isinstance(letter, list) else ray.get(letter, timeout=timeout)


def read(frame: Frame) -> tuple[Header, Parcel]:
    return decode(_join(frame))


def _join(frame: Frame) -> bytes | np.ndarray:
    """A frame in memory of its own: the object store is read-only, which torch would ignore."""
    size = size_of(frame)
    if size <= _INLINE_LIMIT:
        return b"".join(frame)
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    joined = room[start : start + size]
    write_into(joined.data, frame)
    return joined


class RayLink:
    """To an actor. Ray copies the arguments before `remote` returns, and keeps them in order."""

    kind: LinkKind = "ray"

    def __init__(self, actor: Any) -> None:
        self._deliver = actor.deliver

    def send(self, frame: Frame, size: int) -> None:
        self._deliver.remote([b"".join(frame)] if size <= _INLINE_LIMIT else frame)

    def close(self) -> None:
        pass


class Mailbox:
    """From an actor to its caller."""

    kind: LinkKind = "ray"

    def __init__(self) -> None:
        self._frames: queue.SimpleQueue[Letter] = queue.SimpleQueue()

    def send(self, frame: Frame, size: int) -> None:
        self._frames.put([b"".join(frame)] if size <= _INLINE_LIMIT else ray.put(frame))

    def collect(self, timeout: float) -> list[Letter]:
        """All frames that wait, as soon as there is one."""
        try:
            first = self._frames.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(self._frames.get() for _ in range(self._frames.qsize()))]

    def close(self) -> None:
        pass
