"""The modules of a spec on the meta device: their sizes and shapes, with nothing allocated."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hetero.adapters import tensors_in
from hetero.adapters.types import dtype_name
from hetero.errors import SpecError
from hetero.modules.analysis.checks import (
    check_shards,
    check_weights_stay_on_one_worker,
    check_wiring,
    list_values,
)
from hetero.modules.analysis.probing import Probes, Shape
from hetero.modules.analysis.sizes import bytes_of, own_weights
from hetero.modules.analysis.tasks import check_task
from hetero.modules.analysis.tracing import Trace, is_beyond_measure
from hetero.modules.construction.building import check_module_arguments, construct
from hetero.modules.construction.catalogue import is_foreign, is_pretrained, resolve
from hetero.modules.int8.layers import bytes_spared, quantized
from hetero.modules.training.optimizers import check_optimizers
from hetero.spec import ModuleSpec, PipelineSpec


class Blueprint:
    """`modules` lacks those that cannot be built on the meta device; their actors judge them."""

    def __init__(self, spec: PipelineSpec, modules: dict[str, nn.Module] | None = None) -> None:
        """Give the `modules` of another blueprint if only devices or the optimizer differ."""
        self.spec = spec
        if modules is None:
            built = {module.name: _build_on_meta(module, spec) for module in spec.modules}
            modules = {name: module for name, module in built.items() if module is not None}
        self.modules = modules

    @cached_property
    def weight_bytes(self) -> int:
        """Parameters and buffers, for one replica of each worker, as they are built and saved."""
        held = [self.modules.get(module.name) for module in self.spec.modules if module.quantize]
        spared = sum(bytes_spared(module) for module in held if module is not None)
        return sum(map(bytes_of, own_weights(self.modules).values())) + spared

    def check(self) -> None:
        """Raise a `SpecError` for whatever is sure to fail once the actors have started."""
        check_optimizers(self.spec)
        check_shards(self.spec)
        check_weights_stay_on_one_worker(self.spec, self.modules)
        check_wiring(self.spec, self.modules, self._probes)
        if self.spec.task:
            check_task(self.spec, *self.outputs()[self.spec.outputs[0]])

    def outputs(self) -> dict[str, tuple[str | None, Shape | None]]:
        """Each output's type, and its shape with -1 for any size, or None where not known."""
        described: dict[str, tuple[str | None, Shape | None]] = {}
        lists = list_values(self.spec)
        for reference in self.spec.outputs:
            if declared := self.spec.inputs.get(reference):
                shape = None if declared.shape is None or declared.ragged else tuple(declared.shape)
                described[reference] = declared.dtype, shape
            elif reference in lists:
                described[reference] = lists[reference], (-1,)
            elif (shape := self._probes.shape(reference)) is not None:
                dtype = self._probes.small.value(reference).dtype
                described[reference] = dtype_name(dtype), shape
            else:
                described[reference] = None, None
        return described

    def largest_value_bytes(self, input_shapes: Mapping[str, Sequence[int]]) -> int:
        """The most bytes that any one module's result would hold, as far as can be told.

        A view counts as the copy that a link would make of it. Safe to call from several threads.
        """
        trace = Trace(self.spec, self.modules, input_shapes)
        if any(map(is_beyond_measure, trace.failures.values())):
            return sys.maxsize
        return max((bytes_of(tensors_in(value)) for value in trace.values.values()), default=0)

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self.spec, self.modules)


class _SkipInitializers(TorchFunctionMode):
    """Meta tensors have no values to set, and the kernels that pretend to are slow to load."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_", "fill_"):
            target = args[0] if args else kwargs["tensor"]
            if target.is_meta:
                return target
        return func(*args, **kwargs)


def _build_on_meta(module: ModuleSpec, spec: PipelineSpec) -> nn.Module | None:
    factory = resolve(module)
    check_module_arguments(module, factory)
    if is_pretrained(module.type):
        return None
    try:
        with torch.device("meta"), _SkipInitializers():
            return quantized(construct(module, factory, spec.dtype), module, spec)
    except SpecError as error:
        # The user's constructor may need real values, or a file that only its worker's node has.
        if is_foreign(module.type) and error.__cause__ is not None:
            return None
        raise
