"""Decodes the body of an `infer` request, and encodes its answer, compressed if the client asks."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

from hetero.api.codecs.bodies import WINDOW_BITS
from hetero.api.codecs.interface import GetHeader, PlainInference
from hetero.api.codecs.json_texts import AdmitTexts, admit_any
from hetero.api.codecs.replies import Reply
from hetero.api.v2.decoding import decode_request
from hetero.api.v2.encoding import encode_response, outputs_to_compute
from hetero.api.v2.messages import RequestHeader
from hetero.api.v2.metadata import VERSION
from hetero.data.cells import conform_written
from hetero.errors import InputError, UnreadableError
from hetero.service.signatures import Values
from hetero.spec import PipelineSpec

_HEADER_LENGTH = b"inference-header-content-length"
_ALIGNMENT = 16
_REFUSED = re.compile(r"q=0(\.0*)?")


class InferCodec:
    """A body is JSON, which the protocol calls its header, and then any binary tensors.

    `padding` is the number of bytes to put before a body, so that those tensors lie aligned.
    """

    def __init__(self, header: GetHeader, max_depth: int) -> None:
        self._max_depth = max_depth
        self._header_length = _parse_header_length(header(_HEADER_LENGTH))
        self._encoding = _choose_encoding(header(b"accept-encoding") or "")
        self.padding = -(self._header_length or 0) % _ALIGNMENT

    def decode(
        self, padded_body: bytearray, spec: PipelineSpec, admit: AdmitTexts = admit_any
    ) -> tuple[RequestHeader, Values]:
        """The request's JSON and its inputs. Binary tensors are views of `padded_body`."""
        body = memoryview(padded_body)[self.padding :]
        files = [name for name, declared in spec.inputs.items() if declared.dtype == "bytes"]
        header, inputs = decode_request(body, self._header_length, self._max_depth, admit, files)
        if header.model_name or header.model_version:
            _check_same_model(header, spec.name)
        for name, declared in spec.inputs.items():
            if name in inputs and declared.is_written_as_text and name not in files:
                inputs[name] = conform_written(name, declared, inputs[name])
        return header, inputs

    def decode_plain(self, body: bytes, spec: PipelineSpec) -> PlainInference | None:
        asked, inputs = self.decode(bytearray(self.padding) + body, spec)
        if asked.parameters.timeout:
            return None
        wanted = outputs_to_compute(asked, spec.outputs)
        return inputs, wanted, lambda outputs, _size: self.encode(spec.name, asked, outputs)

    def encode(self, model: str, asked: RequestHeader, outputs: Values) -> Reply:
        json, binary_parts = encode_response(model, asked, outputs)
        parts: Sequence[bytes | memoryview] = [json, *binary_parts]
        headers = [(_HEADER_LENGTH, b"%d" % len(json))] if binary_parts else []
        if self._encoding is not None:
            headers.append((b"content-encoding", self._encoding.encode()))
            parts = _compress(parts, self._encoding)
        media_type = b"application/octet-stream" if binary_parts else b"application/json"
        return Reply(media_type, parts, headers)


def _check_same_model(header: RequestHeader, name: str) -> None:
    for key, in_path in (("model_name", name), ("model_version", VERSION)):
        if (in_body := getattr(header, key)) and in_body != in_path:
            raise InputError(
                f"the body's {key} is {in_body[:100]!r}, but the path's is '{in_path}'; "
                "make them agree, or leave it out",
                key,
            )


def _parse_header_length(value: str | None) -> int | None:
    if value is None:
        return None
    if not (value.isascii() and value.isdigit() and len(value) < 20):
        raise UnreadableError(
            f"Inference-Header-Content-Length cannot be '{value}'; "
            "give the length in bytes of the JSON at the start of the body"
        )
    return int(value)


@lru_cache(maxsize=32)
def _choose_encoding(accepted: str) -> str | None:
    """The first encoding in an Accept-Encoding header that this server has."""
    for offer in accepted.lower().replace(" ", "").split(","):
        encoding, _, quality = offer.partition(";")
        if encoding in WINDOW_BITS and not _REFUSED.fullmatch(quality):
            return encoding
    return None


def _compress(parts: Sequence[bytes | memoryview], encoding: str) -> list[bytes]:
    # Tensors gain next to nothing from the slower levels.
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=WINDOW_BITS[encoding])
    return [*map(stream.compress, parts), stream.flush()]
