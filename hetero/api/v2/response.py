"""An inference response on its way out: compressed if asked, and never joined if large."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hetero.api.codecs.bodies import WINDOW_BITS
from hetero.api.v2.binary import HEADER_LENGTH
from hetero.service.settings import SMALL_BYTES

_REFUSED = re.compile(r"q=0(\.0*)?")


class InferenceResponse(Response):
    def __init__(self, json: bytes, binary_parts: list[memoryview], accepted: str | None) -> None:
        parts: Sequence[bytes | memoryview] = [json, *binary_parts]
        headers = {HEADER_LENGTH: str(len(json))} if binary_parts else {}
        if accepted and (encoding := choose_encoding(accepted)):
            headers["content-encoding"] = encoding
            parts = _compress(parts, encoding)
        size = sum(map(len, parts))
        headers["content-length"] = str(size)
        media_type = "application/octet-stream" if binary_parts else "application/json"
        super().__init__(headers=headers, media_type=media_type)
        self.parts = parts if size > SMALL_BYTES else [b"".join(parts)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for number, part in enumerate(self.parts, start=1):
            more = number < len(self.parts)
            await send({"type": "http.response.body", "body": part, "more_body": more})


@lru_cache(maxsize=32)
def choose_encoding(accepted: str) -> str | None:
    """The first encoding in an Accept-Encoding header that this server has."""
    for offer in accepted.lower().replace(" ", "").split(","):
        encoding, _, quality = offer.partition(";")
        if encoding in WINDOW_BITS and not _REFUSED.fullmatch(quality):
            return encoding
    return None


def _compress(parts: Sequence[bytes | memoryview], encoding: str) -> list[bytes]:
    # Tensors gain next to nothing from the slower levels.
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[encoding])
    return [*map(stream.compress, parts), stream.flush()]
