"""The JSON bodies of `run` and `train`, and the same options given in the query string."""

from typing import Annotated, Any, TypeVar

import msgspec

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
    micro_batches: Annotated[int, msgspec.Meta(ge=1, le=MAX_MICRO_BATCHES)] | msgspec.UnsetType = (
        msgspec.UNSET
    )


B = TypeVar("B", bound=Body)


def merge_query(body: Body, query: dict[str, Any]) -> None:
    """Add the query's options to the body's. There, `of` and `wrt` stand for `gradients`."""
    options = dict(query)
    if gradients := {key: options.pop(key) for key in ("of", "wrt") if key in options}:
        options["gradients"] = gradients
    try:
        asked = msgspec.convert({"inputs": {}, **options}, type(body))
    except msgspec.ValidationError as error:
        raise InputError(f"the query is wrong ({error!s:.200}); /docs lists its keys") from None
    for key in options:
        if getattr(body, key) and getattr(body, key) != getattr(asked, key):
            raise InputError(f"the query and the body disagree on '{key}'; give it once", key)
        setattr(body, key, getattr(asked, key))
