"""Inference that keeps no graph. If a GPU runs out of memory, it is repeated in smaller parts."""

import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from msgspec import msgpack

from hetero.data.batches import Batch, count_rows, join_results, take_rows
from hetero.errors import GpuMemoryError, HeteroError, InputError
from hetero.pipeline.requests import Requests
from hetero.pipeline.rows import RowSafety
from hetero.pipeline.running.streaming import Stream, copied, inputs_in
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline, ForwardRun
from hetero.spec import ModuleSpec
from hetero.transport.messages import RunMeta

logger = logging.getLogger(__name__)


class Extras(NamedTuple):
    """What a standard route adds to a run. Requests are merged only if theirs are equal.

    `references` come back beside the outputs. They are never shown to a client, so they may be
    padded to the rest of their batch. `keywords` go to modules, which must apply them row by row.
    """

    references: tuple[str, ...] = ()
    keywords: bytes = b""

    @classmethod
    def of(cls, references: Iterable[str], keywords: Mapping[str, Mapping[str, Any]]) -> "Extras":
        """`keywords` has plain values, by the module's name and then their own."""
        return cls(tuple(references), msgpack.encode(keywords) if keywords else b"")


NO_EXTRAS = Extras()


class Inference:
    """It takes inputs that have been checked, as by `Requests.inputs_for`."""

    def __init__(self, driver: Driver, requests: Requests, rows: RowSafety) -> None:
        self._spec = requests.spec
        self._driver = driver
        self._requests = requests
        self._rows = rows
        self._timeout = driver.workers.options.timeout
        self._has_warned = False

    def run_for(
        self, inputs: Batch, wanted: tuple[str, ...], deadline: Deadline, extras: Extras = NO_EXTRAS
    ) -> ForwardRun:
        run = self._new_run(inputs, wanted, deadline, extras)
        run.is_retried = True
        run.in_parts = partial(self._run_in_parts, inputs, wanted, deadline, extras)
        return run

    def submit(
        self, inputs: Batch, wanted: tuple[str, ...], timeout: float | None = None
    ) -> Future[Batch]:
        deadline = Deadline(self._timeout if timeout is None else timeout)
        return self._driver.submit(self.run_for(inputs, wanted, deadline))

    def stream(
        self, batches: Iterable[Any], wanted: tuple[str, ...]
    ) -> Generator[tuple[Batch, Future[Batch]], None, None]:
        """This alone takes a user's batches as they come, and checks them."""
        spec = self._spec
        needed = [name for name in spec.inputs if name in spec.needed(wanted)]
        most_running = 2 * len(self._driver.workers.addresses) + 2
        timeout = most_running * self._timeout  # a batch may have to wait for all the others

        def prepare(item: Any) -> Batch:
            return copied(self._requests.inputs_for(wanted, inputs_in(item, spec, needed)))

        submit = partial(self.submit, wanted=wanted, timeout=timeout)
        return Stream(prepare, submit, most_running).results(batches)

    def _new_run(
        self, inputs: Batch, wanted: tuple[str, ...], deadline: Deadline, extras: Extras
    ) -> ForwardRun:
        if extras.references:
            wanted = tuple(dict.fromkeys(wanted + extras.references))
        meta = RunMeta(-1, wanted, keywords=extras.keywords)
        return ForwardRun(self._requests.caller(wanted), deadline, meta, inputs)

    def _run_in_parts(
        self,
        inputs: Batch,
        wanted: tuple[str, ...],
        deadline: Deadline,
        extras: Extras,
        shortage: HeteroError,
    ) -> Batch:
        """In halves, then quarters, and so on, if that gives the same answer."""
        size = rows = divisible_rows(inputs)
        if rows > 1 and (own := self._spec.unbatched_class(wanted)):
            raise out_of_memory(shortage, rows, own, "add `batching` to the spec")
        verdict = self._rows.of_joining(wanted, inputs) if rows > 1 else None
        while verdict is not None and size > 1 and not verdict.mixing:
            size = -(-size // 2)
            parts = [take_rows(inputs, slice(at, at + size)) for at in range(0, rows, size)]
            run_all = partial(self._run_alone, parts, wanted, deadline, extras)
            try:
                answers = self._driver.supervisor.exclusively(run_all, deadline)
                if verdict.needs_trial(inputs):
                    self._rows.try_joining(verdict, parts, max(size // 2, 2))
            except GpuMemoryError as error:
                shortage = error.again()
                continue
            if not verdict.mixing and (joined := _joined(answers)) is not None:
                self._warn(rows, size)
                return joined
            break
        raise out_of_memory(shortage, rows)

    def _run_alone(
        self, parts: Sequence[Batch], wanted: tuple[str, ...], deadline: Deadline, extras: Extras
    ) -> list[Batch]:
        """So all parts see the same weights, and have the memory to themselves."""
        with self._driver.dispatcher.paused(deadline):
            runs = [self._new_run(part, wanted, deadline, extras) for part in parts]
            return [self._driver.start(run, is_exclusive=True).wait() for run in runs]

    def _warn(self, rows: int, size: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "pipeline '%s': a GPU ran out of memory on %d rows, so they ran %d at a time",
                *(self._spec.name, rows, size),
            )


def divisible_rows(batch: Batch) -> int:
    """1 for a batch that cannot be cut."""
    try:
        return count_rows(batch)
    except InputError:
        return 1


def out_of_memory(
    shortage: HeteroError, rows: int, unbatched: ModuleSpec | None = None, fix: str = ""
) -> GpuMemoryError:
    """A user's `unbatched` class gets parts of a batch only once the user has applied the `fix`."""
    message = f"on a batch of {rows:,} row(s), {shortage}"
    if unbatched is not None:
        message += f" (or, if module '{unbatched.name}' treats each row by itself, {fix})"
    return GpuMemoryError(message, shortage.field)


def _joined(answers: Sequence[Batch]) -> Batch | None:
    """None if the parts differ in more than their number of rows."""
    try:
        return join_results(answers)
    except ValueError:
        return None
