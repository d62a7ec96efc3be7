"""Tensors to and from JSON, in pieces.

A JSON parser holds the GIL until it is done, so even in a thread one large body would stall every
other request. Here a tensor is converted a few thousand numbers at a time, which also spares a
Python object per number.
"""

import io
import math
import reprlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec
import torch

from hetero.adapters import ragged
from hetero.api.codecs.json_bodies import PIECE_BYTES, decode_json
from hetero.api.codecs.json_texts import AdmitTexts, admit_any, files_from_base64, texts_from_json
from hetero.data import conform, dump_json
from hetero.data.conforming import Value, as_texts
from hetero.data.input_errors import ElementError, element_error, input_error
from hetero.errors import InputError, TooLargeError
from hetero.spec import InputSpec

PIECE_ELEMENTS = 8192

_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


def tensor_from_json(
    name: str, declared: InputSpec, raw: msgspec.Raw, max_depth: int, admit: AdmitTexts = admit_any
) -> Value:
    """Nested JSON lists as the declared input. `raw` is known to be valid JSON."""
    if declared.ragged or declared.classes is not None or declared.dtype == "messages":
        return conform(name, declared, _decode_whole(name, raw, admit))
    if declared.is_list:
        # An object may be short only because `decode_body` has taken out its lists.
        is_short = len(raw) <= PIECE_BYTES and memoryview(raw)[:1] != b"{"
        texts = decode_json(raw, _ANY) if is_short else texts_from_json(name, raw, admit)
        if declared.dtype == "bytes":
            texts = files_from_base64(name, as_texts(name, declared, texts))
        return conform(name, declared, texts)
    if len(raw) <= PIECE_BYTES:
        text = bytes(raw)
        if text.count(b"[") > max_depth:
            _check_depth(name, text.translate(None, _ALL_BUT_PUNCTUATION), max_depth)
        return conform(name, declared, decode_json(text, _ANY))

    pieces = list(_cut_at_commas(name, memoryview(raw)))
    punctuation = b"".join(piece.translate(None, _ALL_BUT_PUNCTUATION) for piece in pieces)
    _check_depth(name, punctuation, max_depth)
    shape = _shape_from_punctuation(name, punctuation)
    any_shape = declared.model_copy(update={"shape": None})
    if not any(piece.strip(b"[], \t\r\n") for piece in pieces):  # rows of no width
        empty = torch.empty([*shape[:-1], 0], dtype=getattr(torch, declared.dtype))
        return conform(name, declared, empty)
    flat = torch.empty(math.prod(shape), dtype=getattr(torch, declared.dtype))
    filled = 0
    for piece in pieces:
        numbers = _numbers_in(name, piece)
        try:
            flat[filled : filled + len(numbers)] = conform(name, any_shape, numbers)  # type: ignore[assignment]
        except ElementError as error:  # its position counts from the start of the piece
            index = error.position[0]
            reason = error.fault.removeprefix(f"{reprlib.repr(numbers[index])} ")
            raise element_error(name, shape, filled + index, numbers[index], reason) from None
        filled += len(numbers)
    if filled != len(flat):
        raise _not_an_array(name)
    return conform(name, declared, flat.reshape(shape))


def encode_json(value: Any) -> bytes:
    """As `dump_json`, for a value of any size."""
    text = io.BytesIO()  # `join` would hold every piece as an object, two for each text
    for piece in _encode_in_pieces(value):
        text.write(piece)
    return text.getvalue()


def result_bytes(value: Any) -> int:
    """The size of nested tensors. An empty axis counts as 1, since JSON spells out `[[], []]`."""
    if isinstance(value, dict):
        return sum(map(result_bytes, value.values()))
    if isinstance(value, torch.Tensor):
        return _cells(value) * value.element_size()
    if isinstance(value, list | tuple):
        return sum(map(result_bytes, value))
    if isinstance(value, str | bytes):
        return len(value) or 1
    if is_dataclass(value):
        return sum(result_bytes(getattr(value, field.name)) for field in fields(value))
    return 8


_ANY = msgspec.json.Decoder()


def _decode_whole(name: str, raw: msgspec.Raw, admit: AdmitTexts) -> Any:
    """Each item and each list becomes a Python object, so each is counted as a text is."""
    text = bytes(raw)
    admit(name, sum(map(text.count, b",[{")))
    return decode_json(text, _ANY)


def _cut_at_commas(name: str, text: memoryview) -> Iterator[bytes]:
    """Each piece but the last ends with its comma."""
    start = 0
    while len(text) - start > PIECE_BYTES:
        piece = bytes(text[start : start + PIECE_BYTES])
        length = piece.rfind(b",") + 1
        if length == 0:
            raise _not_an_array(name)
        yield piece[:length]
        start += length
    yield bytes(text[start:])


def _numbers_in(name: str, piece: bytes) -> list[Any]:
    try:
        return _ANY.decode(b"[%b]" % piece.translate(None, b"[]").removesuffix(b","))
    except (ValueError, RecursionError):
        raise _not_an_array(name) from None


def _check_depth(name: str, punctuation: bytes, max_depth: int) -> None:
    if punctuation.startswith(b"[" * (max_depth + 1)):
        raise TooLargeError(
            f"input '{name}' is nested more than {max_depth} deep; "
            "send a flatter one, or raise HETERO_MAX_DEPTH",
            f"inputs.{name}",
        )


def _shape_from_punctuation(name: str, punctuation: bytes) -> list[int]:
    """`[[,,],[,,]]` is 2×3. Read the sizes off the first entry, and see that the rest agree."""
    rank = len(punctuation) - len(punctuation.lstrip(b"["))
    shape: list[int] = []
    entry_length = 0
    for axis in reversed(range(rank)):
        closers = rank - axis
        length = punctuation.find(b"]" * closers) + closers - axis
        size = (length - 1) // (entry_length + 1)
        entry = punctuation[axis + 1 : axis + 1 + entry_length]
        expected = b"[%b%b]" % ((entry + b",") * (size - 1), entry)
        if len(expected) != length or not punctuation.startswith(expected, axis):
            raise _not_an_array(name)
        shape.insert(0, size)
        entry_length = length
    if entry_length != len(punctuation):
        raise _not_an_array(name)
    return shape


def _not_an_array(name: str) -> InputError:
    return input_error(
        name, "is ragged, or holds something other than numbers; give every row the same length"
    )


def _cells(tensor: torch.Tensor) -> int:
    if tensor.is_nested:
        return tensor.numel() + tensor.size(0)
    return tensor.numel() or math.prod(size or 1 for size in tensor.shape)


def _encode_in_pieces(value: Any) -> Iterator[bytes]:
    if result_bytes(value) <= PIECE_BYTES:
        yield dump_json(value)
    elif isinstance(value, dict):
        for index, (key, entry) in enumerate(value.items()):
            yield (b"," if index else b"{") + dump_json(str(key)) + b":"
            yield from _encode_in_pieces(entry)
        yield b"}"
    elif ragged.is_jagged(value):
        yield from _encode_in_pieces(ragged.rows_of(value))
    elif isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        yield from _encode_in_pieces(value.to_dense())
    elif isinstance(value, torch.Tensor) and len(value) == 0:
        yield b"[]"
    elif isinstance(value, torch.Tensor) and (rows := PIECE_ELEMENTS // _cells(value[0])):
        for start in range(0, len(value), rows):
            yield (b"," if start else b"[") + dump_json(value[start : start + rows])[1:-1]
        yield b"]"
    elif isinstance(value, torch.Tensor | list | tuple):
        for index, entry in enumerate(value):
            yield b"," if index else b"["
            yield from _encode_in_pieces(entry)
        yield b"]"
    else:
        yield dump_json(value)
