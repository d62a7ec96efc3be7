"""Routes that move weights. They pass through a file, so that their size costs no memory."""

import asyncio
from functools import partial
from typing import BinaryIO
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from hetero.api.codecs.bodies import stream_body
from hetero.api.openapi import BINARY
from hetero.api.replies import OCTET_STREAM
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.data.safetensors_bytes import MAX_HEADER_BYTES, SAFETENSORS, check_header_length
from hetero.errors import explaining_os_errors

PIECE_BYTES = 2**20

_FILE = {SAFETENSORS: BINARY}
_GET = Operation("weights", _FILE, errors=(429, 503, 504, 507))
_PUT = Operation(
    "weights", None, errors=(503, 504, 507), status=204, body=_FILE | {OCTET_STREAM: BINARY}
)

routes = Routes()


@routes.add("GET", "/v1/pipelines/{name}/weights", _GET)
async def get_weights(request: Request) -> Response:
    """The weights as safetensors, keyed `module.parameter`."""
    served = request.pipeline()
    with request.service.scratch_file() as path:
        await served.save_weights(path)
        with explaining_os_errors(f"read the weights in {path.parent}"):
            size = path.stat().st_size
            request.reserve(request.budgets.files, size)
            request.reserve_answer(min(size, PIECE_BYTES))
            # The open file outlives its name, and so nothing is left however the download ends.
            file = path.open("rb")
    headers = {"Content-Length": str(size), "Content-Disposition": _attachment(served.name)}
    return _Download(file, headers)


@routes.add("PUT", "/v1/pipelines/{name}/weights", _PUT)
async def put_weights(request: Request) -> Response:
    """Replace all the weights, between requests. Wrong names or shapes change nothing."""
    request.service.check_may_change()
    # Twice, because float32 weights may be sent for a half-precision pipeline.
    allowance = 2 * request.pipeline().require_pipeline().blueprint.weight_bytes
    request.reserve(request.budgets.files, 0)  # refused now if there is no room, and never midway
    with request.service.scratch_file() as path:
        with explaining_os_errors(f"write the weights in {path.parent}"), path.open("w+b") as file:
            await stream_body(request, partial(_write, request, file), "max_body_bytes", allowance)
            size = file.tell()
            file.seek(0)
            # A header takes about 100 bytes a tensor, and a model of very many has large ones.
            check_header_length(file.read(8), size, MAX_HEADER_BYTES + allowance // 100)
        await request.pipeline().load_weights(path)
    return Response(status_code=204)


async def _write(request: Request, file: BinaryIO, piece: bytes) -> None:
    request.reserve(request.budgets.files, len(piece), room=0)
    await asyncio.to_thread(file.write, piece)


class _Download(StreamingResponse):
    """Streams a file, and closes it as soon as it ends, also if the client has left."""

    def __init__(self, file: BinaryIO, headers: dict[str, str]) -> None:
        super().__init__(iter(partial(file.read, PIECE_BYTES), b""), 200, headers, SAFETENSORS)
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)


def _attachment(name: str) -> str:
    """A header holds ASCII, and so any other name is encoded as RFC 8187 says."""
    if name.isascii():
        return f'attachment; filename="{name}.safetensors"'
    return f"attachment; filename*=UTF-8''{quote(name)}.safetensors"
