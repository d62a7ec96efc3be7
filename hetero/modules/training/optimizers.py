"""Finds and checks the spec's optimizers and their schedule."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from hetero.errors import SpecError, suggest
from hetero.modules.construction.arguments import check_arguments, refusing_args
from hetero.spec import ModuleOptimizerSpec, ModuleSpec, PipelineSpec, ScheduleSpec

_OPTIMIZERS = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}
_SCHEDULERS = {
    name: value
    for name, value in vars(lr_scheduler).items()
    if isinstance(value, type) and issubclass(value, lr_scheduler.LRScheduler)
    if not name.endswith("LRScheduler")
}
# They would treat each shard as a matrix of its own.
_LOOKING_ACROSS_ROWS = ("Adafactor", "Muon")


def check_optimizers(spec: PipelineSpec) -> None:
    """Let their own constructors judge the args, on a dummy weight."""
    usual = spec.optimizer and _trial_of(spec.optimizer, "optimizer", spec.optimizer.schedule)
    for module in spec.modules:
        trial, field = usual, f"modules.{module.name}.optimizer"
        if module.optimizer is not None:
            schedule = spec.optimizer.schedule if spec.optimizer else None
            trial = _trial_of(module.optimizer, field, schedule)
        if isinstance(trial, Optimizer):
            check_takes_shards(module, type(trial), trial.param_groups[0])


def describe_optimizers(spec: PipelineSpec) -> str | None:
    """Their classes, which a checkpoint's state must have come from."""
    if spec.optimizer is None:
        return None
    usual = spec.optimizer.type
    own = {module.name: module.optimizer.type for module in spec.modules if module.optimizer}
    others = [f"{kind} for '{name}'" for name, kind in sorted(own.items()) if kind != usual]
    return " and ".join([usual, *others])


def _resolve(name: str, field: str) -> type[Optimizer]:
    if name not in _OPTIMIZERS:
        hint = suggest(name, _OPTIMIZERS)
        raise SpecError.at(field, f"{name!r} is not a torch.optim class{hint}")
    closure = inspect.signature(_OPTIMIZERS[name].step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise SpecError.at(
            field,
            f"{name} needs a closure that runs the whole model again; "
            "use an optimizer that needs none, such as Adam or SGD",
        )
    return _OPTIMIZERS[name]


def _trial_of(spec: ModuleOptimizerSpec, place: str, schedule: ScheduleSpec | None) -> Optimizer:
    optimizer, field = _resolve(spec.type, f"{place}.type"), f"{place}.args"
    check_arguments(optimizer, spec.args, field, given=["params"])
    with refusing_args(field, spec.type):
        made = optimizer([torch.zeros(2, 2, requires_grad=True)], **spec.args)
    if schedule is not None:
        _check_schedule(schedule, made)
    return made


def _check_schedule(spec: ScheduleSpec, optimizer: Optimizer) -> None:
    field = "optimizer.schedule.type"
    if spec.type is None:
        if spec.args:
            raise SpecError.at(field, "the schedule has args but no type; add one")
        return
    if spec.type not in _SCHEDULERS:
        hint = suggest(spec.type, _SCHEDULERS)
        raise SpecError.at(field, f"{spec.type!r} is not a torch.optim.lr_scheduler{hint}")
    if spec.type == "ReduceLROnPlateau":
        raise SpecError.at(
            field,
            f"{spec.type} follows a metric; use one that follows the step, such as "
            "CosineAnnealingLR",
        )
    field = "optimizer.schedule.args"
    check_arguments(_SCHEDULERS[spec.type], spec.args, field, given=["optimizer", "last_epoch"])
    with refusing_args(field, spec.type):
        _SCHEDULERS[spec.type](optimizer, **spec.args)


def check_takes_shards(module: ModuleSpec, kind: type, settings: dict[str, Any]) -> None:
    """`settings` are a group's, which a schedule such as OneCycleLR may have given a momentum."""
    field, name = f"modules.{module.name}.optimizer", kind.__name__
    has_sparse_state = settings.get("momentum") and module.args.get("sparse")
    is_divided = module.shards > 1 and not module.frozen
    if is_divided and (name in _LOOKING_ACROSS_ROWS or has_sparse_state):
        what = f"{name} with momentum, its own or a schedule's," if has_sparse_state else name
        raise SpecError.at(
            field,
            f"the state of {what} cannot be divided among shards; give the table an "
            "optimizer of its own, such as Adagrad",
        )
