"""Links: one-way, ordered channels for frames, by shared memory on a node and by Ray elsewhere."""

from typing import Protocol

from hetero.scheduler.plan import LinkKind
from hetero.transport.frames import Frame


class Link(Protocol):
    """`send` never waits for the receiver, so a loop of workers cannot deadlock.

    What is under way is bounded by the caller's window instead, which is where a full pipeline
    pushes back. A frame for a dead peer is dropped: Ray reports the death.
    """

    kind: LinkKind

    def send(self, frame: Frame, size: int) -> None:
        """Pass on a frame of `size` bytes. Its tensors may change as soon as this returns."""

    def close(self) -> None: ...
