"""A small inference like one that the worker has just done is done again without being decoded.

A worker wakes with cold caches, so a small hop costs in proportion to the code that it touches.
All that the general path decides follows from a frame's header, and is here decided once.
"""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from hetero.actors.exchange import Exchange
from hetero.actors.shortening import Shortener
from hetero.actors.stage import Stage
from hetero.wire.frames import PREFIX
from hetero.wire.messages import Forward
from hetero.wire.stencils import Stencil
from hetero.wire.values import Parcel

_MOST_REFLEXES = 256
_MOST_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class _Reflex:
    stage: int
    input: Tensor  # where the frame's elements arrive
    functions: list[Callable[[Tensor], Tensor]]
    output: memoryview | None  # where the last function writes, if that is always the same place
    stencil: Stencil
    address: str


class Reflexes:
    """They rely on torch's modes and on the modules, so any other work must `forget` them."""

    def __init__(self, exchange: Exchange, released: Container[int]) -> None:
        self._exchange = exchange
        self._released = released
        self._known: dict[bytes, _Reflex] = {}
        self._shortener = Shortener(_MOST_BYTES)

    def forget(self) -> None:
        self._known.clear()
        self._shortener.forget()

    def learn(
        self,
        stage: Stage,
        header: Forward,
        arrived: Parcel,
        target: int,
        sent: Parcel,
        address: str,
    ) -> None:
        """From a forward in eval mode, without autograd, that has just succeeded."""
        if stage.chain is None or not all(map(_is_one_small_tensor, (arrived, sent))):
            return
        sample = arrived.tensors[0]
        if sample.is_floating_point() and sample.dtype is not torch.float32:
            return
        if len(self._known) == _MOST_REFLEXES:
            self.forget()
        arriving = Stencil(header, sample)
        leaving = Stencil(Forward(header.ticket, stage.index, target), sent.tensors[0])
        if arriving.size > len(self._exchange.desk):
            return
        elements = self._exchange.desk[arriving.start : arriving.size]
        input = torch.frombuffer(elements, dtype=sample.dtype).view(sample.shape)
        functions, output = self._shortener.shorten(stage.chain, input, header.ticket.is_merged)
        view = None if output is None else leaving.view_of(output)
        self._known[arriving.text] = _Reflex(stage.index, input, functions, view, leaving, address)

    def react(self, frame: memoryview) -> bool:
        """For a frame on the exchange's desk. False leaves it to the general path."""
        length, run, _ = PREFIX.unpack_from(frame)
        reflex = self._known.get(frame[PREFIX.size : PREFIX.size + length].tobytes())
        if reflex is None or run in self._released:
            return False
        started, value, stencil = time.perf_counter(), reflex.input, reflex.stencil
        try:
            for function in reflex.functions:
                value = function(value)
            elements = reflex.output or stencil.view_of(value := value.contiguous())
        except Exception:  # the general path will meet it too, and name it
            return False
        ended = time.perf_counter()
        self._exchange.meter.count_stage(reflex.stage, "forward", run, 0, started, ended)
        self._exchange.send_frame(reflex.address, stencil.fill(run, elements), stencil.size, ended)
        return True


def _is_one_small_tensor(parcel: Parcel) -> bool:
    if parcel.skeleton is not None:
        return False
    (tensor,) = parcel.tensors
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_complex())
    return is_plain and 0 < tensor.nbytes <= _MOST_BYTES
