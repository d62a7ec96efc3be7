"""Tells the caller of pretrained modules that did not load as they were saved."""

import warnings

from hetero.modules import is_foreign, is_pretrained
from hetero.modules.hf import Model
from hetero.pipeline.state.manager import StateManager
from hetero.runtime.driver import Driver
from hetero.spec import PipelineSpec
from hetero.worker.worker import Worker


def warn_of_untrained_weights(
    spec: PipelineSpec, driver: Driver, state_manager: StateManager
) -> None:
    if not any(is_pretrained(each.type) or is_foreign(each.type) for each in spec.modules):
        return
    is_replaced = spec.weights is not None or state_manager.step > 0
    reports = state_manager.in_turn(
        lambda: driver.call_each(driver.workers.addresses, _reports, is_replaced)
    )
    for report in dict.fromkeys(each for of_worker in reports for each in of_worker):
        warnings.warn(f"pipeline '{spec.name}': {report}", stacklevel=3)


def _reports(worker: Worker, is_replaced: bool) -> list[str]:
    return [
        f"module '{name}' {report}"
        for name, module in worker.context.weights.modules.items()
        for each in module.modules()
        if isinstance(each, Model)
        for report in each.reports(with_new_weights=not is_replaced)
    ]
