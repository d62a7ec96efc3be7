"""A small inference like one that the worker has just done is done again without being decoded.

A worker wakes with cold caches, so a small hop costs in proportion to the code that it touches.
All that the general path decides follows from a frame's header, and is here decided once.
"""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from hetero.actors.exchange import Exchange
from hetero.actors.links.shared_memory import INLINE_LIMIT
from hetero.actors.stage import Stage
from hetero.wire.frames import MEMORY, PREFIX
from hetero.wire.messages import Forward
from hetero.wire.stencils import Stencil
from hetero.wire.values import Parcel

_MOST_REFLEXES = 256


@dataclass(frozen=True, slots=True)
class _Reflex:
    stage: int
    input: Tensor
    input_bytes: memoryview
    functions: list[Callable[[Tensor], Tensor]]
    stencil: Stencil
    address: str


class Reflexes:
    """They rely on torch's modes and on the modules, so any other work must `forget` them."""

    def __init__(self, exchange: Exchange, released: Container[int]) -> None:
        self._exchange = exchange
        self._released = released
        self._known: dict[bytes, _Reflex] = {}
        self._room = torch.empty(INLINE_LIMIT, dtype=torch.uint8, device="cpu")  # for any input
        self._transposed: dict[nn.Module, Tensor] = {}

    def forget(self) -> None:
        self._known.clear()
        self._transposed.clear()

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
        if not (_is_one_small_tensor(arrived) and _is_one_small_tensor(sent)):
            return
        sample = arrived.tensors[0]
        if stage.chain is None or (
            sample.is_floating_point() and sample.dtype is not torch.float32
        ):
            return
        if len(self._known) == _MOST_REFLEXES:
            self.forget()
        start = self._room.data_ptr()
        self._known[Stencil(header, sample).text] = _Reflex(
            stage.index,
            self._room[: sample.nbytes].view(sample.dtype).view(sample.shape),
            MEMORY[start : start + sample.nbytes],
            [self._function_for(module, header.ticket.is_merged) for module in stage.chain],
            Stencil(Forward(header.ticket, stage.index, target), sent.tensors[0]),
            address,
        )

    def react(self, frame: bytes) -> bool:
        """False leaves the frame to the general path, which also names any fault."""
        length, run, _ = PREFIX.unpack_from(frame)
        reflex = self._known.get(frame[PREFIX.size : PREFIX.size + length])
        if reflex is None or run in self._released:
            return False
        started = time.perf_counter()
        reflex.input_bytes[:] = memoryview(frame)[-len(reflex.input_bytes) :]
        try:
            value = reflex.input
            for function in reflex.functions:
                value = function(value)
            answer = reflex.stencil.fill(run, value)
        except Exception:
            return False
        ended = time.perf_counter()
        self._exchange.send_frame(reflex.address, [answer], len(answer), ended)
        self._exchange.meter.count_stage(reflex.stage, "forward", run, 0, started, ended)
        return True

    def _function_for(self, module: nn.Module, is_merged: bool) -> Callable[[Tensor], Tensor]:
        """The commonest layers go straight to their kernels."""
        if type(module) is nn.ReLU:
            return torch.relu_
        if type(module) is not nn.Linear:
            return module.forward
        weight = module.weight.detach()
        if is_merged:  # BLAS takes a third less time over few rows with this layout
            if module not in self._transposed:
                self._transposed[module] = weight.t().contiguous().t()
            weight = self._transposed[module]
        return partial(nn.functional.linear, weight=weight, bias=module.bias)


def _is_one_small_tensor(parcel: Parcel) -> bool:
    if parcel.skeleton is not None:
        return False
    (tensor,) = parcel.tensors
    is_plain = tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_complex())
    return is_plain and 0 < tensor.nbytes <= INLINE_LIMIT
