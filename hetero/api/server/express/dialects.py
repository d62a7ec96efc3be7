"""The two routes of the lane: from a body to inputs, and from outputs to a reply."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from fastapi import Response

from hetero.api.server.express.heads import Head
from hetero.api.v1.codec import JSON, RUN_READER, is_safetensors, json_encoder, read_safetensors
from hetero.api.v2.binary import HEADER_LENGTH
from hetero.api.v2.decoding import decode_request, padding_for, parse_header_length
from hetero.api.v2.encoding import encode_response, outputs_to_compute
from hetero.api.v2.messages import RequestHeader
from hetero.api.v2.response import InferenceResponse
from hetero.data.safetensors_bytes import SAFETENSORS, pack_answer
from hetero.service.merging import Values
from hetero.spec import PipelineSpec

Reply = tuple[bytes, bytes]
"""Header lines, the content's length among them, and the body."""
Write = Callable[[Values, int], Reply]
"""Takes the outputs and their size in bytes."""
Question = tuple[Values, Sequence[str] | None, Write]
"""The inputs, the outputs wanted, and how to reply."""


class Dialect(Protocol):
    def __init__(self, head: Head, max_depth: int) -> None: ...

    def read(self, body: bytes, spec: PipelineSpec) -> Question | None:
        """None if it asks for more than a plain inference."""


class Run:
    """`POST /v1/pipelines/{name}/run`"""

    def __init__(self, head: Head, max_depth: int) -> None:
        self._max_depth = max_depth
        self._reads_safetensors = is_safetensors(head.header(b"content-type"))
        self._write = _as_safetensors if is_safetensors(head.header(b"accept")) else _as_json

    def read(self, body: bytes, spec: PipelineSpec) -> Question | None:
        if self._reads_safetensors:
            return read_safetensors(body, spec), None, self._write
        options, inputs = RUN_READER.read_json(body, spec, self._max_depth)
        return None if options.gradients else (inputs, options.outputs, self._write)


class Infer:
    """`POST /v2/models/{name}/infer`"""

    def __init__(self, head: Head, max_depth: int) -> None:
        self._max_depth = max_depth
        self._header_length = parse_header_length(head.header(HEADER_LENGTH.encode()))
        self._padding = padding_for(self._header_length)
        self._accepted = head.header(b"accept-encoding")

    def read(self, body: bytes, spec: PipelineSpec) -> Question | None:
        aligned = memoryview(bytearray(self._padding) + body)[self._padding :]
        asked, inputs = decode_request(aligned, self._header_length, self._max_depth)
        if asked.parameters.timeout:
            return None
        return inputs, outputs_to_compute(asked, spec.outputs), partial(self._write, spec, asked)

    def _write(self, spec: PipelineSpec, asked: RequestHeader, outputs: Values, _: int) -> Reply:
        response = InferenceResponse(*encode_response(spec.name, asked, outputs), self._accepted)
        return lines_of(response.raw_headers), b"".join(response.parts)


def reply_of(response: Response) -> Reply:
    return lines_of(response.raw_headers), bytes(response.body)


def lines_of(headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


def _lines_for(media_type: str) -> bytes:
    return b"content-length: %%d\r\ncontent-type: %b\r\n" % media_type.encode()


_JSON_LINES, _SAFETENSORS_LINES = _lines_for(JSON), _lines_for(SAFETENSORS)


def _as_json(outputs: dict[str, Any], size: int) -> Reply:
    body = json_encoder(size)({"outputs": outputs})
    return _JSON_LINES % len(body), body


def _as_safetensors(outputs: dict[str, Any], size: int) -> Reply:
    body = pack_answer({"outputs": outputs})
    return _SAFETENSORS_LINES % len(body), body
