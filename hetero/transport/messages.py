"""The headers of the messages that workers and their caller exchange."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from hetero.errors import HeteroError, ResourceError


class RunMeta(Struct, array_like=True, gc=False):
    """What every stage must know about one micro-batch of one run."""

    run: int
    wanted: tuple[str, ...]  # the references that go back to the caller
    route: tuple[int, ...] = ()  # the replica of each worker, in plan order; () if all are 0
    differentiable: bool = False
    randomness: int | None = None  # seeds every module; None in eval mode
    # With seeds, the stages start backward by themselves from these scalars, so scaled.
    seeds: dict[str, float] | None = None
    trains: bool = False  # part of a training step
    micro_batch: int = 0
    micro_batches: int = 1
    share: float = 1.0  # this micro-batch's share of the rows
    is_dry: bool = False  # it must change nothing, and in train mode leaves out the noise
    settings: bytes = b""  # the caller's, from `worker.torch_settings`
    steps_before: int = 0  # of training
    first_row: int = 0  # of this micro-batch, in the whole batch
    loss_scale: float = 1.0  # a factor on every gradient
    measures: bool = False  # each worker ends its part by sending its gradients' squares
    keywords: bytes = b""  # a request's own: in MessagePack, a map for each module by its name

    @property
    def is_inference(self) -> bool:
        return self.randomness is None and not self.differentiable

    @property
    def takes_turns(self) -> bool:
        """Whether workers that follow each other never compute at once."""
        return self.trains and self.micro_batches == 1


class Forward(Struct, tag=0, array_like=True, gc=False):
    """Carries the values of one edge, in the order of its references."""

    meta: RunMeta
    source: int
    target: int
    # For a caller that will run backward: by a tensor's place, those that it was computed from.
    derived: dict[int, list[int]] | None = None


class Backward(Struct, tag=1, array_like=True, gc=False):
    """Carries a gradient, or None, for each tensor that went the other way on one edge."""

    run: int
    micro_batch: int
    source: int
    target: int
    reaches_weights: bool
    keeps_graph: bool = False


MEASURED = -1
"""In the place of a micro-batch, in the `Backward` that carries a worker's sum of squares."""


class Release(Struct, tag=2, array_like=True, gc=False):
    """Frees what a worker holds under a handle. For a run, it also drops what still arrives."""

    handle: int


class Call(Struct, tag=3, array_like=True, gc=False):
    """Runs a function on the worker's compute thread. Carries the arguments."""

    id: int
    function: str
    releases: Sequence[int] = ()  # handles to free first, which saves a message for each
    peer: str | None = None  # a worker that asks, and is answered even in the middle of a task
    caller: str | None = None  # a worker whose stage calls this one
    meta: RunMeta | None = None  # of that stage's run


class Reply(Struct, tag=4, array_like=True, gc=False):
    """Carries a call's result."""

    id: int


class Failure(Struct, tag=5, array_like=True, gc=False):
    """Ends the run or the call with this id. `spoilt` names a worker that cannot go on."""

    id: int
    code: str
    message: str
    field: str | None = None
    spoilt: str | None = None
    notes: Sequence[str] = ()

    def error(self) -> HeteroError:
        return HeteroError.from_code(self.code, self.message, self.field).with_notes(self.notes)


class PeerLost(Struct, tag=6, array_like=True, gc=False):
    """Tells a worker that another is gone for good, so that it does not wait for its answer."""

    id: int
    address: str


class StateChanged(Struct, tag=7, array_like=True, gc=False):
    """Tells the caller that inference changes a worker's state, which no replay can bring back."""

    id: int
    address: str


class Pieces(Struct, tag=8, array_like=True, gc=False):
    """Tells the caller of a run what has been generated since the last of these."""

    id: int
    pieces: list[Any]
    is_last: bool


Header = Forward | Backward | Release | Call | Reply | Failure | PeerLost | StateChanged | Pieces


def id_of(header: Header) -> int:
    """The run or the call that a message belongs to."""
    if isinstance(header, Forward):
        return header.meta.run
    if isinstance(header, Release):
        return header.handle
    return header.run if isinstance(header, Backward) else header.id


def undelivered(id: int, cause: str) -> Failure:
    """Takes the place of a message that did not arrive whole, so that nobody waits for it."""
    message = f"a message between two of hetero's processes was lost, as {cause}; call again"
    return Failure(id, ResourceError.code, message)
