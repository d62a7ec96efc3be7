"""Trials: a few dry runs of the same rows, joined and apart, whose results must agree."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import ragged, tensors_in
from hetero.data.batches import Batch, count_rows, join_rows, split_rows
from hetero.errors import ModuleError, UserError
from hetero.modules.hf.padding import TOKENIZERS
from hetero.pipeline.agreement import agree, tolerance_for
from hetero.pipeline.requests import Requests
from hetero.pipeline.rows.micro_batches import BatchSplitter, MicroBatch
from hetero.pipeline.rows.samples import altered
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline, ForwardRun
from hetero.scheduler.shards import whole_name
from hetero.spec import source_of
from hetero.transport.messages import RunMeta
from hetero.worker.state.weights import Weights, Write


class Trials:
    """Call its methods while other runs are paused. Each says what differs, or None."""

    def __init__(self, driver: Driver, requests: Requests, splitter: BatchSplitter) -> None:
        self._spec = requests.spec
        self._driver = driver
        self._splitter = splitter
        self._caller_for = requests.caller
        self._modules = {module.name: module for module in self._spec.modules}
        self._may_have_cached = False

    def variant_of(
        self, part: Batch, wanted: tuple[str, ...], is_training: bool, deadline: Deadline
    ) -> Batch:
        """These rows altered, unless a module refuses them so."""
        variant = altered(part)
        try:
            self._run(variant, wanted, is_training, deadline)
        except ModuleError:
            return part
        return variant

    def of_joining(
        self, parts: list[Batch], wanted: tuple[str, ...], deadline: Deadline
    ) -> str | None:
        alone = [self._run(part, wanted, False, deadline) for part in parts]
        for step in (1, -1):  # a row may affect only those after it
            ordered = parts[::step]
            joined = self._run(join_rows(ordered), wanted, False, deadline)
            for reference in wanted:
                shares = split_rows({reference: joined[reference]}, list(map(count_rows, ordered)))
                if shares is None:
                    return f"'{reference}' does not have one row for each row of the inputs"
                for share, own in zip(shares, alone[::step], strict=True):
                    if not self._agree(share[reference], own[reference], reference):
                        origin = self._origin(reference, ordered, False, deadline)
                        return f"'{reference}' changes when other rows are joined to it, {origin}"
        return None

    def of_cutting(self, parts: list[Batch], deadline: Deadline) -> str | None:
        """The parts' gradients are taken off the whole's, in the workers, and nothing may stay."""
        if cause := self._splitter.why_uncountable():
            return cause
        (whole,), cut = self._splitter.weigh([join_rows(parts)]), self._splitter.weigh(parts)
        workers = self._driver.first_replicas
        self._driver.call_each(workers, Weights.drop_gradients)
        self._driver.collect(workers, Weights.take_writes)
        try:
            expected = self._train_on(whole, +1, deadline)
            norms = self._driver.collect(workers, Weights.gradient_norms)
            found = [self._train_on(part, -1, deadline) for part in cut]
            rest = self._driver.collect(workers, Weights.gradient_norms)
            written = self._driver.collect(workers, Weights.take_writes)
        finally:
            self._driver.call_each(workers, Weights.drop_gradients)
        total = math.hypot(*norms.values())
        if not all(map(math.isfinite, [total, *expected.values()])):
            raise ModuleError("the loss or a gradient is not finite")
        tolerance = self._tolerance(self._spec.loss)
        for term, value in expected.items():
            values = [terms[term] for terms in found]
            if not abs(value - sum(values)) <= tolerance * (1e-3 + sum(map(abs, values))):
                origin = self._origin(term, parts, True, deadline)
                return f"the loss '{term}' is not the sum of its parts' shares, {origin}"
        for name, norm in rest.items():
            if not norm <= tolerance * (10 * norms.get(name, 0.0) + total / 10):
                return f"the gradient of '{name}' in {self._label(name)} depends on the cut"
        return self._of_writes(written)

    def _of_writes(self, written: dict[str, Write]) -> str | None:
        has_replicas = any(len(replicas) > 1 for replicas in self._driver.replicas)
        for name, kind in sorted(written.items(), key=lambda item: item[1] == "attribute"):
            if kind == "attribute" and not self._may_have_cached:
                self._may_have_cached = True  # a cache is full after one step, and then stays
                raise ModuleError(f"the forward of {self._label(name)} changed '{name}'")
            if kind != "rescaling" or has_replicas:
                return f"the forward of {self._label(name)} would update '{name}' for each part"
        return None

    def _train_on(self, part: MicroBatch, sign: int, deadline: Deadline) -> dict[str, float]:
        seeds = {name: sign * by for name, by in part.seeds(self._spec.loss).items()}
        return part.terms_from(
            self._run(part.inputs, tuple(seeds), True, deadline, seeds, part.share)
        )

    def _run(
        self,
        inputs: Batch,
        wanted: tuple[str, ...],
        is_training: bool,
        deadline: Deadline,
        seeds: dict[str, float] | None = None,
        share: float = 1.0,
    ) -> dict[str, Any]:
        meta = RunMeta(-1, wanted, differentiable=seeds is not None, seeds=seeds, share=share)
        meta.randomness, meta.is_dry = 0 if is_training else None, True
        run = ForwardRun(self._caller_for(wanted), deadline, meta, inputs)
        return self._driver.start(run, is_exclusive=True).wait()

    def _origin(
        self, reference: str, parts: list[Batch], is_training: bool, deadline: Deadline
    ) -> str:
        """Follows a difference upstream, to a module whose inputs do not have it."""
        module = self._modules[source_of(reference)]
        while earlier := tuple(
            {name: None for name in module.references if self._is_computed(name)}
        ):
            try:
                joined = self._run(join_rows(parts), earlier, is_training, deadline)
                alone = [self._run(part, earlier, is_training, deadline) for part in parts]
            except UserError:  # such as a value that cannot be sent
                break
            differing = [
                name
                for name in earlier
                if not self._is_joined_from(joined[name], [own[name] for own in alone], name)
            ]
            if not differing:
                break
            module = self._modules[source_of(differing[0])]
        pads = ", which pads each text to the longest" if module.type in TOKENIZERS else ""
        return f"from {self._label(module.name)} on{pads}"

    def _is_joined_from(self, joined: Any, alone: Sequence[Any], reference: str) -> bool:
        """Along whichever axis holds the rows by now, or else a constant."""
        parts = [list(tensors_in(result)) for result in (joined, *alone)]
        if len(set(map(len, parts))) > 1:
            return False
        for whole, *pieces in zip(*parts, strict=True):
            candidates = [*pieces[:1], *_concatenations(pieces, whole)]
            if not any(self._agree(whole, candidate, reference) for candidate in candidates):
                return False
        return True

    def _agree(self, one: Any, other: Any, reference: str) -> bool:
        return agree(one, other, self._tolerance([reference]))

    def _tolerance(self, references: Iterable[str]) -> float:
        return tolerance_for(self._spec, references)  # a dry run multiplies float32 exactly

    def _is_computed(self, reference: str) -> bool:
        return source_of(reference) in self._modules

    def _label(self, name: str) -> str:
        module = self._modules[whole_name(source_of(name))]
        return f"module '{module.name}' ({module.type})"


def _concatenations(pieces: list[Tensor], whole: Tensor) -> list[Tensor | None]:
    if whole.is_nested:
        return [ragged.join(pieces)]
    return [_concatenated(pieces, axis) for axis in range(whole.ndim)]


def _concatenated(pieces: list[Tensor], axis: int) -> Tensor | None:
    around = {(piece.ndim, piece.shape[:axis], piece.shape[axis + 1 :]) for piece in pieces}
    return torch.cat(pieces, axis) if len(around) == 1 and axis < pieces[0].ndim else None
