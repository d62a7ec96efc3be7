"""Repeats a journal's steps, and checks that they come out as they did."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator

from hetero.errors import CheckpointError
from hetero.pipeline.agreement import tolerance_for
from hetero.pipeline.setup import frozen_in
from hetero.pipeline.training.step import Trainer
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline
from hetero.storage.history import Entry
from hetero.worker.state.weights import Weights


def replay(
    entries: Iterable[Entry],
    driver: Driver,
    trainer: Trainer,
    settings: bytes,
    deadline: Callable[[], Deadline],
) -> Iterator[tuple[Entry, float]]:
    """Gives each entry once it is applied, with the time at which it began.

    Rounding that differs, as on other hardware, grows from step to step. So only the first step
    that is not exact is judged: it must differ by no more than rounding.
    """
    spec, is_exact = trainer.spec, True
    tolerance = 10 * tolerance_for(spec, spec.loss, [driver.plan])
    for entry in entries:
        started = time.monotonic()
        cut = trainer.splitter.cut(entry.batch, entry.micro_batches)
        with _as_it_was_trained(entry, driver, frozen_in(spec)):
            gathered = trainer.start(cut, entry.step - 1, settings, deadline())()
        if is_exact and entry.outcome is not None:
            pairs = list(zip(entry.outcome, (gathered.loss, gathered.gradient_norm), strict=True))
            if not all(math.isclose(*each, rel_tol=tolerance, abs_tol=1e-6) for each in pairs):
                (loss, loss_now), (norm, norm_now) = pairs
                raise CheckpointError(
                    f"step {entry.step} had a loss of {loss:.6g} and a grad_norm of {norm:.6g}, "
                    f"but {loss_now:.6g} and {norm_now:.6g} when repeated, so its weights cannot "
                    "be rebuilt; a module depends on something besides its inputs, its weights "
                    "and the global generators, or draws random numbers on another kind of device"
                )
            is_exact = all(then == now for then, now in pairs)
        trainer.commit(gathered)
        yield entry, started


@contextlib.contextmanager
def _as_it_was_trained(entry: Entry, driver: Driver, frozen: set[str]) -> Iterator[None]:
    """The steps of a state folder of version 1 or 2 ran frozen modules in train mode."""
    addresses = driver.workers.addresses if frozen and entry.outcome is None else ()
    driver.call_each(addresses, Weights.freeze, set())
    yield
    driver.call_each(addresses, Weights.freeze, frozen)
