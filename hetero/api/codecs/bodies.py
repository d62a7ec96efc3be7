"""Reading request bodies within the limits, and keeping large ones off the event loop."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from hetero.api.middleware.budgets import budgets_of, reserve
from hetero.api.routing import header, service_of
from hetero.errors import TooLargeError, UnreadableError
from hetero.service.settings import SMALL_BYTES

T = TypeVar("T")

BODY_ERROR = "hetero.body_error"
"""Where a connection that gives up waiting for a body puts the error, in the request's scope."""

_INFLATED_PIECE_BYTES = 2**20
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def off_loop(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, in a thread if it has more than `SMALL_BYTES` to work through.

    A thread helps only if the function lets go of the GIL, or works in short pieces.
    """
    if size <= SMALL_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


async def read_body(
    request: Request, limit: str = "max_body_bytes", *, padding: int = 0
) -> bytearray:
    """The whole body, decompressed, if it is within the setting named `limit`.

    It comes after `padding` zeros, with which a caller can align the tensors inside it.
    """
    body, budget = bytearray(padding), budgets_of(request).bodies
    async for piece in stream_body(request, limit):
        reserve(request, budget, len(piece), room=len(piece))
        body += piece
    return body


async def stream_body(request: Request, limit: str, allowance: int = 0) -> AsyncIterator[bytes]:
    """The decompressed body in pieces, up to the setting named `limit` plus `allowance`."""
    most = getattr(service_of(request).settings, limit) + allowance
    if int(header(request, b"content-length") or 0) > most:
        raise _too_large(limit, most)
    encoding = (header(request, b"content-encoding") or "identity").strip().lower()
    inflater = None if encoding == "identity" else _Inflater(encoding)
    received = inflated = 0
    message = await request.receive()
    while message["type"] != "http.disconnect":
        data = message.get("body", b"")
        received += len(data)
        if received > most:
            raise _too_large(limit, most)
        if inflater is None:
            yield data
        else:
            for piece in inflater.inflate(data):
                inflated += len(piece)
                if inflated > most:
                    raise _too_large(limit, most)
                yield piece
                await asyncio.sleep(0)
        if not message.get("more_body"):
            if inflater is not None:
                inflater.finish()
            return
        if BODY_ERROR in request.scope:
            raise request.scope[BODY_ERROR]
        message = await request.receive()
    raise ClientDisconnect


class _Inflater:
    """Gives a bounded piece at a time, so that a decompression bomb is caught while small."""

    def __init__(self, encoding: str) -> None:
        if encoding not in WINDOW_BITS:
            raise UnreadableError(
                f"Content-Encoding '{encoding}' is not supported; use gzip, deflate or none"
            )
        self._encoding = encoding
        self._stream = zlib.decompressobj(WINDOW_BITS[encoding])

    def inflate(self, data: bytes) -> Iterator[bytes]:
        try:
            while piece := self._stream.decompress(data, _INFLATED_PIECE_BYTES):
                yield piece
                data = self._stream.unconsumed_tail
        except zlib.error as error:
            raise self._broken(str(error)) from None
        if self._stream.unused_data:
            raise self._broken("other data follows it")

    def finish(self) -> None:
        if not self._stream.eof:
            raise self._broken("it ends early")

    def _broken(self, cause: str) -> UnreadableError:
        return UnreadableError(
            f"the body is not a valid {self._encoding} stream ({cause}); compress it again"
        )


def _too_large(limit: str, most: int) -> TooLargeError:
    return TooLargeError(
        f"the body is larger than the limit of {most:,} bytes; "
        f"send less, or raise HETERO_{limit.upper()}"
    )
