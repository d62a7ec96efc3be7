"""Gives a worker its share of a pipeline: the modules, their stages and the training step."""

import gc
import secrets
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from hetero.errors import SpecError
from hetero.modules import build
from hetero.modules.builtin.shards import build_part
from hetero.modules.construction.catalogue import Factory
from hetero.modules.construction.generators import seeding_python
from hetero.modules.construction.lazy_reading import reading_lazily
from hetero.modules.hf.wiring import fit_to_spec
from hetero.modules.int8.layers import quantized
from hetero.pipeline.device_maps import host_parts_of
from hetero.pipeline.split_modules import Compile, set_up_share
from hetero.scheduler import Plan
from hetero.scheduler.shards import TablePart, with_shards_as_modules
from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.split.calling.host import ModuleHost
from hetero.split.weights.hosted import HostedWeights
from hetero.worker.context import WorkerContext
from hetero.worker.placing import put_on_device
from hetero.worker.rehearsal import Rehearsal
from hetero.worker.stages.runner import StageRunner
from hetero.worker.state.changed_rows import ChangedRows
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights
from hetero.worker.state.written_weights import WrittenWeights
from hetero.worker.training.optimizers import Optimizers
from hetero.worker.training.step import TrainingStep
from hetero.worker.worker import Worker


@dataclass
class PipelineSetup:
    """It is pickled, so `factories` may be classes that only the caller has defined.

    That happens for each new worker, so a later `spec`, with its hub names pinned, reaches those.
    """

    spec: PipelineSpec
    factories: Mapping[str, Factory]
    max_result_bytes: int | None = None
    nonce: str = field(default_factory=secrets.token_hex)  # tells it from other pipelines

    def __call__(self, plan: Plan, worker: Worker) -> None:
        """The modules are built anew, with their initial weights."""
        spec, context = self.spec, worker.context
        own = [
            module
            for module in with_shards_as_modules(spec).modules
            if context.name in (module.worker, *module.part_workers.values())
        ]
        context.weights.replace({module.name: self._set_up(module, worker) for module in own})
        context.weights.freeze(frozen_in(spec))
        holds_parts = any(context.name in module.part_workers.values() for module in own)
        state = ModuleState(context.weights.modules, context.device, holds_parts)
        changes = ChangedRows(context.weights)
        optimizers = self._optimizers(own, context.weights, changes)
        at_once = spec.optimizer is not None and spec.optimizer.update_during_backward
        step = TrainingStep(context, optimizers, at_once)
        for part in (changes, optimizers, step, state, WrittenWeights(context.weights)):
            worker.add_part(part)
        worker.add_part(Rehearsal(context))
        context.compiled_neighbours = _count_compiled_neighbours(spec, plan, context)
        worker.stages = StageRunner(context, spec, plan, step, state, self.max_result_bytes)

    def _set_up(self, module: ModuleSpec, worker: Worker) -> nn.Module:
        compile = self._compiler(module, worker) if module.compile else None
        with reading_lazily() if module.device_map or module.quantize else nullcontext():
            if module.part_workers:
                self._join_team(module, worker.context)
                return set_up_share(worker, module, partial(self._build, module), compile)
            built = self._build(module)
            put_on_device(built, host_parts_of(module, built), worker.context)
        if compile is not None:
            compile(built)
        return built

    def _join_team(self, module: ModuleSpec, context: WorkerContext) -> None:
        """Without overlap a model waits for each of its parts, so they need not divide cores."""
        if context.threads is not None and not module.overlap:
            name = f"{self.nonce}/{module.worker}/{context.replica}"
            context.threads.team = zlib.crc32(name.encode())

    def _compiler(self, module: ModuleSpec, worker: Worker) -> Compile:
        from hetero.worker.compiling.modules import Compiler  # only now, as it is slow to import

        is_trained = self.spec.optimizer is not None and not module.frozen
        return Compiler(module, worker.context, is_trained).compile

    def _build(self, module: ModuleSpec) -> nn.Module:
        seed, dtype = self.spec.seed, self.spec.dtype
        if isinstance(module, TablePart):
            return build_part(module, seed=seed, dtype=dtype)
        with seeding_python(zlib.crc32(f"{seed}/{module.name}".encode())):
            built = build(module, self.factories[module.name], seed=seed, dtype=dtype)
        return quantized(fit_to_spec(built, module, self.spec), module, self.spec)

    def _optimizers(
        self, modules: Sequence[ModuleSpec], weights: Weights, changes: ChangedRows
    ) -> Optimizers:
        usual, trainable = self.spec.optimizer, weights.trainable()
        if usual is None:
            return Optimizers({}, {}, None, changes)
        for name, weight in trainable.items():
            if nn.parameter.is_lazy(weight):
                raise SpecError.at(
                    f"modules.{source_of(name)}.type",
                    f"'{name}' is lazy, so no optimizer can be made for it; give its layer a size",
                )
        changes.reset()
        by_module = {module.name: module.optimizer or usual for module in modules}
        specs = {name: by_module[source_of(name)] for name in weights.parameters()}
        return Optimizers(trainable, specs, usual.schedule, changes)


def _count_compiled_neighbours(spec: PipelineSpec, plan: Plan, context: WorkerContext) -> int:
    """They divide the node's cores, as the compiled modules are taken for the costly ones."""
    compiled = [module for module in spec.modules if module.compile]
    names = {name for module in compiled for name in (module.worker, *module.part_workers.values())}
    if context.name not in names:
        return 0
    replicas = {worker.name: worker.replicas for worker in plan.workers}
    node = replicas[context.name][context.replica].node
    return sum(replica.node == node for name in names for replica in replicas.get(name, ()))


def frozen_in(spec: PipelineSpec) -> set[str]:
    return {module.name for module in spec.modules if module.frozen}


def set_up_again(worker: Worker, setup: PipelineSetup, plan: Plan) -> None:
    """The old modules go first, since there may not be room for both."""
    worker.stages = None
    worker.context.weights.replace({})
    worker.drop_parts(ChangedRows, Optimizers, TrainingStep, ModuleState, WrittenWeights)
    worker.drop_parts(ModuleHost, HostedWeights)
    gc.unfreeze()  # the actor froze all that its start made
    gc.collect()
    setup(plan, worker)
    gc.freeze()
