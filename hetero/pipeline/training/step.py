"""One training step, from its batch to its entry in the journal; and the same step, repeated."""

import math
import time
import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from hetero.data.batches import Batch
from hetero.errors import (
    CheckpointError,
    ClusterError,
    GpuMemoryError,
    HeteroError,
    ModuleError,
    UserError,
)
from hetero.pipeline.agreement import tolerance_for
from hetero.pipeline.requests import Requests
from hetero.pipeline.rows import RowSafety
from hetero.pipeline.rows.micro_batches import BatchSplitter, MicroBatch
from hetero.pipeline.running.inference import divisible_rows, out_of_memory
from hetero.pipeline.setup import frozen_in
from hetero.pipeline.state.manager import StateManager
from hetero.pipeline.training.step_run import StepRun, measuring_workers
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline
from hetero.runtime.waiting import Waiter
from hetero.scheduler.shards import whole_name
from hetero.spec import source_of
from hetero.storage.history import Entry, Receipt, digest_of_request
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights
from hetero.worker.threads.choosing import stop_idle_threads
from hetero.worker.torch_settings import current_settings
from hetero.worker.training.step import TrainingStep


def randomness(*numbers: int) -> int:
    """A seed that depends on these numbers alone, so that a replayed step repeats its dropout."""
    return zlib.crc32(repr(numbers).encode())


class _Request(NamedTuple):
    batch: Batch
    key: str | None  # for idempotency
    digest: str  # of all that a second request with that key must repeat
    settings: bytes  # torch's, as the caller has them
    deadline: Deadline


class Trainer:
    def __init__(
        self,
        driver: Driver,
        requests: Requests,
        splitter: BatchSplitter,
        state: StateManager,
        rows: RowSafety,
    ) -> None:
        self._driver = driver
        self._requests = requests
        self._splitter = splitter
        self._rows = rows
        self._workers, self._snapshots = state.workers, state.snapshots
        self._spec, self._replicas = state.workers.spec, state.workers.replicas
        self._measuring = cache(partial(measuring_workers, self._spec, driver.plan))
        self._idle_steps = 0  # at the start of training, with no gradient to apply

    def train_step(
        self, batch: Batch, micro_batches: int, key: str | None, deadline: Deadline
    ) -> dict[str, Any]:
        """Decide how to cut the batch, wait for the weights, and take the step."""
        digest = "" if key is None else digest_of_request(batch, micro_batches)
        request = _Request(self._requests.dated(batch), key, digest, current_settings(), deadline)
        why_whole = self._rows.why_not_cut(batch, micro_batches, deadline)
        step = partial(self._step, request, 1 if why_whole else micro_batches, why_whole)
        try:
            with self._rows.explaining(batch, why_whole):
                return self._driver.supervisor.exclusively(step, deadline)
        except GpuMemoryError as error:
            if error.field == "optimizer":  # its state is as large for any batch
                raise
            shortage = error.again()  # without the traceback, which holds tensors
        return self._step_in_smaller_parts(request, micro_batches, shortage)

    def _step(self, request: _Request, micro_batches: int, note: str | None) -> dict[str, Any]:
        """Whole or not at all. If a worker is lost, the supervisor calls it again."""
        batch, key, digest, settings, deadline = request
        history = self._snapshots.history
        if key is not None and (earlier := history.receipt(key)) is not None:
            return earlier.result_for(digest)
        cut = self._splitter.cut(batch, micro_batches)
        self._snapshots.before_step(settings)
        if self._driver.dispatcher.are_firsts_ahead:
            self._replicas.share_buffers()
        step, started, is_updating = self._workers.step + 1, time.monotonic(), False
        with self._driver.dispatcher.paused(deadline):
            try:
                run, running = self._start_forward_and_backward(cut, settings, deadline)
                try:
                    stored = history.store(batch)  # while the workers compute
                finally:
                    terms = running.wait()  # a step can only be taken back once it has ended
                loss, norm = self._sum_and_check_gradients(run, terms)
                self._check_weights_can_move(norm)

                result = {"loss": loss, "step": step, "terms": terms, "grad_norm": norm}
                if scale := self._workers.loss_scale:
                    result |= {"loss_scale": scale.factor, "skipped": math.isinf(norm)}
                is_updating = True
                self._update(run, norm)

                result |= {"note": note} if note else {}
                receipt = None if key is None else Receipt(key, digest, dict(result))
                history.append(Entry(step, stored, micro_batches, receipt, (loss, norm)))
                self._snapshots.count_step(batch, started)
            except BaseException as error:
                is_refusal = isinstance(error, UserError | ClusterError)
                self._take_back(is_refusal and not is_updating)
                raise
        return result

    @property
    def _loss_factor(self) -> float:
        return scale.factor if (scale := self._workers.loss_scale) else 1.0

    def _start_forward_and_backward(
        self, cut: list[MicroBatch], settings: bytes, deadline: Deadline
    ) -> tuple[StepRun, Waiter[dict[str, float]]]:
        """All micro-batches go at once, and the stages pace them."""
        spec, step = self._spec, self._workers.step
        seeds = [randomness(spec.seed, step, number) for number in range(len(cut))]
        caller, plan = self._requests.caller(cut[0].scalars), self._driver.plan
        scale, measuring = self._loss_factor, self._measuring(cut[0].scalars)
        run = StepRun(
            caller, deadline, plan, spec.loss, cut, step, seeds, settings, scale, measuring
        )
        running = self._driver.start(run, is_exclusive=True)
        if self._driver.workers.is_near:
            stop_idle_threads()  # after this process's own operators they would spin for 20 ms
        return run, running

    def _sum_and_check_gradients(
        self, run: StepRun, terms: dict[str, float]
    ) -> tuple[float, float]:
        """The loss, and the gradients' norm: infinite only if the loss's scale was too high."""
        driver, trainable, step = self._driver, self._replicas.trainable, self._workers.step
        loss = sum(weight * terms[term] for term, weight in self._spec.loss.items())
        if not math.isfinite(loss):
            culprit = next((term for term in terms if not math.isfinite(terms[term])), "loss")
            raise ModuleError(
                f"the loss is not finite ('{culprit}' is {terms.get(culprit, loss)}), so no weight "
                "was changed; check the batch and the learning rate",
                field=f"loss.{culprit}",
            )
        squares = run.squares
        if not squares:
            replicas = chain(*trainable.replicated)  # some may have had no rows
            driver.call_each(replicas, TrainingStep.begin, run.id, step)
            self._replicas.sum_gradients()
            measured = driver.call_each(trainable.all, TrainingStep.measure, run.id, step)
            squares = dict(zip(trainable.all, measured, strict=True))
        driver.workers.transport.meter.note("gradients", run.started, run=run.id)
        for address in (address for address in squares if not math.isfinite(squares[address])):
            if (scale := self._workers.loss_scale) and scale.can_shrink:
                return loss, math.inf
            raise ModuleError(
                f"a gradient on worker '{address}' is not finite, so no weight was changed; "
                "check the batch and the learning rate"
            )
        return loss, math.sqrt(sum(squares.values())) / self._loss_factor

    def _gradient_scale(self, norm: float) -> float:
        """It undoes the loss's scale, and clips as torch does."""
        limit = self._spec.optimizer and self._spec.optimizer.clip_norm
        return (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / self._loss_factor

    def _check_weights_can_move(self, norm: float) -> None:
        """Only at the first update: later ones may vanish as training converges or slows down."""
        if self._workers.step > self._idle_steps:
            return
        if norm in (0, math.inf):
            self._idle_steps = self._workers.step + 1
            return
        firsts, scale = self._replicas.trainable.firsts, self._gradient_scale(norm)
        shares = self._driver.call_each(firsts, TrainingStep.stuck_weights, scale)
        stuck = [weight for share in shares for weight in (share or {}).items()]
        if stuck and None not in shares:
            module, dtype = whole_name(source_of(stuck[0][0])), stuck[0][1]
            raise ModuleError(
                f"every update would be rounded away, as the weights of module '{module}' are in "
                f"{dtype}, so nothing was changed; use dtype: float32 with autocast: {dtype}, "
                "which keeps the weights exact and computes as fast",
                field=f"modules.{module}.dtype",
            )

    def _update(self, run: StepRun, norm: float) -> None:
        started, workers, has_overflowed = time.perf_counter(), self._workers, math.isinf(norm)
        scale = None if has_overflowed else self._gradient_scale(norm)
        self._replicas.share_written_weights()
        everyone = self._replicas.stateful.all
        self._driver.call_each(everyone, TrainingStep.commit, run.id, workers.step, scale)
        self._replicas.share_buffers()
        if workers.loss_scale:
            workers.loss_scale = workers.loss_scale.after_step(has_overflowed)
        self._driver.workers.transport.meter.note("update", started)

    def _take_back(self, is_refusal: bool) -> None:
        """The workers can mostly drop a step that was refused. All else needs the history."""
        assert self._spec.optimizer is not None
        driver, replicas, is_clean = self._driver, self._replicas, False
        has_updated = self._spec.optimizer.update_during_backward
        try:
            if is_refusal and not (has_updated or driver.workers.lost):
                abandoned = driver.call_each(replicas.stateful.all, TrainingStep.abandon)
                changed = driver.call_each(replicas.with_own_code.all, ModuleState.has_changed)
                is_clean = all(abandoned) and not any(changed)
        finally:
            if not is_clean:
                driver.supervisor.undo()

    def _step_in_smaller_parts(
        self, request: _Request, count: int, shortage: HeteroError
    ) -> dict[str, Any]:
        """A GPU had no room for `count` micro-batches, so try twice as many, and so on."""
        batch, deadline, rows = request.batch, request.deadline, divisible_rows(request.batch)
        if count == 1 and rows > 1 and (own := self._spec.unbatched_class(self._spec.loss)):
            raise out_of_memory(shortage, rows, own, "ask for micro-batches")
        while count < rows:
            count = min(2 * count, rows)
            note = f"the GPU ran out of memory, so the step took {count} micro-batches"
            if why_whole := self._rows.why_not_cut(batch, count, deadline):
                self._rows.add_note(why_whole)
                continue
            step = partial(self._step, request, count, note)
            try:
                return self._driver.supervisor.exclusively(step, deadline)
            except GpuMemoryError as error:
                shortage = error.again()
        raise out_of_memory(shortage, rows)

    def replay(self, entries: Iterable[Entry]) -> None:
        """Repeat a journal's steps, and check that they come out as they did.

        Rounding that differs, as on other hardware, grows from step to step. So only the first step
        that is not exact is judged: it must differ by no more than rounding.
        """
        driver, settings, frozen = self._driver, self._snapshots.settings, frozen_in(self._spec)
        tolerance = 10 * tolerance_for(self._spec, self._spec.loss, [driver.plan])
        is_exact = True
        for entry in entries:
            started, deadline = time.monotonic(), driver.supervisor.long_deadline()
            # The steps of a state folder of version 1 or 2 ran frozen modules in train mode, and no
            # backward from a factor of 0.
            thawed = driver.workers.addresses if frozen and entry.outcome is None else ()
            driver.call_each(thawed, Weights.freeze, set())
            cut = self._splitter.cut(entry.batch, entry.micro_batches)
            cut = [replace(part, skips_zeros=entry.outcome is None) for part in cut]
            run, running = self._start_forward_and_backward(cut, settings, deadline)
            loss, norm = self._sum_and_check_gradients(run, running.wait())
            driver.call_each(thawed, Weights.freeze, frozen)
            if is_exact and entry.outcome is not None:
                _check_repeated(entry.step, entry.outcome, (loss, norm), tolerance)
                is_exact = entry.outcome == (loss, norm)
            self._update(run, norm)
            self._snapshots.count_step(entry.batch, started)


def _check_repeated(
    step: int, then: tuple[float, float], now: tuple[float, float], tolerance: float
) -> None:
    if not all(map(partial(math.isclose, rel_tol=tolerance, abs_tol=1e-6), then, now)):
        raise CheckpointError(
            f"step {step} had a loss of {then[0]:.6g} and a grad_norm of {then[1]:.6g}, but "
            f"{now[0]:.6g} and {now[1]:.6g} when repeated, so its weights cannot be rebuilt; a "
            "module depends on something besides its inputs, its weights and the global "
            "generators, or draws random numbers on another kind of device"
        )
