"""A long JSON list of texts, checked before any of it is made into Python objects.

Parsed as it comes, a wrong value such as `[[], [], …]` would take twenty-five times its size.
"""

import base64
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import msgspec

from hetero.api.codecs.json_bodies import STRING, decode_json
from hetero.data.input_errors import input_error

AdmitTexts = Callable[[str, int], None]
"""Takes an input's name and its number of texts before they are made, and may refuse them."""

_RUN_LENGTH = 1024
_OPENING = re.compile(rb"\[\s*+")
_TEXT = msgspec.json.Decoder(str)
_RUN = msgspec.json.Decoder(list[str | tuple[str | None] | None])
_TEXT_OR_NULL = rb"(?:%b|null)" % STRING


def admit_any(name: str, count: int) -> None:
    """The `AdmitTexts` for a body so small that its texts need not be counted."""


def texts_from_json(name: str, raw: msgspec.Raw, admit: AdmitTexts) -> list[str]:
    """`["a", "b"]`, `[["a"], ["b"]]` or a lone text. `raw` is known to be valid JSON."""
    text = memoryview(raw)
    if text[:1] == b'"':
        admit(name, 1)
        return [decode_json(raw, _TEXT)]
    bounds, count = _find_runs(name, text)
    admit(name, count)
    texts: list[Any] = []
    for start, end in pairwise(bounds):
        rows = decode_json(b"[%b]" % bytes(text[start:end]).rstrip().removesuffix(b","), _RUN)
        texts += [row[0] if isinstance(row, tuple) else row for row in rows]
    return texts


def files_from_base64(name: str, texts: Iterable[Any]) -> list[bytes]:
    """A text is never taken for a path or a URL. The `base64` program breaks its lines."""
    files = []
    for index, text in enumerate(texts):
        try:
            files.append(base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True))
        except (ValueError, AttributeError):  # the latter for a null
            raise input_error(
                name,
                f"has {text!r:.60} at [{index}], which is not base64; send the file's contents in "
                "base64, or upload it, since the server opens no path or URL",
            ) from None
    return files


def _find_runs(name: str, text: memoryview) -> tuple[list[int], int]:
    """The bounds of runs of elements that can be parsed apart, and the number of texts."""
    opening = _OPENING.match(text)
    if opening is None:
        raise input_error(name, "is not a list; pass a flat list of strings")
    position, count, end = opening.end(), 0, len(text) - 1
    is_nested = text[position : position + 1] == b"["
    row = rb"\[\s*+%b\s*+\]" % _TEXT_OR_NULL if is_nested else _TEXT_OR_NULL
    element = rb"%b\s*+,?+\s*+" % row
    bounds = [position]
    for length in (_RUN_LENGTH, 1):
        run = re.compile(rb"(?:%b){%d}+" % (element, length), re.DOTALL)
        while match := run.match(text, position, end):
            position, count = match.end(), count + length
            bounds.append(position)
    if position != end:
        raise input_error(name, f"has no text at [{count}]; pass a flat list of strings")
    return bounds, count
