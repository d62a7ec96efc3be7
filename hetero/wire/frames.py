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
        offset = _PREFIX.size + length
        text = view[_PREFIX.size : offset]
        if zlib.crc32(text) != checksum:
            raise ValueError("its header fails the checksum")
        header, skeleton, layouts = _decoder.decode(text)
        tensors = []
        for layout in layouts:
            tensor, offset = _read(data, offset, layout)
            tensors.append(tensor)
        return header, Parcel(skeleton, tensors)
    except (struct.error, MsgspecError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise WireError(f"a frame is malformed: {error}") from error


def _lay_out(tensor: Tensor, blobs: Frame) -> _Layout:
    if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized):
        blobs.append(_elements_of(tensor))
        parts = None
    elif tensor.is_sparse:
        sparse = tensor.detach()
        parts = _lay_out(sparse._indices(), blobs), _lay_out(sparse._values(), blobs)
    else:
        raise ConversionError(
            "only dense and sparse COO tensors cross between processes; "
            "convert it with to_dense(), to_sparse_coo() or dequantize()"
        )
    return _Layout(_NAMES[tensor.dtype], tuple(tensor.shape), tensor.requires_grad, parts)


def _elements_of(tensor: Tensor) -> Any:
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = adapt(tensor.detach().resolve_conj().resolve_neg().contiguous(), _CPU)
    size = tensor.nbytes
    if size < _VIEWED:
        return ctypes.string_at(tensor.data_ptr(), size)
    # DLPack, because .numpy() would forbid the owner ever to resize the tensor.
    return np.from_dlpack(tensor.detach().view(-1).view(torch.uint8))


def _read(data: bytes | np.ndarray, offset: int, layout: _Layout) -> tuple[Tensor, int]:
    """The tensor that comes after `offset`, and where it ends."""
    if layout.sparse_parts is None:
        dtype = _DTYPES[layout.dtype]
        start = offset + -offset % ALIGNMENT
        end = start + prod(layout.shape) * dtype.itemsize
        if end > len(data):
            raise ValueError("it ends before its tensors do")
        tensor = _read_dense(data, start, end, dtype, layout.shape)
    else:
        indices, end = _read(data, offset, layout.sparse_parts[0])
        values, end = _read(data, end, layout.sparse_parts[1])
        tensor = torch.sparse_coo_tensor(indices, values, layout.shape, check_invariants=True)
    return tensor.requires_grad_() if layout.requires_grad else tensor, end


def _read_dense(
    data: bytes | np.ndarray, start: int, end: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> Tensor:
    if isinstance(data, bytes):
        source: Any = data[start:end]
    elif end - start >= LARGE:
        flat = torch.frombuffer(data, dtype=dtype, count=prod(shape), offset=start)
        return flat.view(shape).detach()  # not a view to autograd, so it may change in place
    else:
        source = data.ctypes.data + start
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    ctypes.memmove(tensor.data_ptr(), source, end - start)
    return tensor
