"""The changes of `dtype`, `autocast`, `quantize` and `compile` that are worth a trial."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from hetero.errors import SpecError
from hetero.modules import Blueprint
from hetero.modules.analysis.footprints import check_quantizing
from hetero.pipeline.pipeline import Pipeline
from hetero.spec import ModuleSpec, PipelineSpec, source_of


class Change(NamedTuple):
    words: str
    fields: dict[str, dict[str, Any]]  # by module


class Arithmetic:
    """They are for the modules that lead to an output and multiply by matrices of their own."""

    def __init__(self, pipeline: Pipeline) -> None:
        weights = pipeline.driver.supervisor.exclusively(
            lambda: pipeline.state_manager.workers.weights().describe()
        )
        self._matrices = Counter(
            source_of(name)
            for name, (dtype, shape) in weights.items()
            if dtype.is_floating_point and len(shape) > 1
        )

    def types(self, spec: PipelineSpec, has_gpu: bool) -> Iterator[Change]:
        """Where an optimizer trains, the weights keep their type, and so checkpoints their fit."""
        modules = [module for module in self._modules(spec) if module.cast_in]
        own = {module.name: module.dtype or spec.dtype for module in modules}
        autocasts = {module.name: spec.autocast_of(module) for module in modules}
        lows = ["bfloat16", *["float16"] * has_gpu]
        for dtype in ["float32", *lows] if spec.optimizer is None else []:
            names = [name for name in own if own[name] != dtype or autocasts[name]]
            yield from _change(names, dtype=dtype, autocast=None)
        for dtype in lows:
            names = [name for name in own if own[name] == "float32" and autocasts[name] != dtype]
            yield from _change(names, autocast=dtype)

    def quantizing(self, spec: PipelineSpec) -> Change | None:
        names = [module.name for module in self._modules(spec) if _can_quantize(module, spec)]
        return next(_change(names, quantize="int8"), None)

    def compiling(self, spec: PipelineSpec) -> Change | None:
        """One of torch's single layers has nothing to fuse."""
        names = [
            module.name
            for module in self._modules(spec)
            if not module.compile and (self._matrices[module.name] > 1 or ":" in module.type)
        ]
        return next(_change(names, compile=True), None)

    def _modules(self, spec: PipelineSpec) -> list[ModuleSpec]:
        names = spec.needed(spec.outputs) & self._matrices.keys()
        return [module for module in spec.modules if module.name in names and not module.is_table]


def precision_of(spec: PipelineSpec) -> dict[str, object]:
    return {
        module.name: (module.dtype, module.autocast, module.quantize) for module in spec.modules
    }


def _change(names: list[str], **fields: Any) -> Iterator[Change]:
    """None, if there is no module for it."""
    if names:
        key, value = next(iter(fields.items()))
        modules = ", ".join(f"'{name}'" for name in names)
        words = f"`{key}: {str(value).lower()}` for {modules:.200}"
        yield Change(words, dict.fromkeys(names, fields))


def _can_quantize(module: ModuleSpec, spec: PipelineSpec) -> bool:
    alone = [module.model_copy(update={"quantize": "int8"})]
    try:
        check_quantizing(Blueprint(spec.model_copy(update={"modules": alone})))
    except SpecError:
        return False
    return module.quantize is None
