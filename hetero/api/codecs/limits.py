"""Checks on what a request would make the server allocate, before it does."""

from typing import Any

from fastapi import Request

from hetero.api.codecs.json_tensors import result_bytes
from hetero.api.codecs.json_texts import TEXT_OVERHEAD_BYTES
from hetero.api.middleware.budgets import budgets_of, reserve
from hetero.data.conforming import declared_input
from hetero.data.input_errors import input_error
from hetero.errors import TooLargeError
from hetero.service.settings import Settings
from hetero.spec import PipelineSpec

_UNCOUNTED_TEXT_BYTES = 2**20


def admit_texts(request: Request, spec: PipelineSpec, name: str, count: int) -> None:
    """Reserve memory for an input of `count` texts, or refuse it if the spec cannot take them.

    As Python objects, short texts take many times their size in the body.
    """
    size = count * TEXT_OVERHEAD_BYTES
    if size <= _UNCOUNTED_TEXT_BYTES:
        return
    declared = declared_input(spec, name)
    if not declared.is_written_as_text:
        raise input_error(name, f"is {declared.dtype}, but it was sent as texts; send numbers")
    if declared.is_list and declared.shape and declared.shape[0] not in (-1, count):
        raise input_error(
            name, f"has {count:,} texts, but the spec declares {declared.shape}; send that many"
        )
    reserve(request, budgets_of(request).bodies, size)


def size_of_answer(settings: Settings, answer: dict[str, Any]) -> int:
    """In bytes. Raises if that is over the limit on results."""
    size = result_bytes(answer)
    most = settings.max_result_bytes
    if size > most:
        raise TooLargeError(
            f"the answer would take {size:,} bytes, over the limit of {most:,}; "
            "send fewer rows, or raise HETERO_MAX_RESULT_BYTES"
        )
    return size
