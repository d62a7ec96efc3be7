"""Tells the caller of pretrained modules that did not load as they were saved."""

import warnings
from itertools import chain

from hetero.modules import is_foreign, is_pretrained
from hetero.modules.hf import Model
from hetero.runtime.driver import Driver
from hetero.spec import PipelineSpec
from hetero.worker.worker import Worker


def warn_of_untrained_weights(spec: PipelineSpec, driver: Driver, step: int, trains: bool) -> None:
    """Weights that start at random are no news if they have been loaded, or are to be trained."""
    if not any(is_pretrained(module.type) or is_foreign(module.type) for module in spec.modules):
        return
    is_replaced = spec.weights is not None or step > 0 or trains
    reports = driver.supervisor.exclusively(
        lambda: driver.call_each(driver.workers.addresses, _reports, is_replaced)
    )
    for report in dict.fromkeys(chain(*reports)):
        warnings.warn(f"pipeline '{spec.name}': {report}", stacklevel=3)


def _reports(worker: Worker, is_replaced: bool) -> list[str]:
    return [
        f"module '{name}' {report}"
        for name, module in worker.context.weights.modules.items()
        for part in module.modules()
        if isinstance(part, Model)
        for report in part.reports(with_new_weights=not is_replaced)
    ]
