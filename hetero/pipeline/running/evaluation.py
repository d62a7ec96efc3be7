"""The loss and the metrics over many batches, as if those had been one."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hetero.data.batches import Batch, count_rows, has_rows, join_rows, shape_of, take_rows
from hetero.errors import InputError, ModuleError, SpecError
from hetero.modules import is_foreign
from hetero.modules.hf.losses import DIVISOR, ROUTING, balancing_loss
from hetero.modules.hf.padding import TOKENIZERS
from hetero.modules.rows.independence import (
    AVERAGE_OVER_TARGETS,
    smooths_weightless_class,
    targets_of,
)
from hetero.modules.training.metrics import Metric
from hetero.pipeline.agreement import tolerance_for
from hetero.pipeline.rows.micro_batches import BatchSplitter, weight_of_targets
from hetero.scheduler import Plan
from hetero.spec import ModuleSpec, PipelineSpec, source_of

_AVERAGE_OVER_ELEMENTS = (
    *("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss"),
    *("BCELoss", "BCEWithLogitsLoss", "SoftMarginLoss", "PoissonNLLLoss"),
)


def check_can_evaluate(spec: PipelineSpec) -> None:
    if not spec.evaluated:
        raise SpecError("evaluating needs `loss` or `metrics` in the spec; add one", "metrics")
    for name, metric in spec.metrics.items():
        Metric(name, metric)


class _Sum(NamedTuple):
    """A loss over some rows, in a form that can be added to that of others."""

    total: float = 0.0
    divisor: float | None = None  # of a mean
    routing: Tensor = torch.zeros(2, 1)  # of a mixture of experts' balancing loss, which is no mean

    def plus(self, other: "_Sum") -> "_Sum":
        divisor = None if other.divisor is None else (self.divisor or 0.0) + other.divisor
        return _Sum(self.total + other.total, divisor, self.routing + other.routing)

    @property
    def value(self) -> float:
        if self.divisor is None:
            return self.total
        return self.total / (self.divisor or math.nan) + balancing_loss(self.routing)


class Evaluation:
    """A loss that does not say how it reduces counts as a mean over rows; see `BatchingCheck`."""

    def __init__(self, spec: PipelineSpec, splitter: BatchSplitter) -> None:
        check_can_evaluate(spec)
        self.spec = spec
        self.splitter = splitter
        self._metrics = {name: Metric(name, metric) for name, metric in spec.metrics.items()}
        self._factors: dict[str, float] = {}
        for term, weight in spec.loss.items():
            for reference, factor in splitter.summands(term, weight):
                self._factors[reference] = self._factors.get(reference, 0.0) + factor
        self._sums = dict.fromkeys(self._factors, _Sum())
        self._batches = 0
        of_metrics = [name for metric in spec.metrics.values() for name in metric.references]
        modules = {module.name: module for module in spec.modules}
        self.losses = {reference: modules[source_of(reference)] for reference in self._factors}
        targets = [targets_of(m) for m in self.losses.values() if m.type in AVERAGE_OVER_TARGETS]
        own = {name: loss for name in self.losses if (loss := splitter.own_loss(name))}
        divisors = [name + DIVISOR for name in own]
        divisors += [
            name + ROUTING for name in own if own[name].balances and name.endswith(".loss")
        ]
        self.wanted = tuple(dict.fromkeys([*self._factors, *targets, *divisors, *of_metrics]))

    def add(self, batch: Batch, outputs: Batch) -> None:
        self._batches += 1
        for reference, so_far in self._sums.items():
            self._sums[reference] = so_far.plus(self.sum_of(reference, batch, outputs))
        for name, metric in self._metrics.items():
            metric.add([outputs[reference] for reference in self.spec.metrics[name].references])

    def sum_of(self, reference: str, batch: Batch, outputs: Batch) -> _Sum:
        value = _scalar(reference, outputs[reference])
        if self.splitter.reduction_of(reference) == "sum":
            return _Sum(value)
        if self.splitter.own_loss(reference):
            divisor = outputs[reference + DIVISOR].item()
        else:
            divisor = _divisor_of(self.losses[reference], batch, outputs)
        if not divisor and smooths_weightless_class(self.losses[reference]):
            raise SpecError(
                f"the loss '{reference}' has no value on a batch whose targets all have the weight "
                "0, as label_smoothing still counts them; use ignore_index for that class",
                f"modules.{source_of(reference)}.args",
            )
        routing = outputs.get(reference + ROUTING, _Sum().routing).double()
        mean = value - balancing_loss(routing)
        return _Sum(mean * divisor if divisor else 0.0, divisor, routing)

    def results(self) -> dict[str, Any]:
        if not self._batches:
            raise InputError("there is no batch to evaluate; pass some")
        terms = [factor * self._sums[name].value for name, factor in self._factors.items()]
        metrics = {name: metric.result() for name, metric in self._metrics.items()}
        return {"loss": sum(terms), **metrics} if terms else metrics


class BatchingCheck:
    """Refuses a loss whose divisor hetero has to guess, if the data shows the guess to be wrong.

    Each batch runs once more, joined to a few rows of the first, and must add up with them. So
    all batches are held to one measure, also where each is uniform within itself.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        plan: Plan,
        submit: Callable[[Batch, tuple[str, ...]], Future[Batch]],
    ) -> None:
        self._evaluation = evaluation
        self._submit = submit
        self._guessed = list(filter(self._is_guessed, evaluation.losses))
        self._tolerance = tolerance_for(evaluation.spec, self._guessed, [plan])
        self._waiting: list[tuple[Batch, Batch]] = []
        self._probe: tuple[Batch, Batch] | None = None
        self._batches = 0

    def add(self, batch: Batch, outputs: Batch) -> None:
        """A lone batch is the whole data, so the first is checked only if another comes."""
        self._batches += 1
        self._waiting.append((batch, outputs))
        while self._waiting and self._batches > 1:
            batch, outputs = self._waiting.pop(0)
            if self._guessed:
                self._check(batch, outputs)

    def _is_guessed(self, reference: str) -> bool:
        spec, splitter = self._evaluation.spec, self._evaluation.splitter
        loss = self._evaluation.losses[reference]
        if own := splitter.own_loss(reference):  # the user's own module may pad what it reads
            needed = spec.needed([reference])
            types = [module.type for module in spec.modules if module.name in needed]
            return not own.is_certain or any(map(is_foreign, types))
        tokenizers = {module.name for module in spec.modules if module.type in TOKENIZERS}
        if all(tokenizers.intersection(spec.needed([name])) for name in loss.references):
            return True  # with no target to say otherwise, it may count the padding
        return bool(is_foreign(loss.type) or loss.reduction or not splitter.reduction_of(reference))

    def _check(self, batch: Batch, outputs: Batch) -> None:
        if len({len(value) for value in batch.values() if has_rows(value)}) != 1:
            return self._need_declared("whose inputs differ in length")
        if self._probe is None or not _can_join(self._probe[0], batch):
            if self._probe is not None:
                self._need_declared("of different shapes")
            rows = take_rows(batch, slice(-(-count_rows(batch) // 4)))
            self._probe = rows, self._run(rows)
        joined = join_rows([self._probe[0], batch])
        together = self._run(joined)
        for reference in self._guessed:
            probe, own, whole = (
                self._evaluation.sum_of(reference, *run)
                for run in (self._probe, (batch, outputs), (joined, together))
            )
            if self._agree(probe.plus(own), whole, abs(probe.value) + abs(own.value)):
                continue
            again = self._evaluation.sum_of(reference, joined, self._run(joined))
            if self._agree(again, whole, 0.0):
                raise self._refusal(reference)
            self._need_declared("on which it is random", [reference])
        return None

    def _run(self, batch: Batch) -> Batch:
        return self._submit(batch, self._evaluation.wanted).result()

    def _agree(self, one: _Sum, other: _Sum, size: float) -> bool:
        margin = 0.0 if math.isnan(size) else self._tolerance * size / 2
        values = torch.tensor([one.value, other.value], dtype=torch.float64)
        return torch.allclose(values[0], values[1], 0.0, margin, equal_nan=True)

    def _need_declared(self, batches: str, references: list[str] | None = None) -> None:
        """Where nothing can be checked, a `reduction` is the user's word."""
        for reference in references or self._guessed:
            if not self._evaluation.splitter.reduction_of(reference):
                raise SpecError(
                    f"the loss '{reference}' cannot be added up over batches {batches} without "
                    "knowing how it reduces over rows; give that module `reduction: mean` or "
                    "`reduction: sum`",
                    f"modules.{source_of(reference)}.reduction",
                )

    def _refusal(self, reference: str) -> SpecError:
        reduction = self._evaluation.splitter.reduction_of(reference) or "mean"
        return SpecError(
            f"the loss '{reference}' changes with the batch size, as it is not a {reduction} over "
            "rows; make it a mean or a sum over rows and say which with `reduction`, use "
            "CrossEntropyLoss for a mean over tokens, or evaluate all the data as one batch",
            f"modules.{source_of(reference)}.reduction",
        )


def _can_join(one: Batch, other: Batch) -> bool:
    return all(
        shape_of(value)[1:] == shape_of(other[name])[1:]
        if has_rows(value) and has_rows(other[name])
        else torch.equal(value, other[name])
        for name, value in one.items()
    )


def _divisor_of(loss: ModuleSpec, batch: Batch, outputs: Batch) -> float:
    """Of a mean. Inputs may differ in length, as ids and offsets do, so its own target counts."""
    if loss.type in AVERAGE_OVER_TARGETS and not outputs[targets_of(loss)].is_floating_point():
        return weight_of_targets(loss, outputs[targets_of(loss)])
    given = [batch[name] for name in loss.references if name in batch and has_rows(batch[name])]
    if given and loss.type in _AVERAGE_OVER_ELEMENTS:  # batches may differ in width
        return max(value.numel() for value in given)
    lengths = {name: len(value) for name, value in batch.items() if has_rows(value)}
    own = [lengths[name] for name in loss.references if name in lengths]
    return min(own or lengths.values(), default=1)


def _scalar(reference: str, value: Any) -> float:
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise ModuleError(
            f"the loss '{reference}' is not a scalar; reduce it with a loss module first",
            f"modules.{source_of(reference)}",
        )
    return value.item()
