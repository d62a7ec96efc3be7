"""Reading through weights, wherever they lie, for their checksums or for bad values."""

import zlib
from collections.abc import Container, Iterator

from torch import Tensor

from hetero.adapters.types import dtype_name
from hetero.errors import InputError
from hetero.storage.state_dicts import Piece, Source, chunks
from hetero.storage.tensor_file import bytes_of


def checksums_of(source: Source) -> dict[str, int]:
    """Of each tensor that has any elements."""
    checksums: dict[str, int] = {}
    for (name, _, _), values in _pieces_of(source):
        checksums[name] = zlib.crc32(bytes_of(values.cpu()), checksums.get(name, 0))
    return checksums


def joined_checksum(first: int, second: int, size: int) -> int:
    """Of some bytes followed by `size` others, from the CRC-32 of each, as `crc32_combine` is."""
    power = 1 << 23  # x^8, with the highest term in the lowest bit
    while size:
        first = _times(first, power) if size & 1 else first
        power, size = _times(power, power), size >> 1
    return first ^ second


def _times(one: int, other: int) -> int:
    """Of two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    for bit in reversed(range(32)):
        product ^= other if one >> bit & 1 else 0
        other = other >> 1 ^ (0xEDB88320 if other & 1 else 0)
    return product


def check_finite(source: Source, held: Source, buffers: Container[str], origin: str) -> None:
    """Raise for a value that would be NaN or infinite among the `held` weights.

    It lets pass what the weight holds there already, and a buffer's infinities, as in a mask.
    """
    infos = held.describe()
    for piece, given in _pieces_of(source):
        if (name := piece[0]) not in infos:
            continue
        dtype = infos[name][0]
        is_inexact = dtype.is_floating_point or dtype.is_complex
        loaded = _widened(given.to(dtype) if is_inexact else given)
        if loaded.sum().isfinite():
            continue
        given, loaded = _widened(given).cpu(), loaded.cpu()
        is_bad = ~loaded.isfinite()
        if is_inexact and name in buffers:
            is_bad &= ~given.isinf()
        if is_bad.any():
            present = _widened(held.read([piece])[0]).cpu()
            is_bad &= ~((present == loaded) | (present.isnan() & loaded.isnan()))
        for value in given[is_bad][:1]:
            fault = f"{value.item():g}"
            fault += f", which {dtype_name(dtype)} cannot hold" if value.isfinite() else ""
            raise InputError(
                f"weight '{name}' in {origin} has the value {fault}, so no weight was changed; "
                "load weights that are finite",
                name,
            )


def _pieces_of(source: Source) -> Iterator[tuple[Piece, Tensor]]:
    for chunk in chunks(source.describe()):
        yield from zip(chunk, source.read(chunk), strict=True)


def _widened(values: Tensor) -> Tensor:
    """torch has few operators for the narrow types."""
    return values.float() if values.is_floating_point() and values.itemsize < 4 else values
