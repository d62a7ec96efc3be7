"""What the codecs of /v1 and /v2 have in common. The express lane knows them by this alone."""

from collections.abc import Callable, Sequence
from typing import Protocol

from hetero.api.codecs.replies import Reply
from hetero.service.signatures import Values
from hetero.spec import PipelineSpec

GetHeader = Callable[[bytes], str | None]
"""Gives a request's header, by its name in lower case."""
EncodeOutputs = Callable[[Values, int], Reply]
"""Takes a pipeline's outputs and their size in bytes."""
PlainInference = tuple[Values, Sequence[str] | None, EncodeOutputs]
"""The inputs, the names of the outputs wanted, and how to encode the reply."""


class InferenceCodec(Protocol):
    """Made from a request's headers, and good for every request that has the same."""

    def __init__(self, header: GetHeader, max_depth: int) -> None: ...

    def decode_plain(self, body: bytes, spec: PipelineSpec) -> PlainInference | None:
        """For a small body. None if it asks for more than outputs, such as gradients."""
