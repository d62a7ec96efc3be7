"""Routes that move weights. They pass through a file, so that their size costs no memory."""

import asyncio
from collections.abc import Iterator
from typing import BinaryIO

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from hetero.api import openapi
from hetero.api.bodies import stream_body
from hetero.api.routing import LeanRoute, service_of
from hetero.service.packing import SAFETENSORS

PIECE_BYTES = 2**20

router = APIRouter(route_class=LeanRoute, tags=["weights"])


@router.get("/v1/pipelines/{name}/weights", openapi_extra=openapi.GET_WEIGHTS)
async def get_weights(request: Request) -> Response:
    """The weights as safetensors, keyed `module.parameter`."""
    service = service_of(request)
    served = service.get(request.path_params["name"])
    with service.scratch_file() as path:
        await served.save_weights(path)
        headers = {
            "Content-Length": str(path.stat().st_size),
            "Content-Disposition": f'attachment; filename="{served.name}.safetensors"',
        }
        # The open file outlives its name, and so nothing is left however the download ends.
        return StreamingResponse(_pieces(path.open("rb")), 200, headers, SAFETENSORS)


@router.put("/v1/pipelines/{name}/weights", status_code=204, openapi_extra=openapi.PUT_WEIGHTS)
async def put_weights(request: Request) -> Response:
    """Replace all the weights, between requests. Wrong names or shapes change nothing."""
    service, name = service_of(request), request.path_params["name"]
    # Twice, because float32 weights may be sent for a half-precision pipeline.
    allowance = 2 * service.get(name).require_pipeline().blueprint.weight_bytes
    with service.scratch_file() as path:
        with path.open("wb") as file:
            async for piece in stream_body(request, "max_body_bytes", allowance):
                await asyncio.to_thread(file.write, piece)
        await service.get(name).load_weights(path)
    return Response(status_code=204)


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while piece := file.read(PIECE_BYTES):
            yield piece
