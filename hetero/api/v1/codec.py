"""Decodes the bodies of `run` and `train`, which may be uploads too, and encodes answers."""

import re
from functools import partial
from typing import Any

import msgspec

from hetero.api.codecs.inference import admit_texts
from hetero.api.codecs.json_bodies import decode_body
from hetero.api.codecs.json_tensors import encode_json, tensor_from_json
from hetero.api.codecs.uploads import MULTIPART, inputs_from_form
from hetero.api.replies import JSON, Reply
from hetero.api.request import Request
from hetero.api.v1.messages import B, RunBody, TrainBody, merge_query
from hetero.data import dump_json
from hetero.data.cells import conform_written
from hetero.data.conforming import declared_input
from hetero.data.safetensors_bytes import (
    SAFETENSORS,
    check_header_length,
    header_length,
    pack_answer,
    unpack_tensors,
)
from hetero.errors import TooLargeError
from hetero.service.settings import SMALL_BYTES
from hetero.service.signatures import Values
from hetero.spec import PipelineSpec

_RUN = msgspec.json.Decoder(RunBody)
_TRAIN = msgspec.json.Decoder(TrainBody)
_START_OF_JSON = re.compile(rb'\s*+\{\s*+"(inputs|outputs|gradients)"')
_MOST_HEADER_ITEMS = 50_000


def decode_run(request: Request, spec: PipelineSpec, body: bytearray) -> tuple[RunBody, Values]:
    return _decode(request, spec, body, _RUN)


def decode_train(request: Request, spec: PipelineSpec, body: bytearray) -> tuple[TrainBody, Values]:
    return _decode(request, spec, body, _TRAIN)


def encode_run(request: Request, answer: dict[str, Any], size: int) -> Reply:
    """Accept chooses the format."""
    if SAFETENSORS in request.header(b"accept").lower():
        return Reply([pack_answer(answer)], SAFETENSORS)
    return Reply([dump_json(answer) if size <= SMALL_BYTES else encode_json(answer)], JSON)


def _decode(
    request: Request, spec: PipelineSpec, body: bytearray, decoder: "msgspec.json.Decoder[B]"
) -> tuple[B, Values]:
    """The options, and the inputs in their declared dtypes. Content-Type chooses the format."""
    content_type = request.header(b"content-type")
    media_type, max_depth = content_type.lower(), request.service.settings.max_depth
    options: B = decoder.type(inputs={})
    if SAFETENSORS in media_type:
        inputs = _read_safetensors(body, spec)
    elif media_type.startswith(MULTIPART):
        inputs = inputs_from_form(body, content_type, spec, max_depth)
    elif not _is_json(body, media_type) and (name := _sole_file_input(spec)):
        inputs = {name: [bytes(body)]}
    else:
        options, admit = decode_body(body, decoder), partial(admit_texts, request, spec)
        inputs = {
            name: tensor_from_json(name, declared_input(spec, name), raw, max_depth, admit)
            for name, raw in options.inputs.items()
        }
    if request.query:
        merge_query(options, request.query)
    return options, inputs


def _is_json(body: bytearray, media_type: str) -> bool:
    """curl labels any body as a form unless told otherwise, so JSON is known by its start too."""
    is_unlabelled = not media_type or "x-www-form-urlencoded" in media_type
    return "json" in media_type or (is_unlabelled and _START_OF_JSON.match(body) is not None)


def _sole_file_input(spec: PipelineSpec) -> str | None:
    """The input that a whole body stands for, if the pipeline needs one file and nothing else."""
    needed = spec.needed(spec.outputs)
    names = [name for name in spec.inputs if name in needed]
    return names[0] if len(names) == 1 and spec.inputs[names[0]].dtype == "bytes" else None


def _read_safetensors(body: bytearray, spec: PipelineSpec) -> Values:
    check_header_length(body, len(body))
    end = 8 + header_length(body)
    if end <= len(body) and body.count(b",", 8, end) > _MOST_HEADER_ITEMS:
        raise TooLargeError(
            f"the safetensors header has over {_MOST_HEADER_ITEMS:,} items; send the inputs alone"
        )
    tensors = unpack_tensors(body)
    return {
        name: conform_written(name, declared_input(spec, name), tensors[name]) for name in tensors
    }
