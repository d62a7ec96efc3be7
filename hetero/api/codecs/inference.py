"""The first and the last step of every route that computes, whatever its format.

A format gives a function that decodes a body and one that encodes an answer. Here they are called
within the limits, and in a thread if there is much to do. A thread helps only if the function lets
go of the GIL, or works in short pieces.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from hetero.api.codecs.bodies import read_body
from hetero.api.codecs.json_tensors import result_bytes
from hetero.api.replies import Reply
from hetero.api.request import Request
from hetero.data.conforming import declared_input
from hetero.data.input_errors import input_error
from hetero.errors import TooLargeError
from hetero.service.settings import SMALL_BYTES
from hetero.service.signatures import Values
from hetero.spec import PipelineSpec

T = TypeVar("T")

_TEXT_OVERHEAD_BYTES = 64  # what Python takes for a text besides its characters
_UNCOUNTED_TEXT_BYTES = 2**20


async def decode_inputs(
    request: Request, decode: Callable[[Request, PipelineSpec, bytearray], T]
) -> T:
    """Read the body, and decode it for the pipeline that the path names."""
    served = request.pipeline()
    served.check_capacity()  # under overload, refuse before paying for the body
    body = await read_body(request)
    if len(body) > SMALL_BYTES:
        return await asyncio.to_thread(decode, request, served.spec, body)
    # By yielding, requests that arrived together are decoded one right after another. The code
    # then stays in the processor's cache, which saves a tenth of a small request.
    await asyncio.sleep(0)
    decoded = decode(request, served.spec, body)
    await asyncio.sleep(0)
    return decoded


async def encode_answer(
    request: Request,
    values: Values,
    encode: Callable[[Request, Values, int], Reply],
    other_bytes: int = 0,
) -> Reply:
    """Encode a pipeline's results. `encode` also gets their size in bytes.

    `other_bytes` is for what the answer repeats of the request.
    """
    size, limit = result_bytes(values), request.service.settings.max_result_bytes
    if size > limit:
        raise TooLargeError(
            f"the answer would take {size:,} bytes, over the limit of {limit:,}; "
            "send fewer rows, or raise HETERO_MAX_RESULT_BYTES"
        )
    size += other_bytes
    if size <= SMALL_BYTES:
        return encode(request, values, size)
    request.reserve_answer(size)
    return await asyncio.to_thread(encode, request, values, size)


def admit_texts(request: Request, spec: PipelineSpec, name: str, count: int) -> None:
    """Reserve memory for an input of `count` texts, or refuse it if the spec cannot take them.

    As Python objects, short texts take many times their size in the body.
    """
    size = count * _TEXT_OVERHEAD_BYTES
    if size <= _UNCOUNTED_TEXT_BYTES:
        return
    declared = declared_input(spec, name)
    if not declared.is_written_as_text:
        raise input_error(name, f"is {declared.dtype}, but it was sent as texts; send numbers")
    is_one_a_row = declared.dtype in ("string", "bytes")
    if is_one_a_row and declared.shape and declared.shape[0] not in (-1, count):
        raise input_error(
            name, f"has {count:,} texts, but the spec declares {declared.shape}; send that many"
        )
    request.reserve(request.budgets.bodies, size)
