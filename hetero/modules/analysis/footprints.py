"""Estimates what each module of a spec needs, on the meta device."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hetero.compat import ConvBase, NormBase
from hetero.errors import SpecError
from hetero.modules.analysis import sizes
from hetero.modules.analysis.blueprint import Blueprint
from hetero.modules.analysis.checks import list_values
from hetero.modules.analysis.tracing import Trace, declared_shapes, tensors_in
from hetero.modules.construction.building import construct
from hetero.modules.construction.casting import cast_module
from hetero.modules.construction.catalogue import is_pretrained, resolve
from hetero.modules.construction.partial import build_hollow
from hetero.modules.hf.model import empty_model
from hetero.scheduler.footprints import Footprint, Footprints
from hetero.spec import ModuleSpec
from hetero.spec.fields import AUTO
from hetero.spec.parts import BatchingSpec

_OTHER_SIZE = 64  # for a -1 after the rows, and for a text's tokens
_UNKNOWN_ROW_BYTES = 1024
_PRETRAINED_WEIGHTS = ("hf.Model", "hf.Generate")
_COMPUTED_BY_PYTHON = {
    "Hash": "it hashes on the CPU",
    "hf.Decode": "it makes text",
    "hf.Labels": "it makes text",
    "hf.Tokenizer": "it takes text",
    "hf.Processor": "it takes files",
}


def estimate_footprints(blueprint: Blueprint) -> Footprints:
    return _Estimator(blueprint).estimate()


class _Estimator:
    def __init__(self, blueprint: Blueprint) -> None:
        spec = self._spec = blueprint.spec
        self._blueprint = blueprint
        self._rows = (spec.batching or BatchingSpec()).max_size
        shapes = {
            name: [n if n != -1 else _OTHER_SIZE if dim else self._rows for dim, n in enumerate(of)]
            for name, of in declared_shapes(spec).items()
        }
        with warnings.catch_warnings(action="ignore"):  # They would be about made-up sizes.
            self._trace = Trace(spec, blueprint.modules, shapes)
        self._lists = list_values(spec)
        self._trained = spec.needed(spec.loss) if spec.optimizer else set()
        self._holders: dict[int, tuple[str, Tensor]] = {}  # the tensor keeps its id in use
        self._shared: dict[tuple[str, str], None] = {}

    def estimate(self) -> Footprints:
        modules = {
            module.name: replace(self._of(module), needs_cpu=self._why_on_cpu(module))
            for module in self._spec.modules
        }
        references = {each for module in self._spec.modules for each in module.references}
        known = {each: sizes.bytes_of(self._tensors_of(each)) for each in references}
        value_bytes = {reference: size for reference, size in known.items() if size}
        return Footprints(modules, value_bytes, self._rows, list(self._shared))

    def _of(self, spec: ModuleSpec) -> Footprint:
        if is_pretrained(spec.type) and spec.type not in _PRETRAINED_WEIGHTS:
            return Footprint()
        if (module := self._on_meta(spec)) is None:
            return Footprint(is_known=False)
        weights = self._first_held(spec.name, module)
        results = self._tensors_of(spec.name)
        result_bytes = sizes.bytes_of(results)
        on_cpu, on_gpu = sizes.estimate_seconds(
            module,
            self._positions(spec, module, results),
            result_bytes or self._rows * _UNKNOWN_ROW_BYTES,
        )
        return Footprint(
            weight_bytes=sizes.bytes_of(weights),
            training_bytes=self._training_bytes(spec, module, weights),
            # Only training keeps every module's result at once.
            activation_bytes=result_bytes if spec.name in self._trained else 0,
            cpu_seconds=on_cpu,
            gpu_seconds=on_gpu,
            part_bytes=self._part_bytes(spec, module),
        )

    def _on_meta(self, spec: ModuleSpec) -> nn.Module | None:
        if spec.name in self._blueprint.modules:
            return self._blueprint.modules[spec.name]
        # The other ways take seconds, which is too long for a size that decides nothing.
        is_idle = spec.device == "cpu" and "cpu" not in (self._spec.max_memory or {})
        if is_idle and not spec.device_map:
            return None
        if not is_pretrained(spec.type):
            with contextlib.suppress(SpecError):
                return build_hollow(partial(construct, spec, resolve(spec), self._spec.dtype))
            return None
        try:
            model = empty_model(spec.type, spec.args)
        except SpecError as error:
            if spec.device == AUTO:
                field = f"modules.{spec.name}.args"
                raise SpecError(f"{field}: {error}", field) from error
            return None  # only its worker's node may have its files
        cast_module(model, getattr(torch, spec.dtype or self._spec.dtype))
        return model.requires_grad_(not spec.frozen)

    def _first_held(self, name: str, module: nn.Module) -> list[Tensor]:
        own = []
        for weight in sizes.weights_of(module):
            holder, _ = self._holders.setdefault(id(weight), (name, weight))
            if holder == name:
                own.append(weight)
            elif isinstance(weight, nn.Parameter):
                self._shared[holder, name] = None
        return own

    def _training_bytes(self, spec: ModuleSpec, module: nn.Module, weights: list[Tensor]) -> int:
        optimizer = spec.optimizer or self._spec.optimizer
        if optimizer is None or spec.name not in self._trained:
            return 0
        copies = sizes.count_copies(optimizer.type, optimizer.args)
        if self._spec.optimizer and self._spec.optimizer.update_during_backward:
            copies = sizes.Copies(copies.states)  # it steps one weight at a time
        return sizes.training_bytes(module, weights, copies)

    def _part_bytes(self, spec: ModuleSpec, module: nn.Module) -> Counter[str]:
        """The longest key that matches a weight decides."""
        keys = sorted(spec.device_map or (), key=len, reverse=True)
        held: Counter[str] = Counter()
        for name, weight in (*module.named_parameters(), *module.named_buffers()) if keys else ():
            key = next((key for key in keys if not key or name.startswith(f"{key}.")), None)
            if key is not None and spec.device_map:
                size = sizes.bytes_of([weight]) + self._training_bytes(spec, module, [weight])
                held[spec.device_map[key]] += size
        return held

    def _positions(self, spec: ModuleSpec, module: nn.Module, results: Sequence[Tensor]) -> int:
        if not results or not results[0].dim():
            return self._rows * (_OTHER_SIZE if is_pretrained(spec.type) else 1)
        has_channels = isinstance(module, ConvBase | NormBase)
        return results[0].numel() // max(results[0].shape[1 if has_channels else -1], 1)

    def _why_on_cpu(self, spec: ModuleSpec) -> str | None:
        for kind in filter(None, map(self._lists.get, spec.references)):
            return "it takes text" if kind == "string" else "it takes files"
        return _COMPUTED_BY_PYTHON.get(spec.type)

    def _tensors_of(self, reference: str) -> list[Tensor]:
        return list(tensors_in(self._trace.value(reference)))
