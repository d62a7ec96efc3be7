"""One call of one module, and the picks that feed it."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero.adapters import adapt, map_tensors
from hetero.errors import ModuleError, did_you_mean
from hetero.modules.construction.catalogue import is_foreign
from hetero.spec import ModuleSpec, path_of, source_of


class Invocation:
    """How a module is called under the adapter rule: in its own type, whatever surrounds it.

    On a GPU its arguments are moved there too, since a module beside it may make CPU tensors.
    """

    __slots__ = ("_device", "_is_foreign", "_keywords", "_type_in", "_type_out")

    def __init__(
        self, spec: ModuleSpec, pipeline_dtype: torch.dtype, device: torch.device | None = None
    ) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        own = getattr(torch, spec.dtype) if spec.dtype else pipeline_dtype
        self._type_in = own if spec.cast_in else None
        self._type_out = pipeline_dtype if spec.casts_out else None
        self._keywords = tuple(spec.inputs) if isinstance(spec.inputs, dict) else None
        self._is_foreign = is_foreign(spec.type)

    def call(
        self, module: Callable[..., Any], arguments: list[Any], autocast: torch.dtype | None = None
    ) -> Any:
        """`arguments` are in the order of the module's references."""
        if autocast is not None:
            module = partial(self._under_autocast, autocast, module)
            arguments = map_tensors(partial(self._spare, autocast), arguments, strict=False)
        elif self._type_in is not None or self._device is not None:
            for value in arguments:
                if (
                    type(value) is not Tensor
                    or (value.dtype is not self._type_in and value.is_floating_point())
                    or (self._device is not None and value.is_cpu)
                ):
                    arguments = adapt(arguments, self._device, self._type_in, strict=False)
                    break
        if self._keywords is None:
            result = module(*arguments)
        else:
            result = module(**dict(zip(self._keywords, arguments, strict=True)))
        if self._is_foreign and type(result) is not Tensor:
            result = map_tensors(_from_numpy, result, strict=False, leaves=(np.ndarray, list))
        if self._type_out is None:
            return result
        return adapt(result, None, self._type_out, strict=False)

    def _spare(self, low: torch.dtype, tensor: Tensor) -> Tensor:
        """What autocast has made stays in its type, as it would between torch's own modules."""
        return adapt(tensor, self._device, None if tensor.dtype is low else self._type_in)

    def _under_autocast(
        self, low: torch.dtype, module: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            with torch.autocast("cpu" if self._device is None else self._device.type, low):
                return module(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()  # a caller in this process may hold an outer autocast


def _from_numpy(value: np.ndarray | list[Any]) -> Any:
    """An array as a tensor, or as a list of its texts or objects. A list is rows already."""
    if isinstance(value, list) or hasattr(value, "mask"):  # a tensor would lose the mask
        return value
    kind = value.dtype.kind
    if kind in "USTO":
        return value.tolist()
    if kind not in "biufc":  # torch has no dates or records
        return value
    size = min(value.itemsize, 16 if kind == "c" else 8)  # nor long doubles
    # Always a copy: the module may fill its array again while this result is still in use.
    return torch.from_numpy(np.array(value, f"{kind}{size}", order="C").view(f"{kind}{size}"))


def pick(value: Any, reference: str) -> Any:
    """The part of a module's result that a reference such as `lstm.1.0` names."""
    if "." not in reference:
        return value
    reached = source_of(reference)
    for step in path_of(reference):
        parts = parts_of(value)
        if step not in parts:
            raise ModuleError(
                f"'{reference}' cannot be picked, as '{reached}' {_holds(value, parts, step)}",
                f"modules.{source_of(reference)}",
            )
        value = parts[step]
        reached += f".{step}"
    return value


def parts_of(value: Any) -> dict[str, Any]:
    """What a container holds, under every position, key or field that picks it."""
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = {str(index): part for index, part in enumerate(value)}
        # Named tuples and the results of torch.max, torch.sort and the like name their parts too.
        return parts | dict(zip(getattr(value, "__match_args__", ()), value, strict=False))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _holds(value: Any, parts: Mapping[str, Any], step: str) -> str:
    if not parts:
        return f"is a {type(value).__name__} with no parts; drop '.{step}'"
    hint = did_you_mean(step, parts) or "; pick one of those"
    return f"holds only {', '.join(list(parts)[:20])}{hint}"
