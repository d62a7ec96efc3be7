"""A message as bytes: the one format that all links carry.

    length, id, checksum | MessagePack of (header, skeleton, layouts) | each tensor's elements

The id of the run or call comes first, so that a frame which cannot be read still says whose it was.
Elements are row-major, and each tensor starts on a 64-byte boundary. The format is never stored:
both ends of a link run the same release.
"""

import struct
import zlib
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, Protocol

import numpy as np
import torch
from msgspec import Meta, MsgspecError, Struct, msgpack
from torch import Tensor

from hetero import compat
from hetero.adapters import adapt
from hetero.adapters.types import dtype_name
from hetero.errors import ConversionError, WireError, summarize
from hetero.transport.messages import Header, id_of, undelivered
from hetero.transport.values import NOTHING, FlatValue

Frame = list[Any]
"""Flat byte buffers, to be written one after another. Elements are views of their tensors."""

ALIGNMENT = 64
LARGE = 1 << 18
"""From this many bytes on, a decoded tensor is a view of the frame rather than a copy."""

_COPIED_UNDER_GIL = 1 << 21
PREFIX = struct.Struct("<Iqq")
_PADDING = bytes(ALIGNMENT)
_CPU = torch.device("cpu")
_NAMES = {
    dtype: dtype_name(dtype)
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype and not str(dtype).startswith("torch.q")  # not quantized
}
# `new_empty` takes a third of the time of `torch.empty`.
_SAMPLES = {name: torch.frombuffer(bytearray(16), dtype=dtype) for dtype, name in _NAMES.items()}
_ITEM_BYTES = {name: sample.itemsize for name, sample in _SAMPLES.items()}


class _Layout(Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[Annotated[int, Meta(ge=0)], ...]
    requires_grad: bool
    sparse_parts: "tuple[_Layout, _Layout] | None" = None  # indices and values


class _Elements:
    """A tensor's bytes for NumPy. `.numpy()` would forbid the owner ever to resize the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        data = tensor.data_ptr(), False
        self.__array_interface__ = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": data}


class Downloader(Protocol):
    """Writes tensors from a GPU straight into the buffer that a frame is joined in."""

    def can_download(self, tensor: Tensor) -> bool: ...

    def download(self, tensor: Tensor, destination: memoryview) -> None: ...


@dataclass(frozen=True)
class _OnGpu:
    """A frame's part that is fetched only once its destination is known."""

    tensor: Tensor
    downloader: Downloader

    def __len__(self) -> int:
        return self.tensor.nbytes


_encoder = msgpack.Encoder()
_decoder = msgpack.Decoder(tuple[Header, Any, list[_Layout]])


def encode(header: Header, payload: FlatValue, downloader: Downloader | None = None) -> Frame:
    """With a `downloader`, only `write_into` can join the frame."""
    blobs: Frame = []
    layouts = []
    for tensor in payload.tensors:
        layouts.append(_lay_out(tensor, blobs, downloader))
    run = id_of(header)
    try:
        text = _encoder.encode((header, payload.skeleton, layouts))
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 20, 0) : error.start + 20]
        raise ConversionError(
            f"a text holds {error.object[error.start]!a}, a lone surrogate, which is half of a "
            f"character (in {around!a}); remove it, or decode the text with errors='replace'"
        ) from None
    frame = [PREFIX.pack(len(text), run, zlib.crc32(text) ^ run) + text]
    for blob in blobs:
        frame += (_PADDING[: -len(frame[-1]) % ALIGNMENT], blob)
    return frame


def size_of(frame: Frame) -> int:
    return sum(map(len, frame))


def id_in(head: bytes | memoryview | np.ndarray) -> int:
    """The run or the call, from a frame's first bytes."""
    return PREFIX.unpack_from(head.data if isinstance(head, np.ndarray) else head)[1]


def write_into(destination: memoryview, frame: Frame) -> None:
    """Join a frame's buffers."""
    end = 0
    for part in frame:
        start, end = end, end + len(part)
        if type(part) is _OnGpu:
            part.downloader.download(part.tensor, destination[start:end])
        elif end - start <= _COPIED_UNDER_GIL:
            destination[start:end] = part
        else:  # NumPy copies without the GIL, and without waking torch's threads
            np.frombuffer(destination[start:end], np.uint8)[:] = np.frombuffer(part, np.uint8)


def decode(data: bytes | memoryview | np.ndarray) -> tuple[Header, FlatValue]:
    """Read a joined frame. Large tensors of an array keep that very object alive, and share it."""
    try:
        view = data.data if isinstance(data, np.ndarray) else data
        length, run, checksum = PREFIX.unpack_from(view)
        offset = PREFIX.size + length
        text = view[PREFIX.size : offset]
        if zlib.crc32(text) ^ run != checksum:
            raise ValueError("its header fails the checksum")
        header, skeleton, layouts = _decoder.decode(text)
        tensors = []
        for layout in layouts:
            tensor, offset = _read(data, view, offset, layout)
            tensors.append(tensor)
        return header, FlatValue(skeleton, tensors)
    except (struct.error, MsgspecError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise WireError(f"a frame is malformed: {error}") from error


def decode_or_fail(data: bytes | memoryview | np.ndarray) -> tuple[Header, FlatValue]:
    """As `decode`, but a frame that cannot be read becomes the failure of its own run or call."""
    try:
        return decode(data)
    except (WireError, MemoryError) as error:
        cause = f"it could not be read ({summarize(error.__cause__ or error)})"
        return undelivered(id_in(data), cause), NOTHING


def read(frame: Frame) -> tuple[Header, FlatValue]:
    """As `decode_or_fail`, from a copy: the frame's own buffers may be read-only, or another's."""
    try:
        return decode_or_fail(_joined(frame))
    except MemoryError:
        return undelivered(id_in(frame[0]), "its receiver was out of memory"), NOTHING


def _joined(frame: Frame) -> bytes | np.ndarray:
    size = size_of(frame)
    if size < LARGE:
        return b"".join(frame)
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    joined = room[start : start + size]
    write_into(joined.data, frame)
    return joined


def _lay_out(tensor: Tensor, blobs: Frame, downloader: Downloader | None = None) -> _Layout:
    name = _NAMES.get(tensor.dtype)
    if name is None or tensor.layout is not torch.strided or tensor.is_nested:
        return _lay_out_sparse(tensor, blobs)
    layout = _Layout(name, tuple(tensor.shape), tensor.requires_grad)
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if downloader is not None and downloader.can_download(tensor):
            blobs.append(_OnGpu(tensor, downloader))
            return layout
        tensor = adapt(tensor, _CPU)
    blobs.append(_bytes_of(tensor) if tensor.numel() else b"")
    return layout


def _lay_out_sparse(tensor: Tensor, blobs: Frame) -> _Layout:
    if not tensor.is_sparse:
        raise ConversionError(
            "only dense and sparse COO tensors cross between processes; "
            "convert it with to_dense(), to_sparse_coo() or dequantize()"
        )
    indices, values = compat.sparse_parts(tensor.detach())
    parts = _lay_out(indices, blobs), _lay_out(values, blobs)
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
        if size:
            _bytes_of(tensor).data[:] = view[start:end]
    else:
        tensor = torch.frombuffer(data, dtype=sample.dtype, count=prod(layout.shape), offset=start)
        tensor.resize_(layout.shape)  # unlike a view, it may then change in place under autograd
    return tensor.requires_grad_() if layout.requires_grad else tensor, end


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """A view of a contiguous tensor on the CPU, which keeps that tensor alive."""
    return np.asarray(_Elements(tensor))


def _span_of(layout: _Layout, view: bytes | memoryview, offset: int) -> tuple[int, int]:
    start = offset + -offset % ALIGNMENT
    end = start + prod(layout.shape) * _ITEM_BYTES[layout.dtype]
    if end > len(view):
        raise ValueError("it ends before its tensors do")
    return start, end
