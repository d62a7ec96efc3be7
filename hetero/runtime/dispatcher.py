"""Decides when each run starts and on which replicas, and ends it: answered, failed or late."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from hetero.errors import GpuMemoryError, HeteroError, ModuleError, WorkerLostError
from hetero.runtime.runs import BackwardRun, Deadline, Ending, ForwardRun, Outgoing, Route, Run
from hetero.runtime.worker_group import WorkerGroup
from hetero.scheduler import Plan
from hetero.transport.messages import Backward, Failure, Forward, Pieces, id_of
from hetero.transport.transport import Message
from hetero.worker.stages.wiring import Addresses
from hetero.worker.worker import Worker

# The window: it bounds every queue and buffer downstream, so no link ever has to block.
MOST_RUNS = 64
MOST_BYTES = 256 << 20


class Dispatcher:
    def __init__(self, workers: WorkerGroup, plan: Plan) -> None:
        self.losses = 0
        self.was_last_loss_shared = False  # if so, whoever paused it may be innocent of it
        self.answered = 0
        self.blamed = 0  # losses that a run or a call is known to have caused
        self.workers = workers
        self.at_each_tick: list[Callable[[], None]] = []  # none of them may block
        self.are_firsts_ahead = False  # of the other replicas, in their buffers and attributes
        self._addresses = Addresses(plan)
        self._replica_counts = [len(worker.replicas) for worker in plan.workers]
        self._is_replicated = max(self._replica_counts) > 1
        self._waiting: deque[Run] = deque()
        self._running: dict[int, Run] = {}
        # Runs that ended early, and count against the window until their workers have let go.
        self._draining: dict[Run, set[str]] = {}
        self._bytes_running = 0
        self._suspect_running = False
        self._pauses = 0
        self._refusal: HeteroError | None = None
        self._lock = threading.RLock()
        self._idle = threading.Condition(self._lock)

    def submit(self, run: Run, on_end: Ending) -> None:
        """Start the run as soon as the window, a pause and the runs before it allow.

        `on_end` is called once, on any thread, unless the run is withdrawn first.
        """
        run.on_end, run.deadline.compile_time = on_end, self.workers.compile_time
        with self._lock:
            self._check_open()
            if isinstance(run, BackwardRun) and run.losses_before != self.losses:
                raise WorkerLostError(
                    "a worker was lost with this forward's activations; run the forward again"
                )
            is_busy = self._running or self._draining or self._waiting or self.workers.releases
            if is_busy or self._pauses or run.deadline.has_passed:
                self._waiting.append(run)
                messages = None
            else:
                messages = self._begin(run)
        if messages is None:
            self._advance()
        else:
            self._send(run, messages)

    def submit_now(self, run: Run, on_end: Ending) -> None:
        """For whoever has paused it."""
        run.on_end, run.is_exclusive = on_end, True
        run.deadline.compile_time = self.workers.compile_time
        with self._lock:
            self._check_workers()
            messages = self._begin(run)
        self._send(run, messages)

    def withdraw(self, run: Run) -> None:
        """Free all that the run holds, whether or not it has ended."""
        if not self._fail(run, None) and run.id >= 0:
            self.workers.release_later(run.id)

    @property
    def count(self) -> int:
        """The runs that have not ended."""
        return len(self._running) + len(self._waiting)

    def pause(self) -> None:
        with self._lock:
            self._pauses += 1

    def resume(self) -> None:
        with self._lock:
            self._pauses -= 1
        self._advance()

    @contextlib.contextmanager
    def paused(self, deadline: Deadline) -> Iterator[None]:
        """No other run is under way inside this, so each sees the weights before it, or after."""
        deadline.compile_time = self.workers.compile_time
        self.pause()
        try:
            with self._lock:
                if not deadline.wait_for(self._idle, lambda: not self._running):
                    raise deadline.missed("waiting for earlier requests")
                self._check_workers()
            yield
        finally:
            self.resume()

    def on_message(self, message: Message) -> None:
        header, payload = message
        if isinstance(header, Failure):
            run = self._running.get(header.id)
            if run is not None:
                self._fail(run, header.error())
        elif isinstance(header, (Forward, Backward, Pieces)):
            with self._lock:
                run = self._running.get(id_of(header))
                if run is None or not run.accept(header, payload):
                    return
                self._remove(run)
                self.answered += 1
            if self._waiting or self.workers.releases:
                self._advance()
            self._settle(run)

    def on_loss(self, error: WorkerLostError, culprit: Failure | None) -> bool:
        """Call it under a pause. Returns whether some caller was told of the loss.

        Runs that may be retried wait as suspects, and then go one at a time. So if one of them
        kills the worker again it is known which, and it fails alone. With a `culprit` that is known
        already, and every other forward is simply repeated.
        """
        told: list[tuple[Run, HeteroError]] = []
        with self._lock:
            self.losses += 1
            self.blamed += culprit is not None
            under_way = [*self._running.values(), *self._draining]
            self.was_last_loss_shared = not all(run.is_exclusive for run in under_way)
            backwards = [run for run in self._waiting if isinstance(run, BackwardRun)]
            for run in reversed([*self._running.values(), *backwards]):
                self._remove(run)
                self.workers.release_later(run.id)
                if culprit is not None and culprit.id == run.id:
                    told.append((run, culprit.error()))
                elif culprit is not None and isinstance(run, ForwardRun) and not run.is_exclusive:
                    self._waiting.appendleft(run)
                elif not run.is_retried:
                    told.append((run, being_replaced(error)))
                elif run.is_suspect:
                    self.blamed += 1
                    told.append((run, killed_twice(error)))
                else:
                    run.is_suspect = True
                    self._waiting.appendleft(run)
        for run, cause in told:
            self._settle(run, cause)
        return bool(told)

    def on_tick(self) -> None:
        for callback in self.at_each_tick:
            callback()
        with self._lock:
            late = [(run, "the workers computed") for run in self._running.values()]
            late += [(run, "waiting for the workers") for run in self._waiting]
        for run, doing in late:
            if run.deadline.has_passed:
                self._fail(run, run.deadline.missed(doing))

    def refuse(self, error: HeteroError) -> None:
        """Fail every run, now and from now on."""
        with self._lock:
            self._refusal = error
            runs = [*self._waiting, *self._running.values()]
        for run in runs:
            self._fail(run, error.again())

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise self._refusal.again()

    def _check_workers(self) -> None:
        self._check_open()
        self.workers.check_none_is_lost()

    def _advance(self) -> None:
        self.workers.send_releases()
        while self._waiting:
            with self._lock:
                if not (self._waiting and self._has_room_for(self._waiting[0])):
                    return
                run = self._waiting.popleft()
                messages = None if run.deadline.has_passed else self._begin(run)
            if messages is None:
                self._settle(run, run.deadline.missed("waiting for the workers"))
            else:
                self._send(run, messages)

    def _has_room_for(self, run: Run) -> bool:
        if self._pauses or self._refusal:
            return False
        count = len(self._running) + len(self._draining)
        if not count:
            return True
        if run.is_suspect or self._suspect_running:
            return False
        return count < MOST_RUNS and self._bytes_running + run.size <= MOST_BYTES

    def _begin(self, run: Run) -> Iterator[Outgoing]:
        new_id = next(self.workers.ids)
        has_choice = self._is_replicated and not self.are_firsts_ahead
        messages = run.begin(new_id, self._least_loaded(new_id) if has_choice else ())
        run.losses_before = self.losses
        self._running[run.id] = run
        self._bytes_running += run.size
        self._suspect_running = run.is_suspect
        return messages

    def _least_loaded(self, run_id: int) -> Route:
        """For each worker, the replica with the fewest runs under way; equals in rotation."""
        routes = [run.route for run in self._running.values()]

        def choose(worker: int, count: int) -> int:
            taken = [route[worker] if route else 0 for route in routes]
            return min(((run_id + offset) % count for offset in range(count)), key=taken.count)

        return tuple(choose(worker, count) for worker, count in enumerate(self._replica_counts))

    def _send(self, run: Run, messages: Iterator[Outgoing]) -> None:
        try:
            for route, header, payload in messages:
                self.workers.transport.send(
                    self._addresses.of(header.target, route), header, payload
                )
        except BaseException as error:
            self._fail(run, error)
            if not isinstance(error, Exception):
                raise

    def _remove(self, run: Run) -> bool:
        """False if the run had already ended."""
        with self._lock:
            if self._running.get(run.id) is run:
                del self._running[run.id]
                self._bytes_running -= run.size
                self._suspect_running = False
                if self._pauses and not self._running:
                    self._idle.notify_all()
            elif run in self._waiting:
                self._waiting.remove(run)
            else:
                return False
        return True

    def _fail(self, run: Run, error: BaseException | None) -> bool:
        """False if the run had already ended."""
        with self._lock:
            holders = self._addresses.on(run.route) if self._running.get(run.id) is run else []
            if not self._remove(run):
                return False
            if holders:
                self._draining[run] = set(holders)
                self._bytes_running += run.size
        if run.id >= 0 and self._refusal is None:
            self.workers.release(run.id)
        if error is not None:
            self._settle(run, error)
        run.let_go()
        for address in holders:
            self._await_release(run, address)
        self._advance()
        return True

    def _await_release(self, run: Run, address: str) -> None:
        """A busy worker reads no release, and what was sent to it stays in the link until then."""

        def on_released(*_: object) -> None:
            self.workers.inbox.remove_waiter(on_released)
            with self._lock:
                self._draining[run].remove(address)
                if not self._draining[run]:
                    del self._draining[run]
                    self._bytes_running -= run.size
            self._advance()

        self.workers.inbox.add_waiter(on_released)
        try:
            id = next(self.workers.ids)
            self.workers.call(id, address, Worker.acknowledge, ((), {}), on_released)
        except HeteroError:  # a worker that is gone holds nothing
            on_released()

    def _settle(self, run: Run, error: BaseException | None = None) -> None:
        result, on_end, in_parts = None, run.on_end, run.in_parts
        if error is None:
            try:
                result = run.finish()
            except Exception as failure:
                error = failure
        run.let_go()
        assert on_end is not None
        if in_parts is not None and isinstance(error, GpuMemoryError):
            with contextlib.suppress(RuntimeError):  # out of threads, so the error stands
                arguments = in_parts, error, on_end
                threading.Thread(target=_end_by, args=arguments, daemon=True).start()
                return
        on_end(result, error)


def _end_by(
    in_parts: Callable[[GpuMemoryError], Any], shortage: GpuMemoryError, on_end: Ending
) -> None:
    try:
        result = in_parts(shortage)
    except BaseException as error:
        on_end(None, error)
    else:
        on_end(result, None)


def being_replaced(loss: WorkerLostError) -> WorkerLostError:
    return WorkerLostError(f"{loss}; it is being replaced, so call again")


def killed_twice(loss: WorkerLostError) -> ModuleError:
    return ModuleError(f"{loss} twice on this very input, so it is not tried again")
