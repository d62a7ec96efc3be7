"""The link between nodes: Ray actor calls, whose large buffers go by the object store.

The caller is no actor, so frames for it wait in a mailbox that it polls.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError

from hetero.errors import summarize
from hetero.scheduler.plan import LinkKind
from hetero.transport.frames import Frame, id_in
from hetero.transport.messages import Header, undelivered
from hetero.transport.values import NOTHING, FlatValue

_INLINE_LIMIT = 96 << 10  # Ray puts arguments of up to 100 KiB in the call itself
_HEARTBEAT_SECONDS = 3.0  # by then the caller has heard of a lost node, and repeats the run


QueuedFrame = Any
"""A frame in a mailbox: itself if it is small, else a reference to it in the object store."""


def fetch(queued: QueuedFrame, timeout: float) -> Frame:
    return queued if isinstance(queued, list) else ray.get(queued, timeout=timeout)


class RayLink:
    """To an actor. Ray copies the arguments before `remote` returns, and keeps them in order."""

    kind: LinkKind = "ray"

    def __init__(self, actor: Any, on_failure: Callable[[tuple[Header, FlatValue]], None]) -> None:
        """`on_failure` gets a `Failure`, on any thread, for each frame that did not arrive."""
        self._deliver = actor.deliver
        self._on_failure = on_failure

    def send(self, frame: Frame, size: int) -> None:
        call = self._deliver.remote([b"".join(frame)] if size <= _INLINE_LIMIT else frame)
        call.future().add_done_callback(partial(self._check, id_in(frame[0])))

    def close(self) -> None:
        pass

    def _check(self, id: int, call: Future[None]) -> None:
        error = call.exception()
        if error is None or isinstance(error, ActorDiedError):  # the heartbeat reports a death
            return
        cause = summarize(getattr(error, "cause", error))
        message = undelivered(id, f"Ray could not deliver it ({cause})"), NOTHING
        if isinstance(error, RayActorError):  # out of reach: for a moment, or with its whole node
            timer = threading.Timer(_HEARTBEAT_SECONDS, self._on_failure, [message])
            timer.daemon = True
            timer.start()
        else:
            self._on_failure(message)


class Mailbox:
    """From an actor to its caller."""

    kind: LinkKind = "ray"

    def __init__(self) -> None:
        self._frames: queue.SimpleQueue[QueuedFrame | None] = queue.SimpleQueue()

    def send(self, frame: Frame, size: int) -> None:
        self._frames.put([b"".join(frame)] if size <= _INLINE_LIMIT else ray.put(frame))

    def wake(self) -> None:
        self._frames.put(None)

    def collect(self, timeout: float) -> list[QueuedFrame]:
        """All frames that wait, as soon as there is one or it is woken."""
        try:
            first = self._frames.get(timeout=timeout)
        except queue.Empty:
            return []
        waiting = [first, *(self._frames.get() for _ in range(self._frames.qsize()))]
        return [frame for frame in waiting if frame is not None]

    def close(self) -> None:
        pass
