"""The worker's side of references: tensors that it keeps until the caller lets go of them."""

import itertools

import torch
from torch import Tensor

from hetero.actors.weights import Piece, Shelf
from hetero.split.calls import Held, info_of
from hetero.split.changes import version_of


class HeldTensors:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._numbers = itertools.count()

    def add(self, tensor: Tensor) -> Held:
        key = str(next(self._numbers))
        self.tensors[key] = tensor
        if tensor.is_sparse:
            return Held(key, info_of(tensor), tensor.layout, (id(tensor),))
        memory = tensor.untyped_storage()._cdata, tensor.storage_offset(), *tensor.stride()
        return Held(key, info_of(tensor), tensor.layout, memory)

    def version(self, key: str) -> int:
        return version_of(self.tensors[key])

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        return Shelf(self.tensors).read(pieces)

    def write(self, pieces: list[Piece], contents: list[Tensor], raises_version: bool) -> None:
        targets = {key: self.tensors[key] for key, *_ in pieces}
        if not raises_version:
            targets = {key: each.data for key, each in targets.items()}
        with torch.inference_mode(any(each.is_inference() for each in targets.values())):
            Shelf(targets).write(pieces, contents)

    def whole(self, key: str) -> Tensor:
        return self.tensors[key]

    def write_whole(self, key: str, values: Tensor) -> None:
        self.tensors[key].copy_(values)
