"""What passes between a caller and a worker in a forward and in a backward.

A message is MessagePack, and its tensors travel beside it. A field at its default is left out, so
a behaviour that a call does not use costs it nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from msgspec import Struct, msgpack
from torch import Tensor

from hetero.split.results.held import KeepRule
from hetero.split.results.kept_tensors import Kept
from hetero.split.sharing.inventory import Paths
from hetero.split.weights.hosted import BufferState

Slot = int | Kept | None
"""A tensor in a message: its place among those beside it, or else its handle on a worker."""
Given = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
"""A module's arguments: those by position, and the keywords with their values."""


class Forward(Struct, array_like=True, omit_defaults=True, gc=False):
    id: int
    paths: Paths
    pickled: bytes  # what each module is `Given`, and the attributes that the caller has changed
    tensors: list[Slot]
    trainable: list[bool]  # for each parameter of the modules
    keep: KeepRule
    settings: bytes
    default_dtype: torch.dtype
    has_grad: bool = False
    in_inference_mode: bool = False
    has_all_cores: bool = False  # other workers share them, but none of those is computing
    mirror: int | None = None  # the handle of the objects that `pickled` names by number
    random_state: bytes | None = None  # unless it is the one that was last sent
    dtype: torch.dtype | None = None  # that the modules keep to


class Mirrored(Struct, array_like=True, gc=False):
    """The mirror that the worker holds after a call. The counts let the caller check its own."""

    handle: int
    roots: list[int]  # their places among the `values_in` the call
    objects: int
    tensors: int


class Recorded(Struct, array_like=True, gc=False):
    """What the caller must know of the graph that a forward has left on the worker."""

    differentiable: list[int]  # the places of the call's tensors that gradients may reach
    hooked: list[int]  # those on which the forward put a hook
    retained: list[int]  # those on which it called `retain_grad`
    results_with_grad: list[int]  # the places of the answer's tensors whose `.grad` a backward sets
    sources: dict[int, list[int]]  # for each of several results, those that it was computed from
    runs_user_code: bool  # in its backward: a hook, or a custom autograd function


class Answer(Struct, array_like=True, omit_defaults=True, gc=False):
    pickled: bytes  # the result, the changes made to arguments, and those made to attributes
    tensors: list[Slot]
    mirrored: Mirrored | None = None
    recorded: Recorded | None = None
    random_state: bytes | None = None  # if it drew numbers
    overwritten: dict[int, int] = {}  # slots with new values for the call's tensors, by place
    unfrozen: list[int] = []  # the places of those on which it called `requires_grad_`


class Backward(Struct, array_like=True, gc=False):
    id: int  # of its forward
    paths: Paths
    gradients: list[Slot]
    trainable: list[bool]  # as they are now: a call since the forward may have left them otherwise
    keep: KeepRule
    settings: bytes
    reaches_weights: bool
    keeps_graph: bool
    checks_nan: bool


class Gradients(Struct, array_like=True, gc=False):
    of_inputs: list[Slot]
    of_results: list[Slot]  # for `Recorded.results_with_grad`


class Surroundings(NamedTuple):
    """What a backward that runs the user's code can see and change, besides gradients."""

    pickled: bytes  # the attributes that have changed
    tensors: list[Tensor]
    random_state: bytes | None
    buffers: dict[str, BufferState]


def values_in(calls: Iterable[Given]) -> list[Any]:
    values: list[Any] = []
    for args, keywords in calls:
        values += args
        values += [value for _, value in keywords]
    return values


def to_slots(values: Iterable[Tensor | Kept | None], beside: list[Tensor]) -> list[Slot]:
    """The tensors among them are added to `beside`."""
    slots: list[Slot] = []
    for value in values:
        if value is None or isinstance(value, Kept):
            slots.append(value)
        else:
            slots.append(len(beside))
            beside.append(value)
    return slots


def from_slots(slots: Iterable[Slot], beside: Sequence[Tensor]) -> list[Any]:
    return [beside[slot] if isinstance(slot, int) else slot for slot in slots]


_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
encode = msgpack.Encoder(enc_hook=str).encode


def _dtype_named(_: type, name: str) -> torch.dtype:
    return _DTYPES[name]


decode_forward = msgpack.Decoder(Forward, dec_hook=_dtype_named).decode
decode_answer = msgpack.Decoder(Answer, dec_hook=_dtype_named).decode
decode_backward = msgpack.Decoder(Backward, dec_hook=_dtype_named).decode
decode_gradients = msgpack.Decoder(Gradients, dec_hook=_dtype_named).decode
