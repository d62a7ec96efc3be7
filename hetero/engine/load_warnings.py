"""Tells the caller of pretrained modules that did not load as they were saved."""

import warnings

from hetero.actors.worker import Worker
from hetero.engine.keeper import Keeper
from hetero.engine.supervisor import Supervisor
from hetero.modules import is_foreign, is_pretrained
from hetero.modules.hf import Model


def warn_of_untrained_weights(supervisor: Supervisor, keeper: Keeper) -> None:
    spec, crew = supervisor.spec, supervisor.crew
    if not any(is_pretrained(each.type) or is_foreign(each.type) for each in spec.modules):
        return
    is_replaced = spec.weights is not None or keeper.step > 0
    reports = keeper.in_turn(
        lambda: crew.call_each(list(crew.members), "apply", _reports, is_replaced)
    )
    for report in dict.fromkeys(each for of_worker in reports for each in of_worker):
        warnings.warn(f"pipeline '{spec.name}': {report}", stacklevel=3)


def _reports(worker: Worker, is_replaced: bool) -> list[str]:
    return [
        f"module '{name}' {report}"
        for name, module in worker.weights.modules.items()
        for each in module.modules()
        if isinstance(each, Model)
        for report in each.reports(with_new_weights=not is_replaced)
    ]
