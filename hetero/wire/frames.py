"""A message as bytes: the one format that both links carry.

    length, id, checksum | MessagePack of (header, skeleton, layouts) | each tensor's elements

The id of the run or call stands outside the MessagePack, so that like requests have the very same
text, and so that a frame which cannot be read still says what it belonged to.
Elements are row-major, and each tensor starts on a 64-byte boundary. The format is never stored:
both ends of a link run the same release.
"""

import ctypes
import struct
import sys
import zlib
from collections.abc import Callable
from math import prod
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, MsgspecError, Struct, msgpack
from msgspec.structs import replace
from torch import Tensor

from hetero.adapters import adapt
from hetero.errors import ConversionError, WireError, summarize
from hetero.scheduler.plan import CALLER
from hetero.wire.messages import Forward, Header, id_of, undelivered
from hetero.wire.values import NOTHING, Block, Parcel

Frame = list[Any]
"""Flat byte buffers, to be written one after another. Large ones are views of their tensors."""

ALIGNMENT = 64
LARGE = 1 << 18
"""From this many bytes on, a decoded tensor is a view of the frame rather than a copy."""

_VIEWED = 1 << 17
_COPIED_UNDER_GIL = 1 << 21
PREFIX = struct.Struct("<Iqq")
_PADDING = bytes(ALIGNMENT)
_CPU = torch.device("cpu")
_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype and not str(dtype).startswith("torch.q")  # not quantized
}
# `new_empty` and a slice of this view take a third of the time of `torch.empty` and `memmove`.
_SAMPLES = {name: torch.frombuffer(bytearray(16), dtype=dtype) for dtype, name in _NAMES.items()}
_ITEM_BYTES = {name: sample.itemsize for name, sample in _SAMPLES.items()}
MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


class _Layout(Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[Annotated[int, Meta(ge=0)], ...]
    requires_grad: bool
    sparse_parts: "tuple[_Layout, _Layout] | None" = None  # indices and values


class _Elements:
    """A tensor's bytes for NumPy. `.numpy()` would forbid the owner ever to resize the tensor."""

    def __init__(self, tensor: Tensor, address: int, size: int) -> None:
        self.tensor = tensor
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, True)}


_encoder = msgpack.Encoder()
_decoder = msgpack.Decoder(tuple[Header, Any, list[_Layout]])


def encode(header: Header, parcel: Parcel) -> Frame:
    blobs: Frame = []
    layouts = []
    for tensor in parcel.tensors:
        layouts.append(_lay_out(tensor, blobs))
    run = id_of(header)
    if type(header) is Forward:
        header = Forward(replace(header.ticket, run=0), header.source, header.target)
    text = _encoder.encode((header, parcel.skeleton, layouts))
    frame = [PREFIX.pack(len(text), run, zlib.crc32(text) ^ run) + text]
    for blob in blobs:
        frame += (_PADDING[: -len(frame[-1]) % ALIGNMENT], blob)
    return frame


def size_of(frame: Frame) -> int:
    return sum(map(len, frame))


def id_in(head: bytes | memoryview | np.ndarray) -> int:
    """The run or the call, from a frame's first bytes."""
    return PREFIX.unpack_from(head.data if isinstance(head, np.ndarray) else head)[1]


def elements_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, for as long as it lives."""
    address = tensor.data_ptr()
    return MEMORY[address : address + tensor.nbytes]


def write_into(destination: memoryview, frame: Frame) -> None:
    """Join a frame's buffers."""
    end = 0
    for part in frame:
        start, end = end, end + len(part)
        if end - start <= _COPIED_UNDER_GIL:
            destination[start:end] = part
        else:  # NumPy copies without the GIL, and without waking torch's threads
            np.frombuffer(destination[start:end], np.uint8)[:] = np.frombuffer(part, np.uint8)


def decode(data: bytes | memoryview | np.ndarray) -> tuple[Header, Parcel]:
    """Read a joined frame. Large tensors of an array keep that very object alive, and share it."""
    try:
        view = data.data if isinstance(data, np.ndarray) else data
        length, run, checksum = PREFIX.unpack_from(view)
        offset = PREFIX.size + length
        text = view[PREFIX.size : offset]
        if zlib.crc32(text) ^ run != checksum:
            raise ValueError("its header fails the checksum")
        header, skeleton, layouts = _decoder.decode(text)
        read: Callable[..., tuple[Any, int]] = _read
        if type(header) is Forward:
            header.ticket.run = run
            if header.target == CALLER and header.ticket.takes_blocks and skeleton is None:
                read = _read_block
        tensors = []
        for layout in layouts:
            tensor, offset = read(data, view, offset, layout)
            tensors.append(tensor)
        return header, Parcel(skeleton, tensors)
    except (struct.error, MsgspecError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise WireError(f"a frame is malformed: {error}") from error


def decode_or_fail(data: bytes | memoryview | np.ndarray) -> tuple[Header, Parcel]:
    """As `decode`, but a frame that cannot be read becomes the failure of its own run or call."""
    try:
        return decode(data)
    except (WireError, MemoryError) as error:
        cause = f"it could not be read ({summarize(error.__cause__ or error)})"
        return undelivered(id_in(data), cause), NOTHING


def _lay_out(tensor: Tensor | Block, blobs: Frame) -> _Layout:
    if isinstance(tensor, Block):
        blobs.append(tensor.data)
        return _Layout(tensor.dtype, tensor.shape, False)
    name = _NAMES.get(tensor.dtype)
    if name is None or tensor.layout is not torch.strided or tensor.is_nested:
        return _lay_out_sparse(tensor, blobs)
    layout = _Layout(name, tuple(tensor.shape), tensor.requires_grad)
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = adapt(tensor.detach().resolve_conj().resolve_neg().contiguous(), _CPU)
    size = tensor.nbytes
    address = tensor.data_ptr()
    if size < _VIEWED:
        blobs.append(MEMORY[address : address + size].tobytes())
    else:
        blobs.append(np.asarray(_Elements(tensor, address, size)))
    return layout


def _lay_out_sparse(tensor: Tensor, blobs: Frame) -> _Layout:
    if not tensor.is_sparse:
        raise ConversionError(
            "only dense and sparse COO tensors cross between processes; "
            "convert it with to_dense(), to_sparse_coo() or dequantize()"
        )
    sparse = tensor.detach()
    parts = _lay_out(sparse._indices(), blobs), _lay_out(sparse._values(), blobs)
    return _Layout(_NAMES[tensor.dtype], tuple(tensor.shape), tensor.requires_grad, parts)


def _read(
    data: bytes | memoryview | np.ndarray, view: bytes | memoryview, offset: int, layout: _Layout
) -> tuple[Tensor, int]:
    """The tensor that comes after `offset`, and where it ends."""
    if layout.sparse_parts is not None:
        indices, end = _read(data, view, offset, layout.sparse_parts[0])
        values, end = _read(data, view, end, layout.sparse_parts[1])
        tensor = torch.sparse_coo_tensor(
            indices, values, layout.shape, device=_CPU, check_invariants=True
        )
        return tensor.requires_grad_(layout.requires_grad), end
    sample, (start, end) = _SAMPLES[layout.dtype], _span_of(layout, view, offset)
    size = end - start
    if size < LARGE or view is data:
        tensor = sample.new_empty(layout.shape)
        address = tensor.data_ptr()
        MEMORY[address : address + size] = view[start:end]
    else:
        tensor = torch.frombuffer(data, dtype=sample.dtype, count=prod(layout.shape), offset=start)
        tensor.resize_(layout.shape)  # unlike a view, it may then change in place under autograd
    return tensor.requires_grad_() if layout.requires_grad else tensor, end


def _read_block(
    data: bytes | memoryview | np.ndarray, view: bytes | memoryview, offset: int, layout: _Layout
) -> tuple[Block | Tensor, int]:
    """Like `_read`, but a small dense tensor stays bytes."""
    if view is not data or layout.sparse_parts is not None or 0 in layout.shape:
        return _read(data, view, offset, layout)
    start, end = _span_of(layout, view, offset)
    return Block(layout.dtype, layout.shape, bytes(view[start:end])), end


def _span_of(layout: _Layout, view: bytes | memoryview, offset: int) -> tuple[int, int]:
    start = offset + -offset % ALIGNMENT
    end = start + prod(layout.shape) * _ITEM_BYTES[layout.dtype]
    if end > len(view):
        raise ValueError("it ends before its tensors do")
    return start, end
