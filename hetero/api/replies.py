"""A response whose body is in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hetero.data import dump_json

JSON = "application/json"
OCTET_STREAM = "application/octet-stream"

_PIECE_BYTES = 256 * 1024


class Reply(Response):
    """The body is in `parts`, so that large tensors need not be copied to join them.

    A large body is sent a piece at a time, as fast as the client reads. Its request therefore
    lasts, and counts against the budget for answers, until the network has taken all of it.
    """

    def __init__(
        self,
        parts: Sequence[bytes | memoryview],
        media_type: str,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        # Response's own constructor would cost more than the rest of a small reply.
        self.status_code = status
        self.size = sum(map(len, parts))
        self.raw_headers = [
            (b"content-length", b"%d" % self.size),
            (b"content-type", media_type.encode()),
        ]
        if headers:
            self.headers.update(headers)
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        if self.size <= _PIECE_BYTES:
            await send({"type": "http.response.body", "body": b"".join(self._parts)})
            return
        for part in self._parts:
            for start in range(0, len(part), _PIECE_BYTES):
                piece = memoryview(part)[start : start + _PIECE_BYTES]
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def json_reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply([dump_json(value)], JSON, status, headers)
