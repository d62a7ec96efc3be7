"""A message as bytes: the one format that both links carry.

    length, CRC-32 | MessagePack of (header, skeleton, layouts) | each tensor's elements

Elements are row-major, and each tensor starts on a 64-byte boundary. The format is never stored:
both ends of a link run the same release.
"""

import ctypes
import struct
import zlib
from math import prod
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, MsgspecError, Struct, msgpack
from torch import Tensor

from hetero.adapters import adapt
from hetero.errors import ConversionError, WireError
from hetero.wire.messages import Header
from hetero.wire.values import Parcel

Frame = list[Any]
"""Flat byte buffers, to be written one after another. Large ones are views of their tensors."""

ALIGNMENT = 64
LARGE = 1 << 20
"""From this many bytes on, a decoded tensor is a view of the frame rather than a copy."""

_VIEWED = 1 << 15
_PREFIX = struct.Struct("<II")
_CPU = torch.device("cpu")
_DTYPES = {str(dtype)[6:]: dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Layout(Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[Annotated[int, Meta(ge=0)], ...]
    requires_grad: bool
    sparse_parts: "tuple[_Layout, _Layout] | None" = None  # indices and values


_encoder = msgpack.Encoder()
_decoder = msgpack.Decoder(tuple[Header, Any, list[_Layout]])


def encode(header: Header, parcel: Parcel) -> Frame:
    blobs: Frame = []
    layouts = [_lay_out(tensor, blobs) for tensor in parcel.tensors]
    text = _encoder.encode((header, parcel.skeleton, layouts))
    frame = [_PREFIX.pack(len(text), zlib.crc32(text)) + text]
    for blob in blobs:
        frame += (bytes(-len(frame[-1]) % ALIGNMENT), blob)
    return frame


def size_of(frame: Frame) -> int:
    return sum(map(len, frame))


def write_into(destination: np.ndarray, frame: Frame) -> None:
    """Join a frame's buffers. NumPy copies without the GIL and without waking torch's threads."""
    offset = 0
    for part in frame:
        destination[offset : offset + len(part)] = np.frombuffer(part, np.uint8)
        offset += len(part)


def decode(data: bytes | np.ndarray) -> tuple[Header, Parcel]:
    """Read a joined frame. Large tensors of an array keep that very object alive, and share it."""
    try:
        view = memoryview(data) if isinstance(data, bytes) else data.data
        length, checksum = _PREFIX.unpack_from(view)
        text = view[_PREFIX.size : _PREFIX.size + length]
        if zlib.crc32(text) != checksum:
            raise ValueError("its header fails the checksum")
        header, skeleton, layouts = _decoder.decode(text)
        reader = _Reader(data, _PREFIX.size + length)
        return header, Parcel(skeleton, [reader.read(layout) for layout in layouts])
    except (struct.error, MsgspecError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise WireError(f"a frame is malformed: {error}") from error


def _lay_out(tensor: Tensor, blobs: Frame) -> _Layout:
    layout = _Layout(_NAMES[tensor.dtype], tuple(_shape_of(tensor)), tensor.requires_grad)
    if tensor.is_sparse:
        sparse = tensor.detach()
        layout.sparse_parts = _lay_out(sparse._indices(), blobs), _lay_out(sparse._values(), blobs)
    else:
        blobs.append(_elements_of(tensor))
    return layout


def _shape_of(tensor: Tensor) -> torch.Size:
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not (dense or tensor.is_sparse) or tensor.is_meta:
        raise ConversionError(
            "only dense and sparse COO tensors that hold data cross between processes; "
            "convert it with to_dense(), to_sparse_coo() or dequantize()"
        )
    return tensor.shape


def _elements_of(tensor: Tensor) -> Any:
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = adapt(tensor.detach().resolve_conj().resolve_neg().contiguous(), _CPU)
    if tensor.nbytes < _VIEWED:
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    # DLPack, because .numpy() would forbid the owner ever to resize the tensor.
    return np.from_dlpack(tensor.detach().view(-1).view(torch.uint8))


class _Reader:
    """Takes one tensor after another from a frame."""

    def __init__(self, data: bytes | np.ndarray, offset: int) -> None:
        self._data = data
        self._offset = offset

    def read(self, layout: _Layout) -> Tensor:
        if layout.sparse_parts is None:
            tensor = self._read_dense(_DTYPES[layout.dtype], layout.shape)
        else:
            indices, values = map(self.read, layout.sparse_parts)
            tensor = torch.sparse_coo_tensor(indices, values, layout.shape, check_invariants=True)
        return tensor.requires_grad_() if layout.requires_grad else tensor

    def _read_dense(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        count = prod(shape)
        size = count * dtype.itemsize
        start = self._offset + -self._offset % ALIGNMENT
        self._offset = start + size
        if self._offset > len(self._data):
            raise ValueError("it ends before its tensors do")
        if isinstance(self._data, bytes):
            source: Any = self._data[start : self._offset]
        elif size >= LARGE:
            flat = torch.frombuffer(self._data, dtype=dtype, count=count, offset=start)
            return flat.view(shape).detach()  # not a view to autograd, so it may change in place
        else:
            source = self._data.ctypes.data + start
        tensor = torch.empty(shape, dtype=dtype, device=_CPU)
        ctypes.memmove(tensor.data_ptr(), source, size)
        return tensor
