"""Reading a request's body within the limits."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect

from hetero.api.codecs.compression import Inflater
from hetero.api.request import BODY_ERROR, Request
from hetero.errors import TooLargeError


async def read_body(request: Request, setting: str = "max_body_bytes") -> bytearray:
    """The whole body, decompressed, if it is within the limit that `setting` names."""
    body = bytearray()

    async def append(piece: bytes) -> None:
        request.reserve(request.budgets.bodies, len(piece), room=len(piece))
        body.extend(piece)

    await stream_body(request, append, setting)
    return body


async def stream_body(
    request: Request, consume: Callable[[bytes], Awaitable[None]], setting: str, allowance: int = 0
) -> None:
    """Pass on the decompressed body in pieces, up to the limit `setting` plus `allowance`."""
    limit = getattr(request.service.settings, setting) + allowance
    if int(request.headers.get(b"content-length", 0)) > limit:
        raise _too_large(setting, limit)
    encoding = request.header(b"content-encoding").strip().lower()
    inflater = None if encoding in ("", "identity") else Inflater(encoding)
    received = inflated = 0
    while (message := await request.receive())["type"] != "http.disconnect":
        data = message.get("body", b"")
        if (received := received + len(data)) > limit:
            raise _too_large(setting, limit)
        if inflater is None:
            await consume(data)
        else:
            for piece in inflater.inflate(data):
                if (inflated := inflated + len(piece)) > limit:
                    raise _too_large(setting, limit)
                await consume(piece)
                await asyncio.sleep(0)
        if not message.get("more_body"):
            if inflater is not None:
                inflater.finish()
            return
        if BODY_ERROR in request.scope:
            raise request.scope.pop(BODY_ERROR)
    raise ClientDisconnect


def _too_large(setting: str, limit: int) -> TooLargeError:
    return TooLargeError(
        f"the body is larger than the limit of {limit:,} bytes; "
        f"send less, or raise HETERO_{setting.upper()}"
    )
