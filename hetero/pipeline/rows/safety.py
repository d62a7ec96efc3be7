"""The verdicts of one pipeline: from its spec where that tells, and else from trials."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from hetero.data.batches import Batch, count_rows, has_rows, join_rows, shape_of, take_rows
from hetero.errors import GpuMemoryError, InputError, ModuleError
from hetero.modules import Blueprint
from hetero.modules.rows.independence import Finding, RowAnalysis
from hetero.modules.rows.notes import note_on_cutting, note_on_joining, notes_from_spec
from hetero.pipeline.rows.samples import Trait, possible_traits, traits_shown, two_parts
from hetero.pipeline.rows.trials import Trials
from hetero.pipeline.state.worker_state import WorkerState
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline

logger = logging.getLogger(__name__)

_MOST_NOTES = 64
_GROWTH = 4  # a trial vouches for batches of up to this many times its rows

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Verdict:
    """For one kind of batch. `mixing` says why its rows must stay as they came."""

    def __init__(
        self,
        wanted: tuple[str, ...],
        is_training: bool,
        finding: Finding,
        version: Callable[[], Hashable],
    ) -> None:
        """A trial vouches for the weights for as long as `version` gives the same."""
        self.wanted = wanted
        self.is_training = is_training
        self.mixing = finding.mixing
        self.is_doubtful = finding.is_doubtful
        self._version = version
        self._tried_version: Hashable = None
        self._tried_rows = 0
        self._untried: set[Trait] | None = None

    def needs_trial(self, batch: Batch, rows: int = 0) -> bool:
        if not self.is_doubtful:
            return False
        if self._tried_version != self._version() or rows > _GROWTH * self._tried_rows:
            return True
        return bool(self._untried and traits_shown(batch, self._untried))

    def untried(self, possible: set[Trait]) -> set[Trait]:
        if self._untried is None or self._tried_version != self._version():
            return possible
        return self._untried

    def record_pass(self, rows: int, untried: set[Trait]) -> None:
        is_afresh = self._tried_version != self._version()
        self._untried = untried
        self._tried_rows = rows if is_afresh else max(rows, self._tried_rows)
        self._tried_version = self._version()


class RowSafety:
    """Any thread may ask. A first question about a shape, and a trial, take their time."""

    def __init__(
        self, blueprint: Blueprint, driver: Driver, workers: WorkerState, trials: Trials
    ) -> None:
        self._blueprint = blueprint
        self._spec = blueprint.spec
        self._driver = driver
        self._workers = workers
        self._trials = trials
        self._notes = dict.fromkeys(notes_from_spec(blueprint), False)  # whether each was logged
        self._analysis = lru_cache(64)(partial(_analyse, blueprint, False))
        self._cutting: dict[Hashable, Verdict] = {}
        losses = [module for module in self._spec.modules if module.reduction]
        self._read_by_losses = {name for loss in losses for name in loss.references}
        named = [module.args.get("ignore_index") for module in self._spec.modules]
        parts = (part for built in blueprint.modules.values() for part in built.modules())
        named += [getattr(part, "ignore_index", None) for part in parts]
        self._ignored = {index for index in named if type(index) is int}

    @property
    def notes(self) -> tuple[str, ...]:
        """A sentence for each case in which rows stay as they came."""
        return tuple(self._notes)

    def of_joining(self, wanted: tuple[str, ...], inputs: Batch) -> Verdict:
        """For requests whose inputs have these shapes after the first axis. Keep it."""
        analysis = self._analysis(_shapes_of(inputs))
        for reference in wanted:
            if mixing := analysis.of([reference]).mixing:
                self.add_note(note_on_joining([reference], mixing))
        return Verdict(wanted, False, analysis.of(wanted), self._version_for_joining)

    def try_joining(self, verdict: Verdict, requests: Sequence[Batch], rows: int = 0) -> None:
        """Settle the verdict for batches like this one. Each request has been answered alone.

        The trial takes about this many `rows`; by default, all. One that runs out of GPU memory
        settles nothing, and raises.
        """
        batch, deadline = join_rows(requests), self._driver.supervisor.long_deadline()

        def compare(first: Batch, second: Batch) -> str | None:
            parts = [first, take_rows(second, slice(1)), second]
            return self._trials.of_joining(parts, verdict.wanted, deadline)

        trial = partial(self._try, verdict, batch, 1, rows or count_rows(batch), compare, deadline)
        try:
            self._driver.supervisor.exclusively(trial, deadline)
        except GpuMemoryError:
            raise
        except ModuleError as error:
            verdict.mixing = f"on other sets of the same rows, {error}"
        if verdict.mixing:
            self.add_note(note_on_joining(verdict.wanted, verdict.mixing))

    def why_not_cut(self, batch: Batch, micro_batches: int, deadline: Deadline) -> str | None:
        """A note, if a training step must take its batch whole, though asked for micro-batches."""
        assert self._spec.optimizer is not None
        try:
            rows = count_rows(batch)
        except InputError as uneven:
            note = self._why_not_cut_uneven(batch, uneven)
            return note if micro_batches > 1 else None
        if min(micro_batches, rows) <= 1 or self._spec.optimizer.allow_inexact_micro_batches:
            return None
        return self._why_inexact(batch, -(-rows // micro_batches), deadline)

    @contextlib.contextmanager
    def explaining(self, batch: Batch, why_whole: str | None) -> Iterator[None]:
        """Around a training step: tells what `why_not_cut` found, in its error or in the notes."""
        try:
            yield
        except ModuleError as error:
            try:
                count_rows(batch)
            except InputError as uneven:
                if not self._of_cutting(batch).mixing:
                    raise InputError(f"{uneven} ({error})", uneven.field) from error
            if why_whole is not None:  # it may have needed more memory so
                raise error.reworded(f"{error} ({why_whole})") from None
            raise
        if why_whole is not None:
            self.add_note(why_whole)

    def add_note(self, note: str) -> None:
        if not self._notes.get(note) and (note in self._notes or len(self._notes) < _MOST_NOTES):
            self._notes = self._notes | {note: True}
            logger.warning("pipeline '%s': %s", self._spec.name, note)

    def _of_cutting(self, batch: Batch) -> Verdict:
        """By the inputs' ranks, since their other sizes may change with every step."""
        key = tuple((name, len(shape)) for name, shape in _shapes_of(batch))
        if key not in self._cutting:
            terms = tuple(self._spec.loss)
            finding = _analyse(self._blueprint, True, _shapes_of(batch)).of(terms)
            self._cutting[key] = Verdict(terms, True, finding, lambda: self._workers.loads)
        return self._cutting[key]

    def _why_not_cut_uneven(self, batch: Batch, uneven: InputError) -> str:
        """Inputs of unequal lengths are wrong only where each first axis is known to hold rows."""
        verdict = self._of_cutting(batch)
        longest = max(len(value) for value in batch.values() if has_rows(value))
        if not longest or not (verdict.mixing or verdict.is_doubtful):
            raise uneven
        return note_on_cutting(verdict.mixing or "the inputs' first axes have different lengths")

    def _why_inexact(self, batch: Batch, size: int, deadline: Deadline) -> str | None:
        """A trial takes about one micro-batch's rows, since more may not fit the memory."""
        verdict = self._of_cutting(batch)

        def compare(first: Batch, second: Batch) -> str | None:
            return self._trials.of_cutting([first, second], deadline)

        def trial() -> str | None:
            try:
                self._try(verdict, batch, min(size, 2), size, compare, deadline)
            except ModuleError as error:  # perhaps this batch is at fault, so the next is tried too
                return f"a step took its batch whole, since on a part of its rows {error}"
            return None

        needs_trial = not verdict.mixing and verdict.needs_trial(batch)
        note = self._driver.supervisor.exclusively(trial, deadline) if needs_trial else None
        return note_on_cutting(verdict.mixing) if verdict.mixing else note

    def _version_for_joining(self) -> Hashable:
        """Training can bring out a mixing that the first weights hide, as a gate at zero does."""
        return self._workers.loads, self._workers.step.bit_length()

    def _try(
        self,
        verdict: Verdict,
        batch: Batch,
        least: int,
        total: int,
        compare: Callable[[Batch, Batch], str | None],
        deadline: Deadline,
    ) -> None:
        """Within `exclusively`. `least` and `total` are numbers of rows, as for `two_parts`."""
        untried = verdict.untried(possible_traits(batch, self._read_by_losses, self._ignored))
        shown = traits_shown(batch, untried)
        first, second = two_parts(batch, shown, least, total)
        with self._driver.dispatcher.paused(deadline):
            first = self._trials.variant_of(first, verdict.wanted, verdict.is_training, deadline)
            verdict.mixing = verdict.mixing or compare(first, second)
        if verdict.mixing is None:
            tried = traits_shown(join_rows([first, second]), untried)
            verdict.record_pass(total, untried - shown.keys() - tried.keys())


def _analyse(blueprint: Blueprint, is_training: bool, shapes: Shapes) -> RowAnalysis:
    return RowAnalysis(blueprint.spec, blueprint.modules, dict(shapes), is_training)


def _shapes_of(inputs: Mapping[str, Any]) -> Shapes:
    """With 1 for the number of rows."""
    return tuple(
        (name, (1, *shape_of(value)[1:]) if has_rows(value) else ())
        for name, value in inputs.items()
    )
