"""Keeps a pipeline's workers alive, and gives one caller at a time a turn at their weights."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from threading import Condition, Thread
from typing import Literal, TypeVar

from hetero.actors.cluster import connect
from hetero.actors.crew import Crew, CrewOptions, Listener, NodeLostError
from hetero.actors.exchange import Message
from hetero.actors.pipeline_worker import Assignment
from hetero.actors.reservation import NotGrantedError
from hetero.actors.waiting import Patience
from hetero.engine.dispatcher import Dispatcher, killed_twice
from hetero.engine.planning import plan_when_it_fits
from hetero.engine.runs import Deadline
from hetero.errors import UnavailableError, WorkerLostError, summarize
from hetero.modules import resolve
from hetero.scheduler import fallback_notes
from hetero.spec import PipelineSpec
from hetero.wire.messages import Failure

logger = logging.getLogger(__name__)

State = Literal["ready", "recovering", "failed", "closed"]
Result = TypeVar("Result")

MOST_RESTARTS = 5  # in a row: with no run answered, and no calm spell, between them
_CALM_SECONDS = 60.0
_REPORT_SECONDS = 5.0  # for the thread that found a loss to tell of it


class Supervisor(Listener):
    """`restore(replaced, everything)` must put the right weights back into the workers."""

    restore: Callable[[Collection[str], bool], None]

    def __init__(
        self,
        spec: PipelineSpec,
        address: str | None,
        options: CrewOptions,
        wait_for_nodes: float,
        max_result_bytes: int | None,
    ) -> None:
        self.spec = spec
        self.options = options
        self.state: State = "ready"
        self.failure: str | None = None
        self.restarts = 0
        self.untold_loss: WorkerLostError | None = None
        self._last_loss: WorkerLostError | None = None
        self._wait_for_nodes = wait_for_nodes
        self._must_undo = False
        self._restarts_in_a_row = 0
        self._last_recovery = 0.0, 0  # when, and how many runs had been answered
        self._turns: deque[object] = deque()
        self._turn_is_taken = False
        self._changed = Condition()
        self._is_running = False
        self._recovery: Thread | None = None
        factories = {module.name: resolve(module) for module in spec.modules}
        with contextlib.ExitStack() as stack:
            self._connection = stack.enter_context(connect(address))
            self._plan(Patience(wait_for_nodes, first_gpu=wait_for_nodes))
            assignment = Assignment(spec, self.plan, factories, max_result_bytes)
            self.crew = Crew(self._connection, assignment.worker, options, self)
            stack.callback(self._wait_for_recovery)  # it must be out of Ray before Ray ends
            stack.callback(self.crew.close)
            self.dispatcher = Dispatcher(self.crew, self.plan)
            self.crew.assemble(self.plan.workers, self.plan.bundles)
            self._is_running = True
            for error in list(self.crew.lost.values()):
                raise error
            self._closing = stack.pop_all()

    def close(self) -> None:
        self._end("closed", f"pipeline '{self.spec.name}' is closed")
        self._closing.close()

    def in_turn(
        self, action: Callable[[], Result], deadline: Deadline, may_repeat: bool = True
    ) -> Result:
        """Act alone on the weights, first come first served; and again if a worker is lost.

        A repeat has the workers to itself. The action is blamed for the second loss that happens
        while they have no other work.
        """
        has_been_alone_at_a_loss = False
        pause: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        while True:
            with self._turn(deadline):
                losses_before = self.dispatcher.losses
                try:
                    with pause:
                        return action()
                except WorkerLostError:
                    loss = self._loss_since(losses_before)
                    if loss is None or not may_repeat:
                        raise
                if not self.dispatcher.was_last_loss_shared:
                    if has_been_alone_at_a_loss:
                        raise killed_twice(loss)
                    has_been_alone_at_a_loss = True
            pause = self.dispatcher.paused(deadline)

    def undo(self) -> None:
        """Call it under a pause, when a change failed halfway: the last good state comes back."""
        self._begin_recovery(must_undo=True)

    def on_message(self, message: Message) -> None:
        self.dispatcher.on_message(message)

    def on_loss(self, error: WorkerLostError, culprit: Failure | None) -> None:
        if not self._is_running:
            return
        logger.warning("pipeline '%s': %s", self.spec.name, error)
        is_news = self.state == "ready"
        with self._changed:  # keeps the recovery from starting before the runs are recalled
            self._begin_recovery()
            if not self.dispatcher.on_loss(error, culprit) and is_news:
                self.untold_loss = error
            self._last_loss = error
            self._changed.notify_all()

    def on_fault(self, error: UnavailableError) -> None:
        if self._is_running:
            self._end("failed", f"pipeline '{self.spec.name}' has failed: {error}")

    def on_tick(self) -> None:
        if self._is_running:
            self.dispatcher.on_tick()

    def _loss_since(self, losses_before: int) -> WorkerLostError | None:
        """None if no worker was lost: the error then told of what an earlier loss took."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.dispatcher.losses > losses_before or not self.crew.lost,
                _REPORT_SECONDS,
            )
            return self._last_loss if self.dispatcher.losses > losses_before else None

    @contextlib.contextmanager
    def _turn(self, deadline: Deadline) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._turns.append(ticket)
                self._changed.wait_for(lambda: self._may_act(ticket), deadline.left)
                if deadline.has_passed or not self._may_act(ticket):
                    raise deadline.missed(f"pipeline '{self.spec.name}' was busy or recovering")
                self._turn_is_taken = True
            try:
                yield
            finally:
                self._turn_is_taken = False
        finally:
            with self._changed:
                self._turns.remove(ticket)
                self._changed.notify_all()

    def _may_act(self, ticket: object) -> bool:
        self._check_open()
        return self.state == "ready" and not self.crew.lost and self._turns[0] is ticket

    def _check_open(self) -> None:
        if self.state in ("failed", "closed"):
            raise UnavailableError(self._last_words)

    def _begin_recovery(self, must_undo: bool = False) -> None:
        with self._changed:
            self._must_undo |= must_undo
            if self.state == "ready":
                self.state = "recovering"
                self.dispatcher.pause()
                self._start_recovery()

    def _start_recovery(self) -> None:
        recovery = Thread(target=self._recover, name="hetero-recovery", daemon=True)
        try:
            recovery.start()
        except RuntimeError as error:
            self._end("failed", f"pipeline '{self.spec.name}' cannot recover: {error}")
        else:
            self._recovery = recovery

    def _wait_for_recovery(self) -> None:
        if self._recovery is not None:
            self._recovery.join(_CALM_SECONDS)

    def _recover(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._turn_is_taken or self.state == "closed")
        when, answered = self._last_recovery
        if self.dispatcher.answered > answered or time.monotonic() > when + _CALM_SECONDS:
            self._restarts_in_a_row = 0
        try:
            while not self._become_ready():
                self._mend()
            self.dispatcher.resume()
        except BaseException as error:
            cause = str(error) if isinstance(error, UnavailableError) else summarize(error)
            self._end("failed", f"pipeline '{self.spec.name}' has failed: {cause}")

    def _become_ready(self) -> bool:
        with self._changed:
            self._check_open()
            if self.crew.lost or self._must_undo:
                return False
            self.state, self.untold_loss = "ready", None
            self._last_recovery = time.monotonic(), self.dispatcher.answered
            self._changed.notify_all()
        logger.info("pipeline '%s' is ready again", self.spec.name)
        return True

    def _mend(self) -> None:
        """One attempt. If another worker is lost on the way, the next attempt restores all."""
        lost = dict(self.crew.lost)
        try:
            replaced = self._replace(lost) if lost else []
            self.restore(replaced, self._must_undo)
            self._must_undo = False
        except WorkerLostError:
            self._must_undo = True

    def _replace(self, lost: dict[str, WorkerLostError]) -> Collection[str]:
        self._restarts_in_a_row += 1
        if self._restarts_in_a_row > MOST_RESTARTS:
            cause = list(lost.values())[-1]
            raise UnavailableError(f"{cause}, after {MOST_RESTARTS} restarts in a row")
        self.restarts += len(lost)
        try:
            self.crew.replace(lost)
        except NodeLostError as error:
            logger.warning("pipeline '%s': %s, so it is planned anew", self.spec.name, error)
            self.crew.lost |= dict.fromkeys(self.crew.members, error)
            self._move()
            return list(self.crew.members)
        return lost

    def _move(self) -> None:
        """Start all workers wherever they fit now. A pipeline on a fallback waits for no GPU."""
        had_gpu = any(bundle.gpus for bundle in self.plan.bundles)
        deadline = Deadline(max(self._wait_for_nodes, self.options.timeout))
        self.crew.disband()
        while True:
            first_gpu = min(self._wait_for_nodes, deadline.left) if had_gpu else 0.0
            self._plan(Patience(deadline.left, first_gpu, self._check_open))
            try:
                self.crew.assemble(self.plan.workers, self.plan.bundles)
                break
            except NotGrantedError:  # others that lost the node are quick too
                if deadline.left == 0:
                    raise
        for note in fallback_notes(self.plan.workers) if had_gpu else ():
            logger.warning("pipeline '%s': %s", self.spec.name, note)

    def _plan(self, patience: Patience) -> None:
        self.plan = plan_when_it_fits(
            self.spec, self._connection, self.options.shared_memory, patience
        )

    def _end(self, state: State, words: str) -> None:
        with self._changed:
            if self.state in ("closed", state):
                return
            self.state, self._last_words = state, words
            if state == "failed":
                self.failure = words
            self._changed.notify_all()
        self.dispatcher.refuse(UnavailableError(words))
        if state == "failed":
            logger.error("%s", words)
            self.crew.disband()
