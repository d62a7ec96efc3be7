"""A spec as its author wrote it, and copies of it with other devices, workers and the like."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hetero.scheduler import Resources
from hetero.spec import BatchingSpec, PipelineSpec, WorkerSpec, load_spec, source_of
from hetero.spec.document import dump_document
from hetero.spec.fields import AUTO
from hetero.spec.loading import read_document
from hetero.tuning.prediction import Sizing

_SMALL_SHARE = 0.05  # of a CPU, which a worker reserves by default


@dataclass(frozen=True)
class Draft:
    """What is tried is loaded from the very fields that would be written.

    `overrides` are the command's flags. They hold for every trial, and are never written.
    """

    fields: Mapping[str, Any]
    folder: Path
    overrides: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, **overrides: Any) -> Self:
        return cls(read_document(path), path.absolute().parent, overrides)

    @cached_property
    def spec(self) -> PipelineSpec:
        weights = self.fields.get("weights") and str(self._weights)
        return load_spec({**self.fields, "weights": weights}, **self.overrides)

    @property
    def batch_size(self) -> int:
        """As a job would choose it."""
        if self.spec.unbatched_class(self.spec.outputs):
            return 1
        return (self.spec.batching or BatchingSpec()).max_size

    def with_batch_size(self, size: int) -> Self:
        if size == self.batch_size:
            return self
        return self._with(batching={**(self.fields.get("batching") or {}), "max_size": size})

    def with_module_fields(self, changes: Mapping[str, Mapping[str, Any]]) -> Self:
        """By module. None takes a field away."""
        written = self._written()
        for name, own in changes.items():
            fields = {**written[name], **own}
            written[name] = {k: v for k, v in fields.items() if v is not None or k not in own}
        return self._with(modules=list(written.values()))

    def with_open_devices(self) -> Self:
        """`auto` for each module that is on the CPU only because nothing says otherwise."""
        written, opened = self._written(), set(self.spec.inputs)
        for module in self.spec.modules:
            is_silent = not any(map(written[module.name].get, ("device", "worker", "device_map")))
            if is_silent and {source_of(each) for each in module.references[:1]} <= opened:
                opened.add(module.name)
                written[module.name]["device"] = AUTO
        return self._with(modules=list(written.values()))

    def with_devices_of(self, placed: PipelineSpec) -> Self:
        """`placed` is this spec with each `auto` chosen."""
        open_modules = {module.name for module in self.spec.modules if module.device == AUTO}
        if not open_modules:
            return self
        written, workers = self._written(), {each.name: each.worker for each in placed.modules}
        for module in (each for each in placed.modules if each.name in open_modules):
            fields, sources = written[module.name], map(source_of, module.references[:1])
            follows = workers.get(next(sources, "")) == module.worker
            if fields.get("device") or not follows:
                fields["device"] = module.device
                if module.worker != module.device and not module.device_map:
                    fields["worker"] = module.worker
        return self._with_workers(placed.workers)._with(modules=list(written.values()))

    def with_sizings(self, sizings: Mapping[str, Sizing], actors: int, on: Resources) -> Self:
        """A worker of one thread reserves a CPU if each actor can have one, and else a little."""
        single = 1 if actors <= max(node.free_cpus for node in on.nodes) else _SMALL_SHARE
        changed = {
            name: self.spec.workers.get(name, WorkerSpec()).model_copy(
                update={"replicas": replicas, "cpus": single if threads == 1 else threads}
            )
            for name, (replicas, threads) in sizings.items()
        }
        return self._with_workers(self.spec.workers | changed)

    def encode(self, destination: Path) -> bytes:
        """As a file there, from which the weights' path still leads to the weights."""
        fields, folder = dict(self.fields), destination.absolute().parent.resolve()
        is_relative = (
            fields.get("weights") and not Path(str(fields["weights"])).expanduser().is_absolute()
        )
        if is_relative and folder != self.folder.resolve():
            fields["weights"] = os.path.relpath(
                self._weights.parent.resolve() / self._weights.name, folder
            )
        if destination.suffix.lower() == ".json":
            return f"{json.dumps(fields, indent=2, ensure_ascii=False)}\n".encode()
        return dump_document(fields).encode()

    @property
    def _weights(self) -> Path:
        return self.folder / Path(str(self.fields["weights"])).expanduser()

    def _written(self) -> dict[str, dict[str, Any]]:
        return {str(module["name"]): dict(module) for module in self.fields["modules"]}

    def _with_workers(self, workers: Mapping[str, WorkerSpec]) -> Self:
        if workers == self.spec.workers:
            return self
        written = {
            name: {
                key: int(value) if key in ("cpus", "gpus") and value == int(value) else value
                for key, value in worker.model_dump(exclude_defaults=True).items()
            }
            for name, worker in workers.items()
        }
        return self._with(workers={name: each for name, each in written.items() if each})

    def _with(self, **changes: Any) -> Self:
        fields = {**self.fields, **changes}
        return replace(self, fields={k: v for k, v in fields.items() if v or k not in changes})
