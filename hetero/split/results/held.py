"""The tensors that a worker holds for its caller, under handles, until the caller lets go."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from hetero.compat import storage_id, version_of
from hetero.errors import WorkerLostError
from hetero.split.results.kept_tensors import Kept
from hetero.storage.state_dicts import ChunkedStateDict, Piece, TensorInfo
from hetero.worker.worker import Worker

_REMEMBERED_HANDLES = 1 << 14


class KeepRule(Struct, array_like=True, gc=False):
    """Which of a call's results stay on the worker."""

    above: int | None  # bytes; None if none may
    but: tuple[int, ...] = ()  # places among the results


class Held(NamedTuple):
    """A weight's memory, or its gradient's. Two that are alike but for the handle are one."""

    handle: int
    info: TensorInfo
    layout: torch.layout
    memory: tuple[object, ...]


class HeldTensors:
    def __init__(self, worker: Worker) -> None:
        self.address = worker.context.transport.address
        self._device = worker.context.device
        self._held = worker.context.held
        self._ask = worker.ask
        self._handles = itertools.count(-time.time_ns(), -1)  # unlike any of its predecessors'
        self._recent: deque[tuple[int | None, int]] = deque(maxlen=_REMEMBERED_HANDLES)

    def hold(self, value: Any, call_id: int | None = None) -> int:
        handle = next(self._handles)
        self._held[handle] = value
        self._recent.append((call_id, handle))
        return handle

    def keep(self, results: Sequence[Any], rule: KeepRule, call_id: int) -> list[Any]:
        """The results, with a `Kept` in the place of each tensor that is to stay here."""
        answered = list(results)
        for place, tensor in enumerate(results) if rule.above is not None else ():
            if place not in rule.but and self._can_keep(tensor) and tensor.nbytes > rule.above:
                has_graph, memory = tensor.requires_grad, tensor.untyped_storage().nbytes()
                handle = self.hold(tensor.detach() if has_graph else tensor, call_id)
                answered[place] = Kept(self.address, handle, *info_of(tensor), memory, has_graph)
        return answered

    def drop_results(self, call_id: int) -> None:
        """The caller was interrupted, and never learnt their handles."""
        for maker, handle in self._recent:
            if maker == call_id:
                self._held.pop(handle, None)

    def fetch(self, kept: Kept) -> Tensor:
        """From whichever worker has it."""
        if kept.address == self.address:
            return self.whole(kept.handle)
        return self._ask(kept.address, HeldTensors.whole, kept.handle)

    def add(self, tensor: Tensor) -> Held:
        handle = self.hold(tensor)
        if tensor.is_sparse:
            return Held(handle, info_of(tensor), tensor.layout, (id(tensor),))
        memory = storage_id(tensor), tensor.storage_offset(), *tensor.stride()
        return Held(handle, info_of(tensor), tensor.layout, memory)

    def version(self, handle: int) -> int:
        return version_of(self.whole(handle))

    def read(self, handle: int, pieces: list[Piece]) -> list[Tensor]:
        return alone(self.whole(handle)).read(pieces)

    def write(
        self, handle: int, pieces: list[Piece], contents: list[Tensor], raises_version: bool
    ) -> None:
        target = self.whole(handle) if raises_version else self.whole(handle).data
        with torch.inference_mode(target.is_inference()):
            alone(target).write(pieces, contents)

    def whole(self, handle: int) -> Tensor:
        if handle not in self._held:
            raise WorkerLostError(
                f"this tensor was on worker '{self.address}' before it was replaced"
            )
        return self._held[handle]

    def write_whole(self, handle: int, values: Tensor) -> None:
        self.whole(handle).copy_(values)

    def _can_keep(self, tensor: Any) -> bool:
        if type(tensor) is not Tensor or tensor.device != self._device:
            return False
        return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def alone(tensor: Tensor) -> ChunkedStateDict:
    """One tensor, to be read or written in pieces."""
    return ChunkedStateDict({"": tensor})


def info_of(tensor: Tensor) -> TensorInfo:
    return tensor.dtype, tuple(tensor.shape)
