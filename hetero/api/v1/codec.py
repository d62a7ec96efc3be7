"""Decodes the bodies of `run` and `train`, which may be uploads too, and encodes answers."""

import re
from typing import Any, Generic

import msgspec

from hetero.api.codecs.interface import GetHeader, PlainInference
from hetero.api.codecs.json_bodies import decode_body
from hetero.api.codecs.json_tensors import encode_json, tensor_from_json
from hetero.api.codecs.json_texts import AdmitTexts, admit_any
from hetero.api.codecs.replies import Reply
from hetero.api.codecs.uploads import MULTIPART, inputs_from_form
from hetero.api.routing import JSON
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

_JSON, _SAFETENSORS = JSON.encode(), SAFETENSORS.encode()
_REQUEST = re.compile(rb'\s*+\{\s*+"(inputs|outputs|gradients)"')
_MOST_HEADER_ITEMS = 50_000


class Codec(Generic[B]):
    """Content-Type chooses the format of the body, and Accept that of the answer."""

    _body_type: type[B]
    _decoder: "msgspec.json.Decoder[B]"

    def __init__(self, header: GetHeader, max_depth: int) -> None:
        self._max_depth = max_depth
        self._content_type = header(b"content-type") or ""
        self._is_declared_json = self._content_type == JSON
        self._writes_safetensors = _is_safetensors(header(b"accept"))

    def decode(
        self,
        body: bytes | bytearray,
        spec: PipelineSpec,
        query: dict[str, Any] | None = None,
        admit: AdmitTexts = admit_any,
    ) -> tuple[B, Values]:
        """The request's options, and its inputs in the dtypes that the spec declares."""
        if not self._is_declared_json and (inputs := self._unless_json(body, spec)) is not None:
            options = self._body_type(inputs={})
        else:
            options, inputs = decode_body(body, self._decoder), {}
        for name, raw in options.inputs.items():
            declared = declared_input(spec, name)
            inputs[name] = tensor_from_json(name, declared, raw, self._max_depth, admit)
        if query:
            merge_query(options, query)
        return options, inputs

    def _unless_json(self, body: bytes | bytearray, spec: PipelineSpec) -> Values | None:
        """curl labels any body as a form unless told otherwise, so JSON is known by its start."""
        media_type = self._content_type.lower()
        if SAFETENSORS in media_type:
            return _read_safetensors(body, spec)
        if media_type.startswith(MULTIPART):
            return inputs_from_form(body, self._content_type, spec, self._max_depth)
        files = [name for name, declared in spec.inputs.items() if declared.dtype == "bytes"]
        if not files or "json" in media_type:
            return None
        name, needed = files[0], spec.needed(spec.outputs)
        if [each for each in spec.inputs if each in needed] != [name]:
            return None
        is_unlabelled = not media_type or "x-www-form-urlencoded" in media_type
        return None if is_unlabelled and _REQUEST.match(body) else {name: [bytes(body)]}


class TrainCodec(Codec[TrainBody]):
    _body_type = TrainBody
    _decoder = msgspec.json.Decoder(TrainBody)


class RunCodec(Codec[RunBody]):
    _body_type = RunBody
    _decoder = msgspec.json.Decoder(RunBody)

    def decode_plain(self, body: bytes, spec: PipelineSpec) -> PlainInference | None:
        options, inputs = self.decode(body, spec)
        return None if options.gradients else (inputs, options.outputs, self.encode)

    def encode(self, outputs: Values, size: int, gradients: Values | None = None) -> Reply:
        """`size` is that of all the values, in bytes."""
        answer = {"outputs": outputs}
        if gradients is not None:
            answer["gradients"] = gradients
        if self._writes_safetensors:
            return Reply(_SAFETENSORS, [pack_answer(answer)])
        return Reply(_JSON, [dump_json(answer) if size <= SMALL_BYTES else encode_json(answer)])


def _is_safetensors(media_type: str | None) -> bool:
    return SAFETENSORS in (media_type or "").lower()


def _read_safetensors(body: bytes | bytearray, spec: PipelineSpec) -> Values:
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
