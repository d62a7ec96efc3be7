"""Checks an inference's inputs once for each set of types and shapes, and remembers the verdict."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from hetero.errors import TooLargeError
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.rows import Verdict
from hetero.service.batching import Form
from hetero.service.merging import Probation, Values, common_rows
from hetero.service.settings import Settings

REMEMBERED_SHAPES = 1024


class Forms:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self._name = pipeline.spec.name
        self._pipeline = pipeline
        self._max_result_bytes = settings.max_result_bytes
        self._merging: dict[Hashable, tuple[Verdict, Probation | None]] = {}
        self._forms: dict[Hashable, Form] = {}
        self._sizes: dict[Hashable, int] = {}
        self._measuring = asyncio.Lock()

    def familiar(self, inputs: Values, outputs: Sequence[str] | None) -> Form | None:
        """The form, if `check` would pass these inputs as they are, as it has others like them."""
        return self._forms.get(_key(inputs, outputs))

    async def check(self, inputs: Values, outputs: Sequence[str] | None) -> tuple[Values, Form]:
        """The inputs that these outputs need, as the spec declares them, and their form."""
        wanted = self._pipeline.requests.wanted(outputs)
        inputs = self._pipeline.requests.inputs_for(wanted, inputs)
        size = await self.check_size(inputs)
        rows = common_rows(inputs)
        form = Form(wanted, rows or 1, size, None)
        if rows and self._pipeline.spec.batching:
            form = await self._with_kind(form, inputs)
        _remember(self._forms, _key(inputs, outputs), form)
        return inputs, form

    async def check_size(self, inputs: Values) -> int:
        """The largest value that these inputs would make, if it is within the limit."""
        shapes = {
            name: (len(value),) if isinstance(value, list) else tuple(value.shape)
            for name, value in inputs.items()
        }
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

    async def _with_kind(self, form: Form, inputs: Values) -> Form:
        """Requests of one kind want the same outputs, and their rows have the same shapes."""
        kind = (form.outputs, *[tuple(getattr(each, "shape", ()))[1:] for each in inputs.values()])
        if kind not in self._merging:
            async with self._measuring:
                if kind not in self._merging:
                    rows = self._pipeline.rows
                    verdict = await asyncio.to_thread(rows.of_joining, form.outputs, inputs)
                    probation = Probation(rows, verdict) if verdict.is_doubtful else None
                    _remember(self._merging, kind, (verdict, probation))
        verdict, probation = self._merging[kind]
        return form if verdict.mixing else replace(form, kind=kind, probation=probation)

    async def _measure(self, shapes: dict[str, tuple[int, ...]]) -> int:
        key = tuple(shapes.items())
        async with self._measuring:
            if key not in self._sizes:
                size = await asyncio.to_thread(self._pipeline.blueprint.largest_value_bytes, shapes)
                _remember(self._sizes, key, size)
            return self._sizes[key]


def _key(inputs: Values, outputs: Sequence[str] | None) -> Hashable:
    key: list[Hashable] = []
    for name, value in inputs.items():
        key.append((name, len(value)) if type(value) is list else (name, value.dtype, value.shape))
    return frozenset(key), tuple(dict.fromkeys(outputs)) if outputs else None


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > REMEMBERED_SHAPES:
        del table[next(iter(table))]
