"""Reading request bodies within the limits, and keeping large ones off the event loop."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from hetero.api.routing import header, service_of
from hetero.errors import TooLargeError, UnreadableError

T = TypeVar("T")

SMALL_BYTES = 64 * 1024
"""Up to here, handing work to a thread costs more than doing it."""

_INFLATED_PIECE_BYTES = 2**20
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def off_loop(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, in a thread if it has more than `SMALL_BYTES` to work through.

    A thread helps only if the function lets go of the GIL, or works in short pieces.
    """
    if size <= SMALL_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


async def read_body(request: Request, limit: str = "max_body_bytes") -> bytes:
    """The whole body, decompressed, if it is within the setting named `limit`."""
    pieces = [piece async for piece in stream_body(request, limit)]
    if len(pieces) == 1:
        return pieces[0]
    return await off_loop(sum(map(len, pieces)), b"".join, pieces)


async def stream_body(request: Request, limit: str) -> AsyncIterator[bytes]:
    """The decompressed body in pieces, up to the setting named `limit`."""
    most = getattr(service_of(request).settings, limit)
    if int(header(request, b"content-length") or 0) > most:
        raise _too_large(limit, most)
    encoding = (header(request, b"content-encoding") or "identity").strip().lower()
    inflater = None if encoding == "identity" else _Inflater(encoding)
    received = inflated = 0
    more = True
    while more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        more = message.get("more_body", False)
        data = message.get("body", b"")
        received += len(data)
        if received > most:
            raise _too_large(limit, most)
        if inflater is None:
            yield data
            continue
        while piece := inflater.inflate(data):
            data = b""
            inflated += len(piece)
            if inflated > most:
                raise _too_large(limit, most)
            yield piece
            await asyncio.sleep(0)
    if inflater is not None:
        inflater.finish()


class _Inflater:
    """Gives a bounded piece at a time, so that a decompression bomb is caught while small."""

    def __init__(self, encoding: str) -> None:
        if encoding not in _WINDOW_BITS:
            raise UnreadableError(
                f"Content-Encoding '{encoding}' is not supported; use gzip, deflate or none."
            )
        self._encoding = encoding
        self._stream = zlib.decompressobj(_WINDOW_BITS[encoding])

    def inflate(self, data: bytes) -> bytes:
        try:
            return self._stream.decompress(
                self._stream.unconsumed_tail + data, _INFLATED_PIECE_BYTES
            )
        except zlib.error as error:
            raise self._broken(str(error)) from None

    def finish(self) -> None:
        if not self._stream.eof:
            raise self._broken("it ends early")
        if self._stream.unused_data:
            raise self._broken("other data follows it")

    def _broken(self, cause: str) -> UnreadableError:
        return UnreadableError(
            f"The body is not a valid {self._encoding} stream ({cause}); compress it again."
        )


def _too_large(limit: str, most: int) -> TooLargeError:
    return TooLargeError(
        f"The body is larger than the limit of {most:,} bytes; "
        f"send less, or raise HETERO_{limit.upper()}."
    )
