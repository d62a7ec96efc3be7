"""The JSON bodies of `run` and `train`, and the same options given in the query string."""

from typing import Annotated, Any, TypeVar

import msgspec
from starlette.datastructures import QueryParams

from hetero.api.codecs.json_bodies import Name
from hetero.errors import InputError

MAX_MICRO_BATCHES = 4096

Names = Annotated[list[Name], msgspec.Meta(min_length=1)]


class Gradients(msgspec.Struct, forbid_unknown_fields=True):
    of: Name
    wrt: Names


class Body(msgspec.Struct, forbid_unknown_fields=True):
    inputs: dict[str, msgspec.Raw]


class RunBody(Body):
    outputs: Names | None = None
    gradients: Gradients | None = None


class TrainBody(Body):
    micro_batches: Annotated[int, msgspec.Meta(ge=1, le=MAX_MICRO_BATCHES)] = 1


B = TypeVar("B", bound=Body)


def options_from_query(body_type: type[B], query: QueryParams) -> B:
    """A body with no inputs. A safetensors request gives its options so: `?of=cost&wrt=x`."""
    for key in ("of", "micro_batches"):
        if len(set(query.getlist(key))) > 1:
            raise InputError(f"the query has several values for '{key}'; give one", key)
    options: dict[str, Any] = {**query, "inputs": {}}
    if "outputs" in query:
        options["outputs"] = query.getlist("outputs")
    if "of" in query or "wrt" in query:
        options.pop("wrt", None)
        options["gradients"] = {"of": options.pop("of", None), "wrt": query.getlist("wrt")}
    try:
        return msgspec.convert(options, body_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the query is wrong ({error!s:.200}); /docs lists its keys") from None


def merge_query(body: Body, query: QueryParams) -> None:
    """Add the query's options to a JSON body. Other keys are ignored: a proxy may add some."""
    body_type = type(body)
    known = {"outputs", "of", "wrt", *body_type.__struct_fields__} - {"inputs"}
    query = QueryParams([item for item in query.multi_items() if item[0] in known])
    asked, default = options_from_query(body_type, query), body_type(inputs={})
    for key in {"gradients" if key in ("of", "wrt") else key for key in query}:
        if getattr(body, key) not in (getattr(default, key), getattr(asked, key)):
            raise InputError(f"the query and the body disagree on '{key}'; give it once", key)
        setattr(body, key, getattr(asked, key))
