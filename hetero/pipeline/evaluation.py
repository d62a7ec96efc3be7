"""The loss and the metrics over many batches, as if those had been one."""

import math
from typing import Any

from torch import Tensor

from hetero.data.batches import Batch, has_rows
from hetero.errors import InputError, ModuleError, SpecError
from hetero.modules.metrics import Metric
from hetero.modules.rows import AVERAGE_OVER_TARGETS, targets_of
from hetero.pipeline.micro_batches import BatchSplitter, weight_of_targets
from hetero.spec import ModuleSpec, PipelineSpec, source_of


def check_can_evaluate(spec: PipelineSpec) -> None:
    if not spec.evaluated:
        raise SpecError("evaluating needs `loss` or `metrics` in the spec; add one", "metrics")
    for name, metric in spec.metrics.items():
        Metric(name, metric)


class Evaluation:
    """A loss that does not say how it reduces counts as a mean over rows."""

    def __init__(self, spec: PipelineSpec, splitter: BatchSplitter) -> None:
        check_can_evaluate(spec)
        self._spec = spec
        self._splitter = splitter
        self._metrics = {name: Metric(name, metric) for name, metric in spec.metrics.items()}
        self._factors: dict[str, float] = {}
        for term, weight in spec.loss.items():
            for reference, factor in splitter.summands(term, weight):
                self._factors[reference] = self._factors.get(reference, 0.0) + factor
        self._sums = dict.fromkeys(self._factors, 0.0)
        self._divisors = dict.fromkeys(self._factors, 0.0)
        self._batches = 0
        of_metrics = [each for metric in spec.metrics.values() for each in metric.references]
        modules = {module.name: module for module in spec.modules}
        self._losses = {each: modules[source_of(each)] for each in self._factors}
        targets = [targets_of(e) for e in self._losses.values() if e.type in AVERAGE_OVER_TARGETS]
        self.wanted = tuple(dict.fromkeys([*self._factors, *targets, *of_metrics]))

    def add(self, batch: Batch, outputs: Batch) -> None:
        self._batches += 1
        for reference in self._factors:
            value = _scalar(reference, outputs[reference])
            if self._splitter.reduction_of(reference) == "sum":
                self._sums[reference] += value
                self._divisors[reference] = 1.0
            elif divisor := _divisor_of(self._losses[reference], batch, outputs):
                self._sums[reference] += value * divisor
                self._divisors[reference] += divisor
        for name, metric in self._metrics.items():
            metric.add([outputs[each] for each in self._spec.metrics[name].references])

    def results(self) -> dict[str, Any]:
        if not self._batches:
            raise InputError("there is no batch to evaluate; pass some")
        terms = [
            factor * self._sums[each] / self._divisors[each] if self._divisors[each] else math.nan
            for each, factor in self._factors.items()
        ]
        metrics = {name: metric.result() for name, metric in self._metrics.items()}
        return {"loss": sum(terms), **metrics} if terms else metrics


def _divisor_of(loss: ModuleSpec, batch: Batch, outputs: Batch) -> float:
    """Of a mean. Inputs may differ in length, as ids and offsets do, so its own target counts."""
    if loss.type in AVERAGE_OVER_TARGETS and not outputs[targets_of(loss)].is_floating_point():
        return weight_of_targets(loss, outputs[targets_of(loss)])
    lengths = {name: len(value) for name, value in batch.items() if has_rows(value)}
    own = [lengths[each] for each in loss.references if each in lengths]
    return min(own or lengths.values(), default=1)


def _scalar(reference: str, value: Any) -> float:
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise ModuleError(
            f"the loss '{reference}' is not a scalar; reduce it with a loss module first",
            f"modules.{source_of(reference)}",
        )
    return value.item()
