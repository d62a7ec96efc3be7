"""An encoded answer, which the express lane writes itself and a route returns as a response."""

from collections.abc import Sequence

from fastapi import Response
from msgspec import Struct
from starlette.types import Receive, Scope, Send

from hetero.service.settings import SMALL_BYTES


class Reply(Struct, gc=False):
    """The body is in `parts`, so that large tensors need not be copied to join them."""

    media_type: bytes
    parts: Sequence[bytes | memoryview]
    headers: Sequence[tuple[bytes, bytes]] = ()  # besides the content's length and type


class ReplyResponse(Response):
    def __init__(self, reply: Reply) -> None:
        size = sum(map(len, reply.parts))
        self.status_code = 200
        self.raw_headers = [
            *reply.headers,
            (b"content-length", b"%d" % size),
            (b"content-type", reply.media_type),
        ]
        self._parts = reply.parts if size > SMALL_BYTES else [b"".join(reply.parts)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for number, part in enumerate(self._parts, start=1):
            more = number < len(self._parts)
            await send({"type": "http.response.body", "body": part, "more_body": more})
