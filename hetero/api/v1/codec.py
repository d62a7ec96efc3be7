"""The bodies and answers of `run` and `train`, in JSON or safetensors."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.datastructures import QueryParams

from hetero.api.codecs.bodies import off_loop, read_body
from hetero.api.codecs.json_bodies import Name, decode_envelope
from hetero.api.codecs.json_tensors import encode_json, result_bytes, tensor_from_json
from hetero.api.codecs.json_texts import TEXT_OVERHEAD_BYTES, AdmitTexts, admit_any
from hetero.api.middleware.budgets import budgets_of, reserve, reserve_answer
from hetero.api.routing import header, service_of
from hetero.data import conform, conform_inputs, dump_json
from hetero.data.faults import input_error
from hetero.data.safetensors_bytes import (
    SAFETENSORS,
    check_header_length,
    header_length,
    pack_answer,
    unpack_tensors,
)
from hetero.errors import InputError, TooLargeError
from hetero.service.settings import SMALL_BYTES, Settings
from hetero.spec import InputSpec, PipelineSpec

JSON = "application/json"
MAX_MICRO_BATCHES = 4096

_UNCOUNTED_TEXT_BYTES = 2**20
_MOST_HEADER_ITEMS = 50_000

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


class Reader(Generic[B]):
    """Reads a request into its options and its inputs, as the pipeline declares them."""

    def __init__(self, form: type[B]) -> None:
        self._form = form
        self._decoder = msgspec.json.Decoder(form)

    async def read(self, request: Request) -> tuple[B, dict[str, Any]]:
        service = service_of(request)
        served = service.get(request.path_params["name"])
        served.check_room()  # under overload, refuse before paying for the body
        body = await read_body(request)
        if is_safetensors(header(request, b"content-type")):
            options = self._options_from_query(request.query_params)
            return options, await off_loop(len(body), read_safetensors, body, served.spec)
        max_depth, admit = service.settings.max_depth, partial(admit_texts, request, served.spec)
        options, inputs = await off_loop(
            len(body), self.read_json, body, served.spec, max_depth, admit
        )
        if request.scope["query_string"]:
            self._add_query(options, request.query_params)
        return options, inputs

    def read_json(
        self,
        body: bytes | bytearray,
        spec: PipelineSpec,
        max_depth: int,
        admit: AdmitTexts = admit_any,
    ) -> tuple[B, dict[str, Any]]:
        options = decode_envelope(body, self._decoder)
        inputs = {}
        for name, raw in options.inputs.items():
            inputs[name] = tensor_from_json(name, _declared(spec, name), raw, max_depth, admit)
        return options, inputs

    def _add_query(self, options: B, query: QueryParams) -> None:
        """Beside JSON, keys that could not change the answer pass, as a proxy may add some."""
        meaningful = {"outputs", "of", "wrt", *self._form.__struct_fields__} - {"inputs"}
        query = QueryParams([item for item in query.multi_items() if item[0] in meaningful])
        asked, default = self._options_from_query(query), self._form(inputs={})
        for key in {"gradients" if key in ("of", "wrt") else key for key in query}:
            if getattr(options, key) not in (getattr(default, key), getattr(asked, key)):
                raise InputError(f"the query and the body disagree on '{key}'; give it once", key)
            setattr(options, key, getattr(asked, key))

    def _options_from_query(self, query: QueryParams) -> B:
        """A safetensors body holds inputs alone, so the rest comes as `?of=cost&wrt=x`."""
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
            return msgspec.convert(options, self._form, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"the query is wrong ({error!s:.200}); /docs lists its keys") from None


RUN_READER = Reader(RunBody)
TRAIN_READER = Reader(TrainBody)


def is_safetensors(media_type: str | None) -> bool:
    return SAFETENSORS in (media_type or "").lower()


def admit_texts(request: Request, spec: PipelineSpec, name: str, count: int) -> None:
    """Short texts take many times their bytes, so many are made only if they can be of use."""
    size = count * TEXT_OVERHEAD_BYTES
    if size <= _UNCOUNTED_TEXT_BYTES:
        return
    declared = _declared(spec, name)
    if declared.dtype != "string":
        raise input_error(name, f"is {declared.dtype}, but it was sent as texts; send numbers")
    if declared.shape and declared.shape[0] not in (-1, count):
        raise input_error(
            name, f"has {count:,} texts, but the spec declares {declared.shape}; send that many"
        )
    reserve(request, budgets_of(request).bodies, size)


def size_of_answer(settings: Settings, answer: dict[str, Any]) -> int:
    """In bytes, if it is within the limit on results."""
    size = result_bytes(answer)
    most = settings.max_result_bytes
    if size > most:
        raise TooLargeError(
            f"the answer would take {size:,} bytes, over the limit of {most:,}; "
            "send fewer rows, or raise HETERO_MAX_RESULT_BYTES"
        )
    return size


async def write_answer(request: Request, answer: dict[str, Any]) -> Response:
    size = size_of_answer(service_of(request).settings, answer)
    reserve_answer(request, size)
    if is_safetensors(header(request, b"accept")):
        return Response(await off_loop(size, pack_answer, answer), media_type=SAFETENSORS)
    return Response(await off_loop(size, json_encoder(size), answer), media_type=JSON)


def json_encoder(size: int) -> Callable[[Any], bytes]:
    return dump_json if size <= SMALL_BYTES else encode_json


def read_safetensors(body: bytes | bytearray, spec: PipelineSpec) -> dict[str, Any]:
    check_header_length(body, len(body))
    end = 8 + header_length(body)
    if end <= len(body) and body.count(b",", 8, end) > _MOST_HEADER_ITEMS:
        raise TooLargeError(
            f"the safetensors header has over {_MOST_HEADER_ITEMS:,} items; send the inputs alone"
        )
    tensors = unpack_tensors(body)
    return {name: conform(name, _declared(spec, name), tensors[name]) for name in tensors}


def _declared(spec: PipelineSpec, name: str) -> InputSpec:
    if name not in spec.inputs:
        conform_inputs(spec, {name: None}, needed=())  # raises, naming the nearest input
    return spec.inputs[name]
