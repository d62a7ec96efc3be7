"""A spec's metrics: torchmetrics classes, fed so that the batches' sizes make no difference."""

import warnings
from typing import Any

import torch
from torch import Tensor

from hetero.errors import ModuleError, SpecError, did_you_mean, import_extra, summarize
from hetero.modules.construction.arguments import check_arguments, refusing_args
from hetero.spec import MetricSpec

# torchmetrics takes an update's scores for logits if any lies outside 0 to 1. A small batch of
# logits may not show that, so many batches make one update.
_BYTES_AN_UPDATE = 32 << 20
_HOMES = ("classification", "regression", "aggregation", "retrieval", "text", "clustering")


def resolve_metric(name: str, spec: MetricSpec) -> Any:
    torchmetrics = import_extra("torchmetrics", "metrics", "the spec's `metrics`")
    homes = [import_extra(f"torchmetrics.{home}", "metrics", "`metrics`") for home in _HOMES]
    classes = {
        key: value
        for home in (torchmetrics, *homes)
        for key, value in vars(home).items()
        if isinstance(value, type) and issubclass(value, torchmetrics.Metric)
    }
    field = f"metrics.{name}.type"
    if spec.type not in classes:
        hint = did_you_mean(spec.type, classes) or "; use one such as BinaryAUROC"
        raise SpecError.at(field, f"{spec.type!r} is not a torchmetrics class{hint}")
    return classes[spec.type]


class Metric:
    def __init__(self, name: str, spec: MetricSpec) -> None:
        kind, field = resolve_metric(name, spec), f"metrics.{name}.args"
        if not kind.__dict__.get("__new__"):  # such as `Accuracy`, which makes another class
            check_arguments(kind, spec.args, field)
        with refusing_args(field, spec.type), warnings.catch_warnings(action="ignore"):
            self._metric = kind(**spec.args).double()
        self._name = name
        self._spec = spec
        self._keywords = list(spec.named_inputs)
        self._classifies = ".classification." in type(self._metric).__module__
        self._ready: list[list[Any]] = []  # held back, so that the last update is not a small one
        self._waiting: list[list[Any]] = []
        self._waiting_bytes = 0

    def add(self, values: list[Any]) -> None:
        """One batch's, in the order of the metric's references."""
        values = self._conformed(values)
        if not all(isinstance(value, Tensor) and value.dim() for value in values):
            self._update([values])
            return
        if _row_shapes(values) != _row_shapes((self._waiting or self._ready or [values])[0]):
            self._flush()
        self._waiting.append(values)
        self._waiting_bytes += sum(value.nbytes for value in values)
        if self._waiting_bytes >= _BYTES_AN_UPDATE:
            self._update(self._ready)
            self._ready, self._waiting, self._waiting_bytes = self._waiting, [], 0

    def result(self) -> Any:
        """A number, or lists of them, as for a metric of each class."""
        self._flush()
        try:
            return _to_python(self._metric.compute())
        except Exception as error:
            raise self._failure(error) from error

    def _conformed(self, values: list[Any]) -> list[Any]:
        """A loss wants floating labels in a column, and a metric wants whole ones."""
        values = [_widened(value) if isinstance(value, Tensor) else value for value in values]
        if len(values) != 2 or not all(isinstance(value, Tensor) for value in values):
            return values
        at = self._keywords.index("target") if "target" in self._keywords else 1
        target, scores = values[at], values[1 - at]
        if self._classifies and target.is_floating_point() and target.eq(target.round()).all():
            target = target.long()
        if target.dim() == 2 and target.size(1) == 1 and scores.shape != target.shape:
            target = target[:, 0]
        elif scores.shape == (*target.shape, 1):
            scores = scores[..., 0]
        return [scores, target] if at else [target, scores]

    def _flush(self) -> None:
        self._update(self._ready + self._waiting)
        self._ready, self._waiting, self._waiting_bytes = [], [], 0

    def _update(self, batches: list[list[Any]]) -> None:
        if not batches:
            return
        values = batches[0] if len(batches) == 1 else [*map(torch.cat, zip(*batches, strict=True))]
        try:
            if self._keywords:
                self._metric.update(**dict(zip(self._keywords, values, strict=True)))
            else:
                self._metric.update(*values)
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> ModuleError:
        return ModuleError(
            f"metric '{self._name}' ({self._spec.type}) raised {summarize(error)}; correct its "
            "inputs or args",
            f"metrics.{self._name}",
        )


def _widened(tensor: Tensor) -> Tensor:
    """A copy, off the link's buffer. In float32 the sigmoids of large logits would all tie."""
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _row_shapes(values: list[Tensor]) -> list[torch.Size]:
    return [value.shape[1:] for value in values]


def _to_python(result: Any) -> Any:
    if isinstance(result, dict):
        return {key: _to_python(value) for key, value in result.items()}
    return result.tolist() if isinstance(result, Tensor) else list(map(_to_python, result))
