"""Finds and checks the spec's optimizer."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from hetero.errors import SpecError, did_you_mean, summarize
from hetero.modules.arguments import check_arguments
from hetero.spec import OptimizerSpec

_OPTIMIZERS = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}


def _resolve(spec: OptimizerSpec) -> type[Optimizer]:
    name = spec.type
    field = "optimizer.type"
    if name not in _OPTIMIZERS:
        hint = did_you_mean(name, _OPTIMIZERS) or f"; use one of {', '.join(_OPTIMIZERS)}"
        raise SpecError(f"{field}: {spec.type!r} is not a torch.optim class{hint}", field)
    closure = inspect.signature(_OPTIMIZERS[name].step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise SpecError(
            f"{field}: {name} needs a closure that runs the whole model again; "
            "use an optimizer that needs none, such as Adam or SGD",
            field,
        )
    return _OPTIMIZERS[name]


def check_optimizer(spec: OptimizerSpec) -> None:
    """Let the optimizer's own constructor judge the args, on a dummy weight."""
    optimizer = _resolve(spec)
    field = "optimizer.args"
    check_arguments(optimizer, spec.args, field, given=["params"])

    # torch's own add_param_group imports its compiler, which takes longer than all the planning.
    def add_param_group(self: Optimizer, group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | group)

    trial = type(optimizer.__name__, (optimizer,), {"add_param_group": add_param_group})
    try:
        trial([torch.zeros(2, 2, requires_grad=True)], **spec.args)
    except Exception as error:
        raise SpecError(
            f"{field}: {spec.type} refuses these args ({summarize(error):.300})", field
        ) from error
