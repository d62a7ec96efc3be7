"""The worker's side of references: tensors that it keeps until the caller lets go of them."""

import itertools

import torch
from torch import Tensor

from hetero.split.changes import version_of
from hetero.split.messages import Held, info_of
from hetero.storage.state_dicts import ChunkedStateDict, Piece
from hetero.worker.context import WorkerContext


class HeldTensors:
    def __init__(self, context: WorkerContext) -> None:
        self._held = context.held
        self._handles = itertools.count(-1, -1)

    def add(self, tensor: Tensor) -> Held:
        handle = next(self._handles)
        self._held[handle] = tensor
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
        return self._held[handle]

    def write_whole(self, handle: int, values: Tensor) -> None:
        self.whole(handle).copy_(values)


def alone(tensor: Tensor) -> ChunkedStateDict:
    """One tensor, to be read or written in pieces."""
    return ChunkedStateDict({"": tensor})
