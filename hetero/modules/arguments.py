"""Checks a spec's `args` against a constructor's signature, for messages that name the keyword."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

from hetero.errors import SpecError, did_you_mean

_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def check_arguments(
    factory: Callable[..., Any], args: Mapping[str, Any], field: str, given: Collection[str] = ()
) -> None:
    """`given` names the parameters that hetero passes itself."""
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
            raise SpecError(f"{place}: {owner} has no argument {key!r}{hint}", place)
        # Any text counts as true, so `bias: "false"` would silently mean the opposite.
        if isinstance(value, str) and key in keywords and _is_flag(keywords[key]):
            raise SpecError(f"{place}: expected true or false, not the text {value!r:.60}", place)
    missing = [
        name
        for name, parameter in keywords.items()
        if parameter.default is parameter.empty and name not in args
    ]
    if missing:
        raise SpecError(f"{field}: {owner} needs {' and '.join(missing)}; add to its args", field)


def _is_flag(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, bool) and "str" not in str(parameter.annotation)


@lru_cache(maxsize=512)
def _parameters(factory: Callable[..., Any]) -> tuple[inspect.Parameter, ...] | None:
    try:
        return tuple(inspect.signature(factory).parameters.values())
    except (TypeError, ValueError):
        return None
