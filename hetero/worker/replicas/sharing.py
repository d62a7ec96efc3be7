"""Gives every replica what the first one's forwards have changed."""

import io
from collections.abc import Generator, Mapping
from functools import partial

import torch
from torch import Tensor, distributed

from hetero.storage.packing import pack, unpack
from hetero.worker.replicas.group import Group, Operation, Work
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights, is_plain
from hetero.worker.state.written_weights import WrittenWeights


def share_buffers(weights: Weights, state: ModuleState, group: Group) -> Operation:
    """And attributes, and extra state."""
    buffers = yield from _from_first(group, {} if group.rank else weights.buffers())
    attributes = yield from _from_first(group, {} if group.rank else state.whole())

    def adopt() -> None:
        if group.rank:
            weights.set_buffers(buffers)
            state.load(attributes)

    return adopt


def share_written_weights(written: WrittenWeights, group: Group) -> Operation:
    checksums = written.checksums()
    own = torch.tensor(list(checksums.values()), dtype=torch.int64)
    extremes = torch.stack([own, -own])
    yield group.all_reduce(extremes, distributed.ReduceOp.MAX)
    names = [name for name, gap in zip(checksums, extremes.sum(0).tolist(), strict=True) if gap]
    values: dict[str, Tensor] = {}
    if names:
        values = yield from _from_first(group, {} if group.rank else written.read(names))
    return partial(written.write, values)


def _from_first(
    group: Group, tensors: Mapping[str, Tensor]
) -> Generator[Work, None, dict[str, Tensor]]:
    """Only the others get any. They need not know the shapes, and reading runs no code."""
    plain = {name: _packable(tensor.detach()) for name, tensor in tensors.items()}
    data = bytearray(pack(plain, ()).data if plain else b"")
    size = torch.tensor(len(data))
    yield group.broadcast(size)
    if size:
        data = data or bytearray(int(size))
        yield group.broadcast(torch.frombuffer(data, dtype=torch.uint8))
    if not (group.rank and data):
        return {}
    arrived = unpack(bytes(data), None, (), torch.device("cpu"))
    return {name: _unpacked(value) for name, value in arrived.items()}


def _packable(tensor: Tensor) -> Tensor | bytes:
    """`pack` takes no sparse or quantized tensor."""
    if tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested):
        return tensor if is_plain(tensor) else tensor.as_subclass(Tensor)
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def _unpacked(value: Tensor | bytes) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.load(io.BytesIO(value), "cpu", weights_only=True)
