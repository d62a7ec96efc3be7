"""The worker's side of references and kept results: what it holds until the caller lets go."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetero.errors import WorkerLostError
from hetero.split.calling.messages import Held, Keeping, info_of
from hetero.split.results.kept_tensors import Kept
from hetero.split.sharing.changes import version_of
from hetero.storage.state_dicts import ChunkedStateDict, Piece
from hetero.worker.worker import Worker

_REMEMBERED_CALLS = 64


class HeldTensors:
    def __init__(self, worker: Worker) -> None:
        self.address = worker.context.transport.address
        self._device = worker.context.device
        self._held = worker.context.held
        self._ask = worker.ask
        self._handles = itertools.count(-time.time_ns(), -1)  # unlike any of its predecessors'
        self._recent: deque[tuple[int, list[int]]] = deque(maxlen=_REMEMBERED_CALLS)

    def hold(self, value: Any, run: int | None = None) -> int:
        handle = next(self._handles)
        self._held[handle] = value
        if run is not None:
            if not self._recent or self._recent[-1][0] != run:
                self._recent.append((run, []))
            self._recent[-1][1].append(handle)
        return handle

    def keep(self, results: Sequence[Any], keeping: Keeping, run: int) -> list[Any]:
        """The results, with a `Kept` in the place of each tensor that is to stay here."""
        return [
            self._kept(each, run)
            if at not in keeping.but and self._stays(each, keeping.above)
            else each
            for at, each in enumerate(results)
        ]

    def drop_results(self, run: int) -> None:
        """The caller was interrupted, and never learnt their handles."""
        for handles in (handles for each, handles in self._recent if each == run):
            for handle in handles:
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
        memory = tensor.untyped_storage()._cdata, tensor.storage_offset(), *tensor.stride()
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

    def _stays(self, tensor: Any, above: int | None) -> bool:
        if above is None or type(tensor) is not Tensor or tensor.device != self._device:
            return False
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        return is_dense and tensor.nbytes > above

    def _kept(self, tensor: Tensor, run: int) -> Kept:
        has_graph = tensor.requires_grad
        handle = self.hold(tensor.detach() if has_graph else tensor, run)
        memory = tensor.untyped_storage().nbytes()
        return Kept(self.address, handle, *info_of(tensor), memory, has_graph)


def alone(tensor: Tensor) -> ChunkedStateDict:
    """One tensor, to be read or written in pieces."""
    return ChunkedStateDict({"": tensor})
