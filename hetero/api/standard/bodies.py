"""Reads the bodies of the standard routes, and bounds their lists before those are made."""

import asyncio
import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec

from hetero.api.codecs.bodies import read_body
from hetero.api.codecs.json_bodies import LONG_BYTES, decode_json
from hetero.api.codecs.json_texts import texts_from_json
from hetero.api.request import Request
from hetero.errors import InputError
from hetero.service.settings import SMALL_BYTES

T = TypeVar("T")

_LIST_OF_TEXTS = re.compile(rb'\[\s*+"')
_decoder = cache(msgspec.json.Decoder)


async def read(request: Request, decode: Callable[[Request, bytearray], T]) -> T:
    """The body, decoded in a thread if there is much of it."""
    body = await read_body(request)
    if len(body) > SMALL_BYTES:
        return await asyncio.to_thread(decode, request, body)
    return decode(request, body)


def decode_rows(request: Request, field: str, raw: msgspec.Raw, kind: Any, wanted: str) -> Any:
    """A field that holds a text or a list, of the type `kind`. `wanted` says so in words."""
    if len(raw) > LONG_BYTES and _LIST_OF_TEXTS.match(memoryview(raw)):
        rows = texts_from_json(field, raw, lambda _, count: check_count(request, field, count))
        if None not in rows:
            return rows
    try:
        return decode_json(raw, _decoder(kind))
    except InputError:
        raise InputError(f"'{field}' has the wrong form; send {wanted}", field) from None


def check_count(request: Request, field: str, count: int) -> None:
    most = request.service.settings.max_texts
    if not count:
        raise InputError(f"'{field}' is empty; send at least one", field)
    if count > most:
        raise InputError(
            f"'{field}' has {count:,} texts, over the limit of {most:,}; "
            "send fewer at a time, or raise HETERO_MAX_TEXTS",
            field,
        )
