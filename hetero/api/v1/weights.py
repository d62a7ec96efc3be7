"""Routes that move weights. They pass through a file, so that their size costs no memory."""

import asyncio
from functools import partial
from typing import BinaryIO
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from hetero.api.codecs.bodies import stream_body
from hetero.api.middleware.budgets import budgets_of, reserve, reserve_answer
from hetero.api.openapi import (
    ACCESS_ERRORS,
    BINARY,
    BODY_ERRORS,
    NAME,
    operation,
)
from hetero.api.routing import StrictRoute, service_of
from hetero.data.safetensors_bytes import MAX_HEADER_BYTES, SAFETENSORS, check_header_length
from hetero.errors import explaining_os_errors

PIECE_BYTES = 2**20

_UPLOAD = {SAFETENSORS: BINARY, "application/octet-stream": BINARY}

router = APIRouter(route_class=StrictRoute, tags=["weights"])


@router.get(
    "/v1/pipelines/{name}/weights",
    openapi_extra=operation(
        {SAFETENSORS: BINARY}, *ACCESS_ERRORS, 404, 429, 503, 504, 507, parameters=(NAME,)
    ),
)
async def get_weights(request: Request) -> Response:
    """The weights as safetensors, keyed `module.parameter`."""
    service = service_of(request)
    served = service.get(request.path_params["name"])
    with service.scratch_file() as path:
        await served.save_weights(path)
        with explaining_os_errors(f"read the weights in {path.parent}"):
            size = path.stat().st_size
            reserve(request, budgets_of(request).files, size)
            reserve_answer(request, min(size, PIECE_BYTES))
            # The open file outlives its name, and so nothing is left however the download ends.
            file = path.open("rb")
    headers = {"Content-Length": str(size), "Content-Disposition": _attachment(served.name)}
    return _Download(file, headers)


@router.put(
    "/v1/pipelines/{name}/weights",
    status_code=204,
    openapi_extra=operation(
        None, *BODY_ERRORS, 404, 503, 504, 507, status=204, body=_UPLOAD, parameters=(NAME,)
    ),
)
async def put_weights(request: Request) -> Response:
    """Replace all the weights, between requests. Wrong names or shapes change nothing."""
    service, name = service_of(request), request.path_params["name"]
    # Twice, because float32 weights may be sent for a half-precision pipeline.
    allowance = 2 * service.get(name).require_pipeline().blueprint.weight_bytes
    files = budgets_of(request).files
    reserve(request, files, 0)
    with service.scratch_file() as path:
        with explaining_os_errors(f"write the weights in {path.parent}"), path.open("w+b") as file:
            async for piece in stream_body(request, "max_body_bytes", allowance):
                reserve(request, files, len(piece), room=0)
                await asyncio.to_thread(file.write, piece)
            size = file.tell()
            file.seek(0)
            # A header takes about 100 bytes a tensor, and a model of very many has large ones.
            check_header_length(file.read(8), size, MAX_HEADER_BYTES + allowance // 100)
        await service.get(name).load_weights(path)
    return Response(status_code=204)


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
