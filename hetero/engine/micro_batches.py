"""Cutting a batch into micro-batches whose scaled gradients add up to the whole batch's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from hetero.errors import InputError, SpecError
from hetero.modules import Blueprint
from hetero.spec import ModuleSpec, PipelineSpec, source_of

_KEEP_ELEMENTS = ("Identity", "Cast", "Flatten", "Unflatten", "View", "Permute")
_AVERAGE_OVER_TARGETS = ("CrossEntropyLoss", "NLLLoss")


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]
    share: float  # of the rows
    # For each term of the spec's loss, the scalars that it is made of, with their factors.
    terms: dict[str, dict[str, float]]


def count_rows(batch: Mapping[str, Any]) -> int:
    """The length that all inputs share. A scalar input goes to every micro-batch whole."""
    rows = {name: len(value) for name, value in batch.items() if _has_rows(value)}
    first = next(iter(rows), None)
    for name, count in rows.items():
        if first is not None and count != rows[first]:
            raise InputError(
                f"input '{name}' has {count} rows but '{first}' has {rows[first]}; "
                "a batch needs the same number in each",
                field=f"inputs.{name}",
            )
        if count == 0:
            raise InputError(f"input '{name}' has no rows to train on", field=f"inputs.{name}")
    return 1 if first is None else rows[first]


def take_rows(batch: Mapping[str, Any], rows: slice) -> dict[str, Any]:
    return {name: value[rows] if _has_rows(value) else value for name, value in batch.items()}


class Cutter:
    def __init__(self, spec: PipelineSpec, blueprint: Blueprint) -> None:
        self._spec = spec
        self._modules = {module.name: module for module in spec.modules}
        self._built = blueprint.modules

    def cut(self, batch: Mapping[str, Any], micro_batches: int) -> list[MicroBatch]:
        """As evenly as may be, and into no more parts than there are rows."""
        rows = count_rows(batch)
        count = min(micro_batches, rows)
        if count == 1:
            return [MicroBatch(dict(batch), 1.0, {term: {term: 1.0} for term in self._spec.loss})]
        sizes = [rows // count + (number < rows % count) for number in range(count)]
        parts = [take_rows(batch, slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
        cut = [MicroBatch(part, size / rows, {}) for part, size in zip(parts, sizes, strict=True)]
        for term in self._spec.loss:
            for reference, factor in self._summands(term, 1.0):
                for each, share in zip(cut, self._shares(reference, cut), strict=True):
                    factors = each.terms.setdefault(term, {})
                    factors[reference] = factors.get(reference, 0.0) + factor * share
        return cut

    def _summands(self, reference: str, factor: float) -> Iterator[tuple[str, float]]:
        """Look through Add and Scale, which may mix a mean with a sum."""
        module = self._modules.get(reference)
        if module is None or module.reduction or module.type not in ("Add", "Scale", "Identity"):
            yield reference, factor
            return
        scale = getattr(self._built[module.name], "factor", 1.0)
        for summand in module.references:
            yield from self._summands(summand, factor * scale)

    def _shares(self, reference: str, cut: list[MicroBatch]) -> list[float]:
        module = self._modules.get(source_of(reference))
        reduction = module and (
            module.reduction or getattr(self._built.get(module.name), "reduction", None)
        )
        if reduction == "sum":
            return [1.0] * len(cut)
        if module is None or reduction not in ("mean", "batchmean"):
            raise SpecError(
                f"micro-batches need to know how the loss '{reference}' reduces over rows; give "
                "that module `reduction: mean` or `reduction: sum`, or use one micro-batch",
                field=f"modules.{source_of(reference)}.reduction",
            )
        if module.type in _AVERAGE_OVER_TARGETS:
            return self._target_shares(module, cut)
        return [each.share for each in cut]

    def _target_shares(self, loss: ModuleSpec, cut: list[MicroBatch]) -> list[float]:
        """These means divide by the weight of the targets that are not ignored, not by rows."""
        target = loss.inputs["target"] if isinstance(loss.inputs, dict) else loss.references[1]
        while target in self._modules and self._modules[target].type in _KEEP_ELEMENTS:
            target = self._modules[target].references[0]
        class_weights = loss.args.get("weight")
        if target not in cut[0].inputs and (class_weights or "ignore_index" in loss.args):
            raise SpecError(
                f"'{loss.name}' averages over targets that a module computes, so its micro-batches "
                "cannot be weighed; make the targets an input, or use one micro-batch",
                field=f"modules.{loss.name}",
            )
        if target not in cut[0].inputs or cut[0].inputs[target].is_floating_point():
            return [each.share for each in cut]
        ignored = loss.args.get("ignore_index", -100)
        counts = [_weigh(each.inputs[target], ignored, class_weights) for each in cut]
        total = sum(counts)
        return [count / total for count in counts] if total else [each.share for each in cut]


def _weigh(targets: Tensor, ignored: int, class_weights: list[float] | None) -> float:
    kept = targets[targets != ignored].long()
    if class_weights is None:
        return len(kept)
    weights = torch.tensor(class_weights, dtype=torch.float64)
    return weights[kept.clamp(0, len(weights) - 1)].sum().item()  # the loss refuses a bad class


def _has_rows(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.dim() > 0
