"""The binary extension's layout: little-endian, row-major, and a text after its uint32 length."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hetero.api.codecs.json_texts import AdmitTexts
from hetero.errors import InputError
from hetero.service.settings import SMALL_BYTES

HEADER_LENGTH = "Inference-Header-Content-Length"
"""The HTTP header that says where the JSON ends and the binary data begins."""

_TEXT_LENGTH = struct.Struct("<I")
_SHORT_TEXT_BYTES = 16  # as Python objects, shorter ones take over five times their size


def tensor_from_bytes(data: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """A flat view of `data`, which is copied only if torch could not safely read it in place."""
    if not data:
        return torch.empty(0, dtype=dtype)
    if dtype is torch.bool:
        return torch.frombuffer(data, dtype=torch.uint8) != 0
    tensor = torch.frombuffer(data, dtype=dtype)
    if tensor.data_ptr() % dtype.itemsize:
        return torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype)
    return tensor


def tensor_to_bytes(tensor: torch.Tensor) -> memoryview:
    """A view of the tensor's own memory, if that is contiguous."""
    if tensor.numel() == 0:
        return memoryview(b"")
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def texts_from_bytes(
    name: str, data: memoryview, count: int, admit: AdmitTexts, as_files: bool = False
) -> list[Any]:
    if SMALL_BYTES < len(data) < count * _SHORT_TEXT_BYTES:
        for _ in _texts_in(name, data, count, as_files):  # find any fault before keeping one
            pass
    admit(name, min(count, len(data)))
    return list(_texts_in(name, data, count, as_files))


def _texts_in(name: str, data: memoryview, count: int, as_files: bool) -> Iterator[str | bytes]:
    found = position = 0
    while found < count and position + _TEXT_LENGTH.size <= len(data):
        (length,) = _TEXT_LENGTH.unpack_from(data, position)
        start = position + _TEXT_LENGTH.size
        position = start + length
        try:
            yield bytes(data[start:position]) if as_files else str(data[start:position], "utf-8")
        except UnicodeDecodeError:
            raise InputError(
                f"element {found} of input '{name}' is not UTF-8; send text in UTF-8", name
            ) from None
        found += 1
    if found != count or position != len(data):
        raise InputError(
            f"the {len(data):,} bytes of input '{name}' are not the {count:,} texts that its shape "
            "says; send each as a little-endian uint32 length and that many bytes",
            name,
        )


def texts_to_bytes(texts: Sequence[str | bytes]) -> memoryview:
    data = bytearray()
    for text in texts:
        encoded = text if isinstance(text, bytes) else text.encode(errors="replace")
        data += _TEXT_LENGTH.pack(len(encoded)) + encoded
    return memoryview(data)
