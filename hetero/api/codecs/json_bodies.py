"""Decodes a JSON body into its struct. The tensors in it stay unparsed, as `msgspec.Raw`.

A parser holds the GIL even while it only passes over an array, so one large body would stall every
other request. Long arrays are therefore found and checked a piece at a time, and the parser is
given a placeholder for each.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from operator import add
from typing import Annotated, Any, TypeVar

import msgspec

from hetero.errors import InputError, TooLargeError, UnreadableError, did_you_mean

T = TypeVar("T")
Text = bytes | bytearray | memoryview | msgspec.Raw

PIECE_BYTES = 64 * 1024
LONG_BYTES = 4 * PIECE_BYTES

STRING = rb'"(?:[^"\\]++|\\.)*+"'

Name = Annotated[str, msgspec.Meta(max_length=1000)]
"""Bounded, since suggesting the nearest to a wrong name takes many times its size in memory."""

_MOST_TOKENS = 50_000  # outside the tensors; a real body has a few for each tensor
_MOST_BYTES_BEFORE_OBJECT = 256 * 1024  # of an array; a real one holds objects alone, or none
_ELEMENT = rb'[^"{}:,]*+(?:%b[^"{}:,]*+)?+' % STRING  # with the brackets around it
_STRINGS = re.compile(STRING, re.DOTALL)
_STRING_OR_MEMBER_ARRAY = re.compile(rb'%b|"|:\s*+(\[)' % STRING, re.DOTALL)
_ONE_ELEMENT = re.compile(rb"%b,?" % _ELEMENT, re.DOTALL)
_WHOLE_ELEMENTS = re.compile(rb"(?:%b,)*+" % _ELEMENT, re.DOTALL)
_PLACEHOLDER = re.compile(rb'\[\["[0-9a-f]{32}"\]\]')
_RAW = msgspec.json.Decoder(msgspec.Raw)


def decode_json(
    body: Text, decoder: "msgspec.json.Decoder[T]", place_in_body: Callable[[int], int] = int
) -> T:
    """Decode in one step, and turn the parser's errors into ours.

    If `body` is only a part of the request, `place_in_body` maps an offset in it to the request's.
    """
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        unknown = re.fullmatch("Object contains unknown field `(.{,100})`", str(error))
        hint = unknown and did_you_mean(unknown[1], getattr(decoder.type, "__struct_fields__", ()))
        if not hint and "unknown field" in str(error):
            hint = "; leave it out, since it is not supported"
        raise InputError(
            f"the body has the wrong form ({error!s:.200}){hint or '; /docs has an example'}"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = re.sub(r"(?<=\(byte )\d+", lambda at: str(place_in_body(int(at[0]))), str(error))
        raise UnreadableError(
            f"the body is not valid JSON ({cause}); send UTF-8 JSON, with no half of a surrogate "
            'pair, and non-finite numbers as "NaN", "Infinity" and "-Infinity"'
        ) from None
    except RecursionError:
        raise TooLargeError("the body is nested too deeply; send a flatter one") from None


def decode_body(body: Text, decoder: "msgspec.json.Decoder[T]") -> T:
    """As `decode_json`, in short steps however long the arrays are."""
    if len(body) <= LONG_BYTES:
        return decode_json(body, decoder)
    text, kept_to = memoryview(body), 0
    parts: list[bytes | memoryview] = []
    arrays: dict[bytes, msgspec.Raw] = {}
    for start, end in _long_arrays(text):
        placeholder = b'[["%b"]]' % secrets.token_hex(16).encode()
        arrays[placeholder] = msgspec.Raw(text[start:end])
        parts += [text[kept_to:start], placeholder]
        kept_to = end
    shortened = b"".join([*parts, text[kept_to:]])

    def place_in_body(place: int) -> int:
        before = (mark for mark in arrays if shortened.find(mark, 0, place) >= 0)
        return place + sum(len(arrays[mark]) - len(mark) for mark in before)

    return _put_back(decode_json(shortened, decoder, place_in_body), arrays)


def _long_arrays(text: memoryview) -> Iterator[tuple[int, int]]:
    """The start and end of each long, valid array that is an object's value and holds no object."""
    position = 0
    for _ in range(_MOST_TOKENS):
        match = _STRING_OR_MEMBER_ARRAY.search(text, position)
        if match is None or match[0] == b'"':
            return
        position = match.end()
        if match[1] and (end := _end_of_array(text, position - 1)) is not None:
            if end - position > PIECE_BYTES:
                yield position - 1, end
            position = end
    decode_json(text, _RAW)  # broken JSON may be why a list was not passed over
    raise TooLargeError(
        f"the body has over {_MOST_TOKENS:,} keys, names and lists outside its tensors' data; "
        "send each input as one list, and name each output once"
    )


def _end_of_array(text: memoryview, start: int) -> int | None:
    """Where the array at `start` ends, or None if it holds an object or never ends.

    It is validated on the way: each piece gets the brackets that it lacks, and is parsed alone.
    """
    depth, first = 0, start
    while piece := _piece_at(text, start):
        bare = _STRINGS.sub(b"", piece) if b'"' in piece else piece
        opening, depth = b"[" * depth, depth + bare.count(b"[") - bare.count(b"]")
        if opening and piece.lstrip().startswith(b"]"):
            opening += b"0,"  # it follows a comma, so the parser must not take it for `[]`
        place_in_body = partial(add, start - len(opening))
        if depth <= 0:
            last = piece.removesuffix(b",").rstrip()
            decode_json(opening + last, _RAW, place_in_body)
            return start + len(last)
        if not piece.endswith(b","):
            break
        decode_json(opening + piece + b"0" + b"]" * depth, _RAW, place_in_body)
        start += len(piece)
    if start - first > _MOST_BYTES_BEFORE_OBJECT:  # the parser would make objects of all that
        decode_json(text, _RAW)
        raise InputError(
            f"the list at byte {first:,} of the body holds an object among its values; "
            "give it numbers or texts alone"
        )
    return None


def _piece_at(text: memoryview, start: int) -> bytes:
    """Elements up to a comma that is outside any string, or else up to the end of the array."""
    window = bytes(text[start : start + PIECE_BYTES])
    if any(mark in window for mark in b'"{}:'):
        length = _length_of(_WHOLE_ELEMENTS.match(window))
    else:
        length = window.rfind(b",") + 1
    return bytes(text[start : start + (length or _length_of(_ONE_ELEMENT.match(text, start)))])


def _length_of(match: re.Match[bytes] | None) -> int:
    return 0 if match is None else match.end() - match.start()


def _put_back(value: Any, arrays: dict[bytes, msgspec.Raw]) -> Any:
    """Replace each placeholder by its array.

    One within a `Raw` that is an object stays, since no input is an object. A list of conversations
    may hold one anywhere.
    """
    if isinstance(value, msgspec.Raw):
        if (text := bytes(value)) in arrays or not text.startswith(b"["):
            return arrays.get(text, value)
        return msgspec.Raw(_PLACEHOLDER.sub(lambda at: bytes(arrays.get(at[0], at[0])), text))
    if isinstance(value, msgspec.Struct):
        return type(value)(*[_put_back(part, arrays) for part in msgspec.structs.astuple(value)])
    if isinstance(value, dict):
        return {key: _put_back(part, arrays) for key, part in value.items()}
    return [_put_back(part, arrays) for part in value] if isinstance(value, list) else value
