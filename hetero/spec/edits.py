"""Applies an edit of one spec to another, as a three-way merge does."""

from typing import Any

from hetero.spec.loading import load_spec
from hetero.spec.pipeline import PipelineSpec

_ABSENT = object()


def with_edit(spec: PipelineSpec, before: PipelineSpec, after: PipelineSpec) -> PipelineSpec:
    """`spec`, with each field that differs between the other two as it is `after`."""
    own, old, new = map(_fields_of, (spec, before, after))
    if own == old:
        return after
    if old == new:
        return spec
    merged = _merged(own, old, new)
    return load_spec(merged | {"modules": list(merged["modules"].values())})


def _fields_of(spec: PipelineSpec) -> dict[str, Any]:
    fields = spec.model_dump()
    return fields | {"modules": {module["name"]: module for module in fields["modules"]}}


def _merged(own: Any, old: Any, new: Any) -> Any:
    if old == new:
        return own
    if not all(isinstance(value, dict) for value in (own, old, new)):
        return new
    values = {
        key: _merged(*(side.get(key, _ABSENT) for side in (own, old, new))) for key in own | new
    }
    return {key: value for key, value in values.items() if value is not _ABSENT}
