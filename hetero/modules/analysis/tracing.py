"""Runs a spec's modules on meta tensors, which have a shape and a type but no values."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hetero.adapters import adapt
from hetero.errors import ModuleError
from hetero.kernels import L1Cost
from hetero.kernels.types import COST_TYPES
from hetero.modules.analysis.families import is_reducing
from hetero.modules.builtin import operations as builtin
from hetero.modules.builtin.hashing import Hash
from hetero.modules.calling import Invocation, pick
from hetero.modules.construction.catalogue import is_foreign
from hetero.spec import ModuleSpec, PipelineSpec, source_of

# Each piece of a Split or a Chunk is an object, even on the meta device.
_MOST_PIECES = 10_000


class _TooManyPieces(NotImplementedError):
    pass


@dataclass(frozen=True)
class Rows:
    """Stands for a list or a jagged tensor, of which only the number of rows is known."""

    count: int
    is_ragged: bool


class Trace:
    """The values for one set of input shapes. None stands for one that cannot be told.

    A module of the user's own is never called: its forward may sleep, raise or write files, and
    belongs in its actor.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        modules: Mapping[str, nn.Module],
        input_shapes: Mapping[str, Sequence[int]],
    ) -> None:
        self._dtype = getattr(torch, spec.dtype)
        self.values: dict[str, Any] = {}
        self.failures: dict[str, Exception] = {}
        for name, declared in spec.inputs.items():
            if input_shapes.get(name) and (declared.is_list or declared.ragged):
                self.values[name] = Rows(input_shapes[name][0], declared.ragged)
            elif name in input_shapes and not declared.is_list:
                dtype = getattr(torch, declared.dtype)
                self._record(name, partial(_empty, input_shapes[name], dtype))
        for module in spec.modules:
            if module.name in modules and not is_foreign(module.type):
                self._record(module.name, partial(self._result, module, modules[module.name]))

    def value(self, reference: str) -> Any:
        try:
            return pick(self.values.get(source_of(reference)), reference)
        except ModuleError:
            return None

    def call(self, spec: ModuleSpec, module: nn.Module, values: Sequence[Any]) -> Any:
        """`values` are in the order of the module's references."""
        with torch.no_grad():
            return Invocation(spec, self._dtype).call(partial(_forward, module), list(values))

    def _record(self, name: str, compute: partial[Any]) -> None:
        try:
            self.values[name] = compute()
        except Exception as error:
            self.failures[name] = error.with_traceback(None)

    def _result(self, spec: ModuleSpec, module: nn.Module) -> Any:
        values = [self.value(reference) for reference in spec.references]
        if any(isinstance(value, Rows) for value in values):
            result = _of_rows(module, values[0])
            return adapt(result, None, self._dtype, strict=False) if spec.casts_out else result
        if all(value is not None for value in values):
            return self.call(spec, module, values)
        if is_reducing(module) and spec.cast_in:  # a scalar, whatever its inputs are
            dtype = getattr(torch, spec.dtype) if spec.dtype else self._dtype
            scalar = _empty((), COST_TYPES[dtype] if isinstance(module, L1Cost) else dtype)
            return scalar.to(self._dtype) if spec.casts_out else scalar
        return None


def made_up_shapes(spec: PipelineSpec, rows: int, other: int) -> dict[str, list[int]]:
    """The declared shapes, with `rows` for a -1 that comes first, and `other` for any other."""
    shapes = {}
    for name, declared in spec.inputs.items():
        if declared.shape is not None:
            shapes[name] = [
                (other if dim else rows) if size == -1 else size
                for dim, size in enumerate(declared.shape)
            ]
        elif declared.is_list or declared.ragged:
            shapes[name] = [rows]
    return shapes


def trace_quietly(
    spec: PipelineSpec, modules: Mapping[str, nn.Module], shapes: Mapping[str, Sequence[int]]
) -> Trace:
    """Without torch's warnings, which would be about sizes that the user never gave."""
    with warnings.catch_warnings(action="ignore"):
        return Trace(spec, modules, shapes)


def is_beyond_measure(failure: Exception) -> bool:
    """Whether a module failed because its result is too large even for the meta device."""
    return isinstance(failure, _TooManyPieces) or "overflow" in str(failure).lower()


def _of_rows(module: nn.Module, first: Any) -> Any:
    if isinstance(first, Rows) and isinstance(module, Hash):
        return first if first.is_ragged else _empty([first.count], torch.int64)
    if isinstance(first, Rows) and first.is_ragged and isinstance(module, nn.EmbeddingBag):
        return _empty([first.count, module.embedding_dim], module.weight.dtype)
    return None


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _forward(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    if keywords:
        bound = inspect.signature(module.forward).bind(**keywords)
        arguments, keywords = bound.args, bound.kwargs
    if _pieces(module, *arguments[:1]) > _MOST_PIECES:
        raise _TooManyPieces
    first = arguments[0] if arguments else None
    if isinstance(first, Tensor):
        if isinstance(module, nn.RNNBase) and first.ndim in (2, 3):
            return _recurrent(module, first)
        if type(module) is nn.Embedding and first.is_floating_point():  # torch 2.11 lets it pass
            raise TypeError("its ids must be int32 or int64")
    return module(*arguments, **keywords)


def _recurrent(module: nn.RNNBase, sequence: Tensor) -> tuple[Tensor, Any]:
    """torch's meta kernel loops over the steps, so it gets only one, and no initial state."""
    time = 1 if module.batch_first and sequence.ndim == 3 else 0
    output, state = module(sequence.narrow(time, 0, 1))
    return output.new_empty((*sequence.shape[:-1], output.shape[-1])), state


def _pieces(module: nn.Module, x: Any = None) -> int:
    if isinstance(module, builtin.Chunk):
        return min(module.chunks, x.size(module.dim) or module.chunks)
    if isinstance(module, builtin.Split) and isinstance(module.split_size, int):
        return x.size(module.dim) // module.split_size
    return 1
