"""What a spec shows of whether its rows may be joined or cut, without running anything.

The spec is traced with two numbers of rows. The axis whose size follows is the one that holds a
value's rows, wherever a `Permute` or a `View` has put them.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hetero.adapters import tensors_in
from hetero.modules.analysis.families import is_reducing
from hetero.modules.analysis.tracing import Rows, trace_quietly
from hetero.modules.builtin import operations as builtin
from hetero.modules.construction.catalogue import is_foreign, is_pretrained
from hetero.modules.hf.padding import TOKENIZERS
from hetero.modules.rows.rules import (
    ATTENTION,
    BROADCASTING,
    RESHAPING,
    axes_combined,
    use_of_whole_batch,
)
from hetero.spec import ModuleSpec, PipelineSpec, WorkerSpec, source_of

LINEAR_IN_LOSSES = ("Add", "Scale", "Identity")
"""Types that keep a sum of losses a sum of losses."""
AVERAGE_OVER_TARGETS = ("CrossEntropyLoss", "LinearCrossEntropyLoss", "NLLLoss")

_KEEP_ELEMENTS = ("Identity", "Cast", "Flatten", "Unflatten", "View", "Permute")
_MOVE_ROWS = (
    *(*RESHAPING, *BROADCASTING, *ATTENTION, nn.RNNBase),
    *(builtin.Permute, builtin.Expand, builtin.Repeat),
)
_ROW_COUNTS = 7, 11  # primes, so that no other size can stand in for them
_RANKS = range(1, 6)  # that an input of unknown shape may have


@dataclass(frozen=True)
class Finding:
    """`mixing` says why rows affect one another. With `is_doubtful`, only a trial can tell."""

    mixing: str | None = None
    is_doubtful: bool = False


_APART, _DOUBTFUL = Finding(), Finding(is_doubtful=True)


class _Layout(NamedTuple):
    """A tensor in the first trace, and the axes whose sizes differ in the second."""

    shape: torch.Size
    axes: list[int]
    is_proportional: bool

    @property
    def has_one_row_axis(self) -> bool:
        return len(self.axes) == 1 and self.is_proportional


class RowAnalysis:
    """For inputs of these shapes, whose first axis holds the rows. Others' shapes are unknown."""

    def __init__(
        self,
        spec: PipelineSpec,
        modules: Mapping[str, nn.Module],
        shapes: Mapping[str, Sequence[int]],
        is_training: bool,
    ) -> None:
        self._spec = spec
        self._built = modules
        self._is_training = is_training
        self._traces = [
            trace_quietly(spec, modules, _with_rows(shapes, rows)) for rows in _ROW_COUNTS
        ]
        self._findings = {name: self._of_input(name) for name in spec.inputs}
        self._constant = {name for name in shapes if not shapes[name]}
        self._reduced: set[str] = set()
        # Values of unknown shape whose rows are still on axis 0.
        self._shapeless = spec.inputs.keys() - shapes.keys()
        self._lacks_shapes = bool(self._shapeless & spec.needed(spec.loss))
        for module in spec.modules:
            self._findings[module.name] = self._of_module(module)

    def of(self, references: Iterable[str]) -> Finding:
        """In training, of these terms of the loss; else of these outputs."""
        if self._is_training:
            return _worst(self._findings[source_of(term)] for term in references)
        return _worst(map(self._of_output, references))

    def _of_input(self, name: str) -> Finding:
        shape = self._spec.inputs[name].shape
        if not self._is_training and shape and shape[0] != -1:
            return Finding(f"input '{name}' is declared with a first size of {shape[0]}, not -1")
        return _APART

    def _of_output(self, reference: str) -> Finding:
        finding, layouts = self._findings[source_of(reference)], self._layouts(reference)
        if isinstance(self._traces[0].value(reference), Rows):
            return finding
        if finding.mixing or layouts is None:
            return _worst([finding, _DOUBTFUL])
        if all(layout.axes == [0] and layout.shape[0] == _ROW_COUNTS[0] for layout in layouts):
            return finding
        return Finding(f"'{reference}' does not have one row for each row of the inputs")

    def _of_module(self, spec: ModuleSpec) -> Finding:
        sources = [source_of(reference) for reference in spec.references]
        inherited = _worst(self._findings[source] for source in sources)
        if inherited.mixing:
            return inherited
        module = self._built.get(spec.name)
        if spec.reduction or (module is not None and is_reducing(module)):
            if not self._is_training:
                return _mixing(spec, "reduces over rows")
            self._reduced.add(spec.name)
        if module is None or is_foreign(spec.type) or is_pretrained(spec.type):
            return _DOUBTFUL
        if self._constant.issuperset(sources):
            self._constant.add(spec.name)
            return _DOUBTFUL if spec.name in self._reduced else inherited
        if not self._reduced.isdisjoint(sources):
            is_sum = spec.type in LINEAR_IN_LOSSES and self._reduced.issuperset(sources)
            self._reduced.add(spec.name)
            return inherited if is_sum and not spec.reduction else _DOUBTFUL
        if cause := use_of_whole_batch(module, self._is_training and not spec.frozen):
            return _mixing(spec, cause)
        has_replicas = self._spec.workers.get(spec.worker, WorkerSpec()).replicas > 1
        if self._is_training and has_replicas and getattr(module, "max_norm", None) is not None:
            return _mixing(spec, "would rescale other rows on each replica")
        if self._is_training and self._has_uneven_mean(spec, module):
            return _mixing(spec, "averages over a number of targets that no input shows")
        own = self._by_rule(spec, module)
        is_overruled = spec.reduction not in (None, getattr(module, "reduction", None))
        has_code = any(map(callable, spec.args.values()))
        return _worst([own, inherited, Finding(is_doubtful=is_overruled or has_code)])

    def _by_rule(self, spec: ModuleSpec, module: nn.Module) -> Finding:
        first = _first_input(spec, module)
        if isinstance(self._traces[0].value(first), Rows):
            return _DOUBTFUL if self._traces[0].value(spec.name) is None else _APART
        if source_of(first) in self._shapeless:
            if all(0 in (axes_combined(module, rank) or ()) for rank in _RANKS):
                return _along(spec, module, 0)
            if not isinstance(module, _MOVE_ROWS):
                self._shapeless.add(spec.name)
            return _DOUBTFUL
        leading = self._layouts(first)
        if not leading or any(layout.axes and not layout.has_one_row_axis for layout in leading):
            return _DOUBTFUL
        rank, axes = len(leading[0].shape), leading[0].axes
        combined = axes_combined(module, rank) if rank else set()
        if combined and combined.intersection(axes):
            return _along(spec, module, axes[0])
        given = [self._layouts(reference) for reference in spec.references]
        results = self._layouts(spec.name)
        if combined is None or results is None or None in given:
            return _DOUBTFUL
        inputs = [layout for layouts in given for layout in layouts or ()]
        if isinstance(module, BROADCASTING):
            if len({axis - len(layout.shape) for layout in inputs for axis in layout.axes}) > 1:
                return _mixing(spec, "broadcasts each row against every other")
            is_sure = not combined or all(len(layout.shape) == rank for layout in inputs)
        elif isinstance(module, RESHAPING):
            is_sure = _elements_before_rows(leading[0]) == _elements_before_rows(results[0])
        else:  # The shapes of further inputs must match the first's, but a mask's need not.
            has_mask = isinstance(module, ATTENTION) and any(
                len(layout.shape) != rank for layout in inputs
            )
            is_sure = bool(axes) and not has_mask
        keeps_rows = spec.name in self._reduced or all(
            layout.has_one_row_axis for layout in results
        )
        return _APART if is_sure and keeps_rows else _DOUBTFUL

    def _has_uneven_mean(self, spec: ModuleSpec, module: nn.Module) -> bool:
        """Whether it may ignore or weigh targets that cannot be counted before a step."""
        if not hasattr(module, "ignore_index") or (spec.reduction or module.reduction) != "mean":
            return False
        if spec.type not in AVERAGE_OVER_TARGETS:
            return True
        if smooths_weightless_class(spec):
            return True
        if has_tokens(self._spec, spec):  # which a step computes first, to count them
            return False
        origin, casts = origin_of_targets(self._spec, spec)
        if origin in self._spec.inputs:
            dtypes = [getattr(torch, self._spec.inputs[origin].dtype)]
            dtypes += [self._built[cast].dtype for cast in casts]
            return len({dtype.is_floating_point for dtype in dtypes}) > 1
        targets = self._traces[0].value(targets_of(spec))
        if isinstance(targets, Tensor):
            return not targets.is_floating_point()
        return not self._lacks_shapes

    def _layouts(self, reference: str) -> list[_Layout] | None:
        """Of each tensor in a value. None if they cannot be told."""
        few, many = (tensors_in(trace.value(reference)) for trace in self._traces)
        if not few or [tensor.ndim for tensor in few] != [tensor.ndim for tensor in many]:
            return None
        return list(map(_layout_of, few, many))


def origin_of_targets(spec: PipelineSpec, loss: ModuleSpec) -> tuple[str, list[str]]:
    """The value whose elements are a loss's targets, and the `Cast`s on their way."""
    modules = {module.name: module for module in spec.modules}
    origin, casts = targets_of(loss), []
    while origin in modules and modules[origin].type in _KEEP_ELEMENTS:
        if modules[origin].type == "Cast":
            casts.append(origin)
        origin = modules[origin].references[0]
    return origin, casts


def smooths_weightless_class(loss: ModuleSpec) -> bool:
    """Then targets that weigh nothing still add to the loss, but not to what it is divided by."""
    is_smoothed = loss.type in AVERAGE_OVER_TARGETS and loss.args.get("label_smoothing")
    return bool(is_smoothed) and 0 in np.ravel(loss.args.get("weight", ()))


def has_tokens(spec: PipelineSpec, loss: ModuleSpec) -> bool:
    """Whether a loss's targets come from a tokenizer."""
    needed = spec.needed([targets_of(loss)])
    return any(module.type in TOKENIZERS and module.name in needed for module in spec.modules)


def targets_of(loss: ModuleSpec) -> str:
    return loss.named_inputs["target"] if loss.named_inputs else loss.references[1]


def _first_input(spec: ModuleSpec, module: nn.Module) -> str:
    if not isinstance(spec.inputs, dict):
        return spec.references[0]
    parameter = next(iter(inspect.signature(module.forward).parameters))
    return spec.inputs.get(parameter, spec.references[0])


def _layout_of(few: Tensor, many: Tensor) -> _Layout:
    axes = [axis for axis in range(few.ndim) if few.shape[axis] != many.shape[axis]]
    small, large = _ROW_COUNTS
    return _Layout(
        few.shape, axes, all(few.shape[a] * large == many.shape[a] * small for a in axes)
    )


def _elements_before_rows(layout: _Layout) -> int | None:
    return prod(layout.shape[: layout.axes[0]]) if layout.axes else None


def _with_rows(shapes: Mapping[str, Sequence[int]], rows: int) -> dict[str, list[int]]:
    return {name: [rows, *shape[1:]] if shape else [] for name, shape in shapes.items()}


def _along(spec: ModuleSpec, module: nn.Module, axis: int) -> Finding:
    is_sequential = isinstance(module, (nn.RNNBase, *ATTENTION))
    hint = " (see its batch_first)" if is_sequential and not spec.args.get("batch_first") else ""
    return _mixing(spec, f"works along axis {axis} of its input, which holds the rows{hint}")


def _mixing(spec: ModuleSpec, cause: str) -> Finding:
    return Finding(f"module '{spec.name}' ({spec.type}) {cause}")


def _worst(findings: Iterable[Finding]) -> Finding:
    worst = _APART
    for finding in findings:
        if finding.mixing:
            return finding
        if finding.is_doubtful:
            worst = finding
    return worst
