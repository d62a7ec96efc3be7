"""The names by which the standard routes know the pipelines that have a `task`."""

from typing import Any

from hetero.api.openapi import TEXT, json_content, list_of, object_schema
from hetero.api.replies import Reply, json_reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes
from hetero.errors import InputError, NotFoundError, did_you_mean
from hetero.service.served_pipeline import ServedPipeline

TAG = "standard"

_MODEL = object_schema(
    {"id": TEXT, "object": TEXT, "created": {"type": "integer"}, "owned_by": TEXT, "task": TEXT}
)
_LIST = Operation(TAG, json_content(object_schema({"object": TEXT, "data": list_of(_MODEL)})))

routes = Routes()


@routes.add("GET", "/v1/models", _LIST)
async def list_models(request: Request) -> Reply:
    """Every pipeline that has a task, under its alias and under its name."""
    models = [_describe(name, served) for name, served in _by_name(request).items()]
    return json_reply({"object": "list", "data": models})


@routes.add("GET", "/v1/models/{model:path}", Operation(TAG, json_content(_MODEL), errors=(404,)))
async def retrieve_model(request: Request) -> Reply:
    """One of them."""
    name = request.path_params["model"]
    return json_reply(_describe(name, find_model(request, name)))


def find_model(request: Request, name: str, task: str | None = None) -> ServedPipeline:
    """It counts the request as that pipeline's. Enter its `admitted` before the next `await`."""
    pipelines = request.service.pipelines
    served = pipelines.get(name)
    if served is None or not served.spec.task:
        served = _by_name(request).get(name, served)
    if served is None:
        if namesakes := [own.name for own in pipelines.values() if own.spec.alias == name]:
            raise InputError(
                f"the pipelines {' and '.join(namesakes)} have the alias {name!r:.200}; "
                "ask for one by its name",
                "model",
            )
        hint = did_you_mean(name[:200], _by_name(request)) or "; GET /v1/models lists them"
        raise NotFoundError(f"there is no model {name[:200]!r}{hint}", "model")
    request.path_params["name"] = served.name
    if not served.spec.task:
        raise NotFoundError(
            f"pipeline '{name}' answers no standard route; give its spec a `task`", "model"
        )
    if task not in (None, served.spec.task):
        raise InputError(
            f"model {name!r:.200} is for {served.spec.task}, not {task}; "
            "GET /v1/models gives each one's task",
            "model",
        )
    return served


def _by_name(request: Request) -> dict[str, ServedPipeline]:
    """A name wins over an alias, and an alias that several have stands for none of them."""
    named = {name: own for name, own in request.service.pipelines.items() if own.spec.task}
    aliases = [served.spec.alias for served in named.values()]
    return {
        alias: served
        for alias, served in zip(aliases, named.values(), strict=True)
        if alias and aliases.count(alias) == 1
    } | named


def _describe(name: str, served: ServedPipeline) -> dict[str, Any]:
    fields = {"id": name, "object": "model", "created": served.created, "owned_by": "hetero"}
    return fields | {"task": served.spec.task}
