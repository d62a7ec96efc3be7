"""The whole spec."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from hetero.errors import SpecError, did_you_mean
from hetero.spec.fields import (
    AUTO,
    FloatingDtype,
    Integer,
    MemoryLimits,
    Name,
    Number,
    Reference,
    WorkerName,
    canonical_device,
    device_of_place,
    is_auto_worker,
    listed,
    lowered,
    source_of,
    typed,
)
from hetero.spec.graph import check_reference, resolve_modules
from hetero.spec.inputs import resolve_input
from hetero.spec.parts import (
    AutocastDtype,
    BatchingSpec,
    InputSpec,
    MetricSpec,
    ModuleSpec,
    OptimizerSpec,
    Section,
    WorkerSpec,
)
from hetero.spec.paths import local_path

Task = Literal["embeddings", "rerank", "chat", "transcription"]


class PipelineSpec(Section):
    """A pipeline. Once validated it has every default filled in, and modules in running order."""

    name: Name = "pipeline"
    task: Annotated[Task | None, BeforeValidator(lowered)] = Field(
        None, description="The standard route that it also answers, with its first output."
    )
    alias: str | None = Field(
        None, min_length=1, max_length=4096, description="A further name on the standard routes."
    )
    dtype: FloatingDtype = "float32"
    autocast: AutocastDtype | None = Field(
        None, description="For every module that has neither a dtype nor an autocast of its own."
    )
    seed: Integer = Field(0, ge=-(2**63), lt=2**63)
    fallback: Annotated[Literal["cpu"] | None, BeforeValidator(lowered)] = Field(
        None, description="With no GPU in the cluster, run each cuda worker as a CPU actor."
    )
    inputs: dict[Name, InputSpec] = Field(default_factory=dict)
    modules: list[ModuleSpec] = Field(min_length=1)
    outputs: Annotated[list[Reference], Field(min_length=1), BeforeValidator(listed)] = Field(
        default_factory=list, description="Default: the last module."
    )
    loss: dict[Reference, Number] = Field(
        default_factory=dict, description="The weight of each scalar in the training loss."
    )
    optimizer: Annotated[OptimizerSpec | None, BeforeValidator(typed)] = None
    metrics: dict[Name, MetricSpec] = Field(default_factory=dict)
    workers: dict[WorkerName, WorkerSpec] = Field(default_factory=dict)
    weights: str | None = Field(None, description="A safetensors file, relative to the spec.")
    batching: BatchingSpec | None = None
    max_memory: MemoryLimits | None = Field(
        None, description="The most that `auto` may put on each device, as {cuda: 20GiB}."
    )

    @property
    def has_auto(self) -> bool:
        """Whether any device is still to be chosen."""
        return any(AUTO in (module.device, module.device_map) for module in self.modules)

    def needed(self, references: Iterable[str]) -> set[str]:
        """The modules and inputs that these references depend on, their own sources included."""
        names = set(map(source_of, references))
        for module in reversed(self.modules):
            if module.name in names:
                names.update(map(source_of, module.references))
        return names

    def autocast_of(self, module: ModuleSpec) -> AutocastDtype | None:
        return module.autocast or (None if module.dtype else self.autocast)

    def autocast_types(self, references: Iterable[str]) -> set[str]:
        """Of the modules that these references depend on."""
        needed = self.needed(references)
        modules = (module for module in self.modules if module.name in needed)
        return {dtype for module in modules if (dtype := self.autocast_of(module))}

    @property
    def scales_loss(self) -> bool:
        """Small gradients would vanish in float16, which has a narrow range."""
        return "float16" in self.autocast_types(self.loss)

    def unbatched_class(self, references: Iterable[str]) -> ModuleSpec | None:
        """A user's class among these, unless `batching` claims that its rows are independent."""
        needed = () if self.batching else self.needed(references)
        return next(
            (module for module in self.modules if module.name in needed and ":" in module.type),
            None,
        )

    @property
    def evaluated(self) -> list[str]:
        """The references that the loss and the metrics take."""
        of_metrics = [name for metric in self.metrics.values() for name in metric.references]
        return list(dict.fromkeys([*self.loss, *of_metrics]))

    @field_validator("loss", mode="before")
    @classmethod
    def _weigh_bare_terms(cls, loss: Any) -> Any:
        terms = listed(loss)
        if isinstance(terms, list) and all(isinstance(term, str) for term in terms):
            return dict.fromkeys(terms, 1.0)
        return loss

    @field_validator("weights", mode="before")
    @classmethod
    def _take_path(cls, weights: Any) -> Any:
        if isinstance(weights, str | Path):
            local_path(weights, "weights")
        return str(weights) if isinstance(weights, Path) else weights

    @model_validator(mode="after")
    def _resolve(self) -> "PipelineSpec":
        self.outputs = self.outputs or [self.modules[-1].name]
        self.modules = resolve_modules(self.modules, self.inputs)
        self.inputs = {
            name: resolve_input(name, declared, self.modules, self.dtype)
            for name, declared in self.inputs.items()
        }
        if self.alias and not self.task:
            raise SpecError.at("alias", "only a standard route goes by it; add a task, or drop it")
        self._check_results()
        self._resolve_workers()
        self._check_autocast()
        self._check_updating_during_backward()
        return self

    def _check_autocast(self) -> None:
        for module in self.modules:
            if self.autocast_of(module) and (module.dtype or self.dtype) == "float64":
                raise SpecError.at(
                    f"modules.{module.name}.autocast" if module.autocast else "autocast",
                    f"module '{module.name}' is in float64, which autocast leaves as it is; "
                    "drop autocast, or use dtype: float32",
                )

    def _check_results(self) -> None:
        names = {*self.inputs, *(module.name for module in self.modules)}
        seen = set()
        for reference in self.outputs:
            check_reference(reference, self.inputs, names, "outputs")
            if reference in seen:
                raise SpecError.at("outputs", f"'{reference}' is repeated; list it once")
            seen.add(reference)
        for reference in self.loss:
            check_reference(reference, self.inputs, names, "loss")
            if reference in self.inputs:
                raise SpecError.at("loss", f"'{reference}' is an input; name a scalar module")
        for name, metric in self.metrics.items():
            field = f"metrics.{name}"
            if name in ("loss", "step", "epoch"):
                raise SpecError.at(field, f"'{name}' is reported beside it; rename it")
            for reference in metric.references:
                check_reference(reference, self.inputs, names, f"{field}.inputs")

    def _resolve_workers(self) -> None:
        own = {
            module.worker: module.device
            for module in self.modules
            if not is_auto_worker(module.worker)
        }
        if self.has_auto:  # it may choose any device, whose worker then has these settings
            own = {device: device for device in map(canonical_device, self.workers) if device} | own
        places = (place for module in self.modules for place in module.part_workers)
        devices = {place: device_of_place(place) for place in places} | own
        resolved, stand_ins = {}, self._sole_workers_of_gpus()
        for written, worker in self.workers.items():
            field = f"workers.{written}"
            name = written if written in devices else canonical_device(written)
            name = stand_ins.get(name, name)
            if name not in devices:
                known = f"; name it in a module's worker field, or use {', '.join(devices):.200}"
                hint = did_you_mean(written, devices) or known
                raise SpecError.at(field, f"no module runs on a worker of this name{hint}")
            if name in resolved:
                raise SpecError.at(field, f"worker '{name}' is repeated; merge the two")
            if devices[name] == "cpu" and worker.gpus:
                raise SpecError.at(
                    f"{field}.gpus",
                    "a worker on the CPU cannot use a GPU; "
                    "drop gpus, or give its modules device: cuda",
                )
            if devices[name] not in ("cpu", AUTO) and worker.gpus == 0:
                raise SpecError.at(
                    f"{field}.gpus",
                    f"a worker on {devices[name]} needs some of a GPU; "
                    "ask for more than 0, or give its modules device: cpu",
                )
            if name not in own and worker.replicas > 1:
                model = next(module for module in self.modules if name in module.part_workers)
                raise SpecError.at(
                    f"{field}.replicas",
                    "a module with a device_map is copied as a whole; "
                    f"give the replicas to its worker, '{model.worker}'",
                )
            resolved[name] = worker
        self.workers = resolved

    def _sole_workers_of_gpus(self) -> dict[str | None, str]:
        """A `device_map` names a worker after its module. If alone on a GPU, that name does too."""
        on_gpus: dict[str | None, set[str]] = {}
        for module in self.modules:
            device = "cuda" if module.device == AUTO else module.device
            on_gpus.setdefault(device, set()).add(module.worker)
            for place, part in module.part_workers.items():
                on_gpus.setdefault(place, set()).add(part)
        mapped = {
            module.worker
            for module in self.modules
            if module.device_map == AUTO or (module.places and module.device != AUTO)
        }
        return {
            device: next(iter(workers))
            for device, workers in on_gpus.items()
            if device != "cpu" and len(workers) == 1 and workers <= mapped
        }

    def _check_updating_during_backward(self) -> None:
        if not (self.optimizer and self.optimizer.update_during_backward):
            return
        field = "optimizer.update_during_backward"
        if self.scales_loss:
            raise SpecError.at(
                field,
                "under autocast: float16 a step is skipped if any gradient overflows, so no weight "
                "can be updated early; use autocast: bfloat16, or drop one of the two",
            )
        for name, worker in self.workers.items():
            if worker.replicas > 1:
                raise SpecError.at(
                    field,
                    f"this keeps no gradients, but the replicas of worker '{name}' must sum "
                    "theirs; drop one of the two",
                )
        for module in self.modules:
            if module.part_workers or module.device_map == AUTO:
                raise SpecError.at(
                    field,
                    f"module '{module.name}' has a device_map, and its parts cannot tell when "
                    "their gradients are complete; drop one of the two",
                )
