"""Cutting a batch into micro-batches whose scaled gradients add up to the whole batch's.

Whether a batch may be cut at all is for `safety.py` to say. A journal's steps are cut as they were.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor

from hetero.data.batches import Batch, count_rows, join_rows, take_rows
from hetero.errors import ModuleError, SpecError
from hetero.modules import Blueprint
from hetero.modules.hf import Model
from hetero.modules.hf.losses import OwnLoss
from hetero.modules.hf.wiring import argument_of
from hetero.modules.rows.independence import (
    AVERAGE_OVER_TARGETS,
    LINEAR_IN_LOSSES,
    has_tokens,
    origin_of_targets,
)
from hetero.pipeline.requests import Requests
from hetero.runtime.driver import Driver
from hetero.runtime.runs import ForwardRun
from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.transport.messages import RunMeta
from hetero.worker.worker import Worker

Compute = Callable[[Sequence[Batch], tuple[str, ...]], list[Batch]]
"""Gives these references' values for each part of a batch, and changes nothing."""


@dataclass(frozen=True)
class MicroBatch:
    inputs: Batch
    share: float  # of the rows
    # For each term of the spec's loss, the scalars that it is made of, with their factors.
    terms: dict[str, dict[str, float]]
    first_row: int = 0
    skips_zeros: bool = False  # no backward starts from a scalar whose factor is 0

    @property
    def scalars(self) -> tuple[str, ...]:
        """The references that the loss is made of."""
        return tuple(dict.fromkeys(chain(*self.terms.values())))

    def seeds(self, loss: Mapping[str, float]) -> dict[str, float]:
        """The gradient of the whole batch's loss with respect to each of the scalars."""
        seeds: dict[str, float] = {}
        for term, factors in self.terms.items():
            for name, factor in factors.items():
                seeds[name] = seeds.get(name, 0.0) + loss[term] * factor
        return {name: seed for name, seed in seeds.items() if seed or not self.skips_zeros}

    def terms_from(self, scalars: Mapping[str, Tensor]) -> dict[str, float]:
        """Its share of each term."""
        return {
            term: sum(scalars[name].item() * by for name, by in factors.items() if by)
            for term, factors in self.terms.items()
        }


class BatchSplitter:
    def __init__(
        self,
        spec: PipelineSpec,
        blueprint: Blueprint,
        own: Mapping[str, OwnLoss] | None = None,
        compute: Compute | None = None,
    ) -> None:
        """`own` is what `own_losses` gives. `compute` gets targets that modules make."""
        self._compute = compute
        self._spec = spec
        self._modules = {module.name: module for module in spec.modules}
        self._built = blueprint.modules
        self._own = own or {}

    def cut(self, batch: Mapping[str, Any], micro_batches: int) -> list[MicroBatch]:
        """As evenly as may be, and into no more parts than there are rows."""
        rows = count_rows(batch) if micro_batches > 1 else 1
        count = min(micro_batches, rows)
        if count == 1:
            return [MicroBatch(dict(batch), 1.0, {term: {term: 1.0} for term in self._spec.loss})]
        sizes = [rows // count + (number < rows % count) for number in range(count)]
        return self.weigh(
            [take_rows(batch, slice(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
        )

    def weigh(self, parts: Sequence[Batch]) -> list[MicroBatch]:
        sizes = list(map(count_rows, parts))
        rows = sum(sizes)
        cut = [
            MicroBatch(part, size / rows, {}, end - size)
            for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True)
        ]
        known = self._with_targets(parts)
        for term in self._spec.loss:
            for reference, factor in self.summands(term):
                shares = self._shares(reference, known, sizes)
                for micro_batch, share in zip(cut, shares, strict=True):
                    factors = micro_batch.terms.setdefault(term, {})
                    factors[reference] = factors.get(reference, 0.0) + factor * share
        return cut

    def summands(self, reference: str, factor: float = 1.0) -> Iterator[tuple[str, float]]:
        """Look through Add and Scale, which may mix a mean with a sum."""
        name, _, key = reference.partition(".")
        if key == "loss" and name in self._own:
            means = self._own[name].means
            yield from ((f"{name}.{mean}", factor / len(means)) for mean in means)
            return
        module = self._modules.get(reference)
        is_sum = module and module.type in LINEAR_IN_LOSSES and not module.reduction
        if not (module and is_sum) or self._spec.inputs.keys() & module.references:
            yield reference, factor
            return
        scale = getattr(self._built[module.name], "factor", 1.0)
        for summand in module.references:
            yield from self.summands(summand, factor * scale)

    def own_loss(self, reference: str) -> OwnLoss | None:
        """If this summand is an hf.Model's own loss."""
        name, _, key = reference.partition(".")
        return self._own[name] if name in self._own and key in self._own[name].means else None

    def why_uncountable(self) -> str | None:
        """Why the parts of a batch cannot be weighed before they have run."""
        for reference, _ in chain.from_iterable(map(self.summands, self._spec.loss)):
            own = self.own_loss(reference)
            label = f"module '{source_of(reference)}' (hf.Model)"
            if own and own.balances:
                return f"{label} balances its experts over the whole batch (output_router_logits)"
            if own and own.is_over_tokens and None in self._counted(reference, own).values():
                return f"{label} averages over a number of tokens that no input shows"
        return None

    def _with_targets(self, parts: Sequence[Batch]) -> Sequence[Batch]:
        """Each part's inputs, and the values that show what its means divide by."""
        needed: list[str | None] = []
        for reference, _ in chain.from_iterable(map(self.summands, self._spec.loss)):
            own, loss = self.own_loss(reference), self._modules.get(source_of(reference))
            if own and own.is_over_tokens:
                needed += self._counted(reference, own).values()
            elif loss and loss.type in AVERAGE_OVER_TARGETS and has_tokens(self._spec, loss):
                needed.append(origin_of_targets(self._spec, loss)[0])
        wanted = tuple(dict.fromkeys(n for n in needed if n and n not in self._spec.inputs))
        if self._compute is None or len(parts) == 1 or not wanted:
            return parts
        try:
            found = self._compute(parts, wanted)
        except ModuleError:
            self._compute([join_rows(parts)], wanted)  # whose error counts rows as the caller does
            raise
        return [part | values for part, values in zip(parts, found, strict=True)]

    def _counted(self, reference: str, own: OwnLoss) -> dict[str, str | None]:
        """By the model's arguments: the references that hold its targets, or show their number."""
        name, _, key = reference.partition(".")
        module, keywords = self._modules[name], [own.means[key]]
        keywords += ["input_ids"] * (own.over == "spans")
        keywords += ["attention_mask"] * bool(own.padding and argument_of(module, "attention_mask"))
        found: dict[str, str | None] = {}
        for keyword in keywords:
            origin = argument_of(module, keyword)
            if len(module.positional_inputs) == 1:  # a dict that stands for keywords
                origin = f"{module.references[0]}.{keyword}"
            while origin in self._modules and self._modules[origin].type in ("Identity", "Cast"):
                origin = self._modules[origin].references[0]
            declared = self._spec.inputs.get(origin or "")
            # Where an answer's span may lie depends on the padding, and so on the cut.
            is_countable = not declared.ragged if declared else own.over != "spans"
            found[keyword] = origin if is_countable else None
        return found

    def reduction_of(self, reference: str) -> str | None:
        if pretrained := self.own_loss(reference):
            is_declared = self._modules[source_of(reference)].reduction
            if pretrained.is_certain or not is_declared:
                return "mean" if pretrained.over else "sum"
        module = self._modules.get(source_of(reference))
        own = getattr(self._built.get(source_of(reference)), "reduction", None)
        reduction = module and (module.reduction or own)
        return {"sum": "sum", "mean": "mean", "batchmean": "mean"}.get(reduction or "")

    def _divisor_of(self, reference: str, batch: Batch, rows: int) -> float:
        """What a mean divides by: the rows, or the weight of the targets that are not ignored."""
        loss, own = self._modules[source_of(reference)], self.own_loss(reference)
        if own is not None:
            given: Batch = {k: batch.get(v or "") for k, v in self._counted(reference, own).items()}
            if all(isinstance(value, Tensor) for value in given.values()):
                targets = own.labels_in(given) if "labels" in given else next(iter(given.values()))
                return int(own.divisor(targets, rows, given.get("input_ids", targets).shape[-1]))
        if loss.type in AVERAGE_OVER_TARGETS:
            targets = batch.get(origin_of_targets(self._spec, loss)[0])
            if targets is not None and not targets.is_floating_point():
                return weight_of_targets(loss, targets)
        return rows

    def _shares(self, reference: str, parts: Sequence[Batch], sizes: list[int]) -> list[float]:
        reduction = self.reduction_of(reference)
        if reduction == "sum":
            return [1.0] * len(parts)
        if reduction is None:
            raise SpecError(
                f"micro-batches need to know how the loss '{reference}' reduces over rows; give "
                "that module `reduction: mean` or `reduction: sum`, or use one micro-batch",
                field=f"modules.{source_of(reference)}.reduction",
            )
        counts = list(map(partial(self._divisor_of, reference), parts, sizes))
        weights = counts if sum(counts) else sizes
        return [weight / sum(weights) for weight in weights]


def dry_results(
    driver: Driver, requests: Requests, parts: Sequence[Batch], wanted: tuple[str, ...]
) -> list[Batch]:
    """A `Compute`, in train mode. Call it within `Supervisor.exclusively`."""
    deadline, runs = driver.supervisor.long_deadline(), []
    for part in parts:
        meta = RunMeta(-1, wanted, randomness=0, is_dry=True)
        runs.append(ForwardRun(requests.caller(wanted), deadline, meta, part))
    with driver.dispatcher.paused(deadline):
        return [driver.start(run, is_exclusive=True).wait() for run in runs]


def own_losses(spec: PipelineSpec, driver: Driver) -> dict[str, OwnLoss]:
    """Of the hf.Models, by name. Only their workers may have the files, so those are asked."""
    if not (spec.loss and any(module.type == "hf.Model" for module in spec.modules)):
        return {}
    return driver.collect(driver.first_replicas, _own_losses_on)


def _own_losses_on(worker: Worker) -> dict[str, OwnLoss]:
    modules = worker.context.weights.modules.items()
    return {name: m.own_loss for name, m in modules if type(m) is Model and m.own_loss}


def weight_of_targets(loss: ModuleSpec, targets: Tensor) -> float:
    ignored, class_weights = loss.args.get("ignore_index"), loss.args.get("weight")
    kept = targets.long()[targets.long() != (-100 if ignored is None else ignored)]
    if class_weights is None:
        return len(kept)
    weights = torch.tensor(class_weights, dtype=torch.float64)
    return weights[kept.clamp(0, len(weights) - 1)].sum().item()  # the loss refuses a bad class
