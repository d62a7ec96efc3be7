"""The status page and /docs. All that they load comes from this server.

A browser cannot send a token when it opens a page. So where one is needed, a page arrives empty,
and its script asks for the token and fetches what there is to show.
"""

import asyncio
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hetero import __version__
from hetero.actors.head_watch import head
from hetero.api.monitoring import status
from hetero.api.monitoring.pipeline_stats import collect_pipeline_stats
from hetero.api.routing import LeanRoute, service_of

_HERE = Path(__file__).parent
_HEADERS = {
    "Cache-Control": "no-store",
    # Swagger UI sets styles on its elements, and keeps its icons in data: addresses.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'",
}

_templates = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"version": __version__, "head": head}
_templates.filters |= {"duration": status.duration}

router = APIRouter(route_class=LeanRoute, include_in_schema=False)


def mount_static_files(app: FastAPI) -> None:
    # fastapi-offline is here for the Swagger UI that it ships.
    files = StaticFiles(directory=_HERE / "static", packages=[("fastapi_offline", "static")])
    app.mount("/static", files)


@router.get("/")
async def status_page(request: Request) -> Response:
    is_open = service_of(request).settings.token is None
    return await _render("status.html", pipelines=await _statuses(request) if is_open else None)


@router.get("/status")
async def status_content(request: Request) -> Response:
    return await _render("pipelines.html", pipelines=await _statuses(request))


@router.get("/docs")
async def documentation(request: Request) -> Response:
    return await _render("docs.html")


async def _statuses(request: Request) -> list[status.PipelineStatus]:
    pipelines = await collect_pipeline_stats(service_of(request))
    request.app.state.recorder.flush()
    return [
        status.status_of_pipeline(stats, request.app.state.request_stats) for stats in pipelines
    ]


async def _render(template: str, **values: object) -> Response:
    """In a thread, since drawing a large plan takes many requests' worth of time."""
    page = await asyncio.to_thread(lambda: _templates.get_template(template).render(values))
    return HTMLResponse(page.encode(errors="replace"), headers=_HEADERS)
