"""From a dict, a file or a request body to a `PipelineSpec`, or to one clear sentence."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hetero.errors import SpecError
from hetero.spec.document import MAX_ALIASES, MAX_DEPTH, parse_document
from hetero.spec.parts import LIST_TAG, OTHER_TAG, UnknownField
from hetero.spec.paths import local_path
from hetero.spec.pipeline import PipelineSpec
from hetero.spec.text import decode, read_bytes

SpecSource = Mapping[str, Any] | str | os.PathLike[str] | PipelineSpec


def load_spec(source: SpecSource, **overrides: Any) -> PipelineSpec:
    """Validate a spec. Each override that is not None replaces the field of its name."""
    overrides = {field: value for field, value in overrides.items() if value is not None}
    if "weights" in overrides:
        overrides["weights"] = local_path(overrides["weights"], "weights").absolute()
    if isinstance(source, PipelineSpec):
        return _validate(dict(source), overrides) if overrides else source
    if isinstance(source, str | os.PathLike):
        return _load_file(Path(source), overrides)
    return _validate(source, overrides)


def parse_spec(
    data: bytes, *, max_depth: int = MAX_DEPTH, max_aliases: int = MAX_ALIASES
) -> PipelineSpec:
    """Validate a spec given as YAML or JSON. This opens no file."""
    place = "the spec"
    return _validate(parse_document(decode(data, place), place, max_depth, max_aliases), {})


def read_document(path: Path) -> Any:
    """A spec file's fields as they were written."""
    return parse_document(decode(read_bytes(path), str(path)), str(path), MAX_DEPTH, MAX_ALIASES)


def _load_file(path: Path, overrides: Mapping[str, Any]) -> PipelineSpec:
    document = read_document(path)
    try:
        spec = _validate(document, overrides)
    except SpecError as error:
        raise SpecError(f"{path}: {error}", error.field) from None
    if spec.weights is not None:
        spec.weights = str(path.absolute().parent / os.path.expanduser(spec.weights))
    return spec


def _validate(document: Any, overrides: Mapping[str, Any]) -> PipelineSpec:
    if not isinstance(document, Mapping):
        found = "empty" if document is None else reprlib.repr(document)
        raise SpecError(f"the spec is {found}; write a map with the fields inputs and modules")
    try:
        return PipelineSpec.model_validate({**document, **overrides})
    except ValidationError as error:
        raise _first_fault(error.errors(include_url=False)[0], document) from None


def _first_fault(details: ErrorDetails, document: Mapping[str, Any]) -> SpecError:
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, SpecError):
        return cause
    location = [step for step in details["loc"] if step not in (LIST_TAG, OTHER_TAG, "[key]")]
    if isinstance(cause, UnknownField):
        location.append(cause.key)
    match location:
        case ["modules", int(index), *rest] if rest != ["name"]:
            location[1] = _module_name(document, index)
    field = ".".join(f"{step!r:.100}".strip("'") for step in location)
    return SpecError.at(field, f"{cause or _describe(details)}")


def _module_name(document: Mapping[str, Any], index: int) -> str | int:
    """People know their modules by name, so use the position only for want of one."""
    try:
        name = document["modules"][index]["name"]
    except (LookupError, TypeError):
        return index
    return name if isinstance(name, str) else index


def _describe(details: ErrorDetails) -> str:
    found = reprlib.repr(details["input"])
    match details["type"]:
        case "missing":
            return "this field is required; add it"
        case "too_short":
            return "this list is empty; add at least one item"
        case "dict_type" | "model_type":
            return f"expected a map, such as {{key: value}}, not {found}"
        case "list_type":
            return f"expected a list, such as [a, b], not {found}"
        case "string_type" if isinstance(details["input"], bool):
            return f"expected text, not {found}; put yes, no, on or off in quotes"
    return f"{details['msg'].replace('Input should be', 'expected')}, not {found}"
