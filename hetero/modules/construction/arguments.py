"""Checks a spec's `args` and `inputs` against a signature, for messages that name the keyword."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch

from hetero.errors import SpecError, did_you_mean, summarize
from hetero.spec import ModuleSpec

_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def check_arguments(
    factory: Callable[..., Any],
    args: Mapping[str, Any],
    field: str,
    given: Collection[str] = (),
    fix: str = "add to its args",
) -> None:
    """`given` names the parameters that hetero passes itself. `fix` is for one that is missing."""
    parameters = _parameters(factory)
    if parameters is None:
        return
    owner = getattr(factory, "__name__", "it")
    keywords = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind in _KEYWORD_KINDS and parameter.name not in given
    }
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for key, value in args.items():
        place = f"{field}.{key}"
        if key not in keywords and not takes_any:
            offered = ", ".join(name for name in keywords if name not in ("device", "dtype"))
            hint = did_you_mean(key, keywords) or f"; it takes {offered or 'no args'}"
            raise SpecError.at(place, f"{owner} has no argument {key!r}{hint}")
        if key in keywords and (wanted := _mismatch(factory, keywords[key], value)):
            raise SpecError.at(place, f"expected {wanted}, not {value!r:.60}")
    missing = [
        name
        for name, parameter in keywords.items()
        if parameter.default is parameter.empty and name not in args
    ]
    if missing:
        raise SpecError.at(field, f"{owner} needs {' and '.join(missing)}; {fix}")


@contextmanager
def refusing_args(field: str, type_name: str) -> Iterator[None]:
    """Around a library's constructor, which is the best judge of its own args."""
    try:
        yield
    except Exception as error:
        cause = f"{type_name} refuses these args ({summarize(error):.300})"
        raise SpecError.at(field, cause) from error


@contextmanager
def refusing_inputs(module: ModuleSpec, signature: inspect.Signature) -> Iterator[None]:
    """Around binding a module's inputs to the signature of what it calls."""
    try:
        yield
    except TypeError as error:
        raise SpecError.at(
            f"modules.{module.name}.inputs",
            f"{module.type} takes ({', '.join(signature.parameters)}), but is given "
            f"({', '.join(module.inputs)}): {error}; correct its inputs",
        ) from None


def prepare_arguments(factory: Callable[..., Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """A copy for the constructor to keep, with tensors where torch wants them (class weights)."""
    prepared = deepcopy(dict(args))
    if _is_torchs(factory):
        for parameter in _parameters(factory) or ():
            value = prepared.get(parameter.name)
            if "Tensor" in _kinds(parameter) and isinstance(value, list | int | float):
                prepared[parameter.name] = torch.tensor(value, dtype=torch.float32)
    return prepared


def _mismatch(factory: Callable[..., Any], parameter: inspect.Parameter, value: Any) -> str | None:
    """What was expected, for a value that the constructor would take and misread."""
    kinds = _kinds(parameter)
    if kinds & {"str", "Literal"}:
        return None
    if isinstance(parameter.default, bool):
        # Any text counts as true, so `bias: "false"` would mean its opposite.
        return "true or false" if isinstance(value, str) else None
    # Python multiplies texts and lists as readily as numbers, at any cost in memory.
    items = value if isinstance(value, list | tuple) else [value]
    is_numeric = not any(isinstance(item, str | list | dict) for item in items)
    if _is_torchs(factory) and kinds & {"int", "float"} and not is_numeric:
        return "a number, or a list such as [3, 3]" if "tuple" in kinds else "a number"
    return None


def _is_torchs(factory: Callable[..., Any]) -> bool:
    return (getattr(factory, "__module__", None) or "").startswith("torch.")


def _kinds(parameter: inspect.Parameter) -> set[str]:
    """The words of its annotation."""
    return set(re.findall(r"\w+", str(parameter.annotation)))


def _parameters(factory: Callable[..., Any]) -> tuple[inspect.Parameter, ...] | None:
    try:
        return tuple(inspect.signature(factory).parameters.values())
    except (TypeError, ValueError):
        return None
