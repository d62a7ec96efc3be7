"""The JSON part of an inference request. Tensor data stays raw, to be converted in pieces."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from hetero.api.codecs.json_bodies import Name, decode_body
from hetero.errors import TooLargeError, UnreadableError
from hetero.service.settings import HIGHEST_MAX_DEPTH

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class TensorParameters(Struct, frozen=True, forbid_unknown_fields=True):
    """These are known so that their refusal can say what to use instead."""

    shared_memory_region: str | None = None
    shared_memory_byte_size: Count = 0
    shared_memory_offset: Count = 0


class InputParameters(TensorParameters, frozen=True):
    binary_data_size: Count | None = None


class OutputParameters(TensorParameters, frozen=True):
    binary_data: bool | None = None
    classification: Count = 0


class RequestParameters(Struct, frozen=True, forbid_unknown_fields=True):
    """`timeout` is in microseconds, and 0 means none. There is only one level of `priority`."""

    binary_data_output: bool = False
    timeout: Count = 0
    priority: Annotated[int, Meta(ge=0)] = 0
    sequence_id: int | str | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None


class Input(Struct, forbid_unknown_fields=True):
    name: Name
    shape: list[Count]
    datatype: Name
    parameters: InputParameters = InputParameters()
    data: Raw = Raw()

    def __post_init__(self) -> None:
        """Refuse during parsing, before a long shape is kept for each further input too."""
        if len(self.shape) > HIGHEST_MAX_DEPTH:
            raise TooLargeError(
                f"input '{self.name}' has {len(self.shape):,} dimensions; send a flatter one",
                self.name,
            )


class RequestedOutput(Struct, forbid_unknown_fields=True):
    name: Name
    parameters: OutputParameters = OutputParameters()


class RequestHeader(Struct, forbid_unknown_fields=True):
    inputs: list[Input]
    id: str | None = None
    model_name: str | None = None  # KServe's client repeats what the path says
    model_version: str | None = None
    outputs: list[RequestedOutput] | None = None
    parameters: RequestParameters = RequestParameters()


_DECODER = msgspec.json.Decoder(RequestHeader)
# The second branch passes over strings whole, and ends often enough to let other threads run.
_NON_FINITE_OR_OTHER_TEXT = re.compile(
    rb'(-?Infinity|NaN)|(?:"(?:[^"\\]++|\\.)*+"?|(?!-?Infinity|NaN)[^"]){1,65536}+', re.DOTALL
)


def decode_header(text: memoryview) -> RequestHeader:
    try:
        return decode_body(text, _DECODER)
    except UnreadableError:
        return decode_body(_quote_non_finite(text), _DECODER)


def _quote_non_finite(text: memoryview) -> bytearray:
    """tritonclient writes NaN and Infinity bare, which JSON does not allow."""
    quoted = bytearray()
    for match in _NON_FINITE_OR_OTHER_TEXT.finditer(text):
        quoted += b'"%b"' % match[1] if match[1] else match[0]
    return quoted
