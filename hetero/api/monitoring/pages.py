"""The status page and /docs. All that they load comes from this server.

A browser cannot send a token when it opens a page. So where one is needed, a page arrives empty,
and its script asks for the token and fetches what there is to show.
"""

import asyncio
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from hetero import __version__
from hetero.actors.head_watch import head
from hetero.api.monitoring import status
from hetero.api.replies import Reply
from hetero.api.request import Request
from hetero.api.routing import Routes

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

# fastapi-offline is here for the Swagger UI that it ships.
_static_files = StaticFiles(directory=_HERE / "static", packages=[("fastapi_offline", "static")])

routes = Routes()


@routes.add("GET", "/")
async def status_page(request: Request) -> Reply:
    is_open = request.service.settings.token is None
    return await _render("status.html", pipelines=await _statuses(request) if is_open else None)


@routes.add("GET", "/status")
async def status_content(request: Request) -> Reply:
    return await _render("pipelines.html", pipelines=await _statuses(request))


@routes.add("GET", "/docs")
async def documentation(request: Request) -> Reply:
    return await _render("docs.html")


@routes.add("GET", "/static/{file:path}")
@routes.add("HEAD", "/static/{file:path}")
async def static_file(request: Request) -> Response:
    path = _static_files.get_path({**request.scope, "root_path": "/static"})
    return await _static_files.get_response(path, request.scope)


async def _statuses(request: Request) -> list[status.PipelineStatus]:
    pipelines = await status.collect_pipeline_stats(request.service)
    request_stats = request.scope["app"].request_stats
    return [status.status_of_pipeline(stats, request_stats) for stats in pipelines]


async def _render(template: str, **values: object) -> Reply:
    """In a thread, since drawing a large plan takes many requests' worth of time."""
    page = await asyncio.to_thread(lambda: _templates.get_template(template).render(values))
    return Reply([page.encode(errors="replace")], "text/html; charset=utf-8", headers=_HEADERS)
