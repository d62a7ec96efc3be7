"""Validates an inference's inputs once for each set of dtypes and shapes, and caches the result."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hetero.data.batches import shape_of
from hetero.errors import TooLargeError
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.rows import Verdict
from hetero.service.merging import MergeValidator
from hetero.service.settings import Settings

Values = dict[str, Any]
"""A pipeline's inputs or outputs, by name."""

CACHED_SHAPES = 1024


@dataclass(frozen=True, slots=True)
class RequestSignature:
    """What the batcher needs to know of a request. It follows from shapes, never from values."""

    outputs: tuple[str, ...]
    rows: int
    result_bytes: int  # of the largest value that the request computes
    merge_key: Hashable | None  # requests with equal keys may be merged; with None it runs alone
    validator: MergeValidator | None = None  # if merging must first pass a trial


class SignatureCache:
    """The signatures of one pipeline's recent requests. Use it on the event loop only."""

    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self._name = pipeline.spec.name
        self._pipeline = pipeline
        self._max_result_bytes = settings.max_result_bytes
        self._merging: dict[Hashable, tuple[Verdict, MergeValidator | None]] = {}
        self._signatures: dict[Hashable, RequestSignature] = {}
        self._sizes: dict[Hashable, int] = {}
        self._measuring = asyncio.Lock()

    def lookup(self, inputs: Values, outputs: Sequence[str] | None) -> RequestSignature | None:
        """The cached signature, if inputs like these are known to be valid as they are."""
        return self._signatures.get(_key(inputs, outputs))

    async def validate(
        self, inputs: Values, outputs: Sequence[str] | None
    ) -> tuple[Values, RequestSignature]:
        """The inputs that these outputs need, in their declared dtypes, and their signature.

        Raises for wrong inputs. A new shape is traced through the modules, in a thread.
        """
        spec, wanted = self._pipeline.spec, self._pipeline.requests.wanted(outputs)
        inputs = self._pipeline.requests.inputs_for(wanted, inputs)
        size = await self.check_size(inputs)
        rows = common_rows(inputs)
        signature = RequestSignature(wanted, rows or 1, size, None)
        # A model that batches continuously merges rows itself, and lets each leave when it ends.
        caches = {cache.module for cache in self._pipeline.driver.plan.caches}
        if rows and spec.batching and caches.isdisjoint(spec.needed(wanted)):
            signature = await self._with_merge_key(signature, inputs)
        _remember(self._signatures, _key(inputs, outputs), signature)
        return inputs, signature

    async def check_size(self, inputs: Values) -> int:
        """The bytes of the largest value that these inputs make. Raises if over the limit."""
        shapes = {name: shape_of(value) for name, value in inputs.items()}
        size = self._sizes.get(tuple(shapes.items()))
        if size is None:
            size = await self._measure(shapes)
        if size > self._max_result_bytes:
            raise TooLargeError(
                f"pipeline '{self._name}' would make a value of {size:,} bytes from these inputs, "
                f"over the limit of {self._max_result_bytes:,}; "
                "send fewer rows, or raise HETERO_MAX_RESULT_BYTES"
            )
        return size

    async def _with_merge_key(
        self, signature: RequestSignature, inputs: Values
    ) -> RequestSignature:
        """Requests may merge if they want the same outputs and their rows have equal shapes."""
        row_shapes = [shape_of(each)[1:] for each in inputs.values()]
        key = (signature.outputs, *row_shapes)
        if key not in self._merging:
            async with self._measuring:
                if key not in self._merging:
                    rows = self._pipeline.rows
                    verdict = await asyncio.to_thread(rows.of_joining, signature.outputs, inputs)
                    validator = MergeValidator(rows, verdict) if verdict.is_doubtful else None
                    _remember(self._merging, key, (verdict, validator))
        verdict, validator = self._merging[key]
        if verdict.mixing:
            return signature
        return replace(signature, merge_key=key, validator=validator)

    async def _measure(self, shapes: dict[str, tuple[int, ...]]) -> int:
        key = tuple(shapes.items())
        async with self._measuring:
            if key not in self._sizes:
                size = await asyncio.to_thread(self._pipeline.blueprint.largest_value_bytes, shapes)
                _remember(self._sizes, key, size)
            return self._sizes[key]


def common_rows(inputs: Values) -> int | None:
    """The number of rows, if all inputs have rows and agree on it."""
    counts = {
        len(value) if isinstance(value, list) else value.shape[0] if value.ndim else None
        for value in inputs.values()
    }
    return counts.pop() if len(counts) == 1 else None


def _key(inputs: Values, outputs: Sequence[str] | None) -> Hashable:
    key: list[Hashable] = []
    for name, value in inputs.items():
        is_dense = type(value) is not list and not value.is_nested
        key.append((name, value.dtype, value.shape) if is_dense else (name, len(value)))
    return frozenset(key), tuple(dict.fromkeys(outputs)) if outputs else None


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > CACHED_SHAPES:
        del table[next(iter(table))]
