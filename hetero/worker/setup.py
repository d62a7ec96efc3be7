"""Gives a worker its share of a pipeline: the modules, their stages and the training step."""

from collections.abc import Mapping
from dataclasses import dataclass

from hetero.modules import build
from hetero.modules.catalogue import Factory
from hetero.scheduler import Plan
from hetero.spec import PipelineSpec
from hetero.worker.gpu_modules import prepare_for_gpu
from hetero.worker.stage_runner import StageRunner
from hetero.worker.training_step import TrainingStep
from hetero.worker.worker import Worker


@dataclass(frozen=True)
class PipelineSetup:
    """It is pickled, so `factories` may be classes that only the caller has defined."""

    spec: PipelineSpec
    factories: Mapping[str, Factory]
    max_result_bytes: int | None = None

    def __call__(self, plan: Plan, worker: Worker) -> None:
        """The modules are built anew, with their initial weights."""
        spec, context = self.spec, worker.context
        own = next(set(each.modules) for each in plan.workers if each.name == context.name)
        modules = {}
        for module in (each for each in spec.modules if each.name in own):
            built = build(module, self.factories[module.name], seed=spec.seed, dtype=spec.dtype)
            modules[module.name] = built.to(context.device)
        if context.is_on_gpu:
            prepare_for_gpu(modules.values(), context.device)
        context.weights.replace(modules)
        step = TrainingStep(context.weights, spec.optimizer)
        worker.add_part(step)
        worker.stages = StageRunner(context, spec, plan, step, self.max_result_bytes)


def set_up_again(worker: Worker, setup: PipelineSetup, plan: Plan) -> None:
    setup(plan, worker)
