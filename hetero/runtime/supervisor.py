"""Keeps a driver's workers alive, and lets one caller at a time use their weights."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from threading import Condition, Thread
from typing import Literal, TypeVar

from hetero.errors import UnavailableError, WorkerLostError, summarize
from hetero.runtime.dispatcher import Dispatcher, being_replaced, killed_twice
from hetero.runtime.runs import Deadline
from hetero.runtime.worker_group import Listener, NodeLostError, WorkerGroup
from hetero.scheduler import fallback_notes
from hetero.transport.messages import Failure, StateChanged
from hetero.transport.transport import Message

logger = logging.getLogger(__name__)

State = Literal["ready", "recovering", "failed", "closed"]
Result = TypeVar("Result")

MOST_RESTARTS = 5  # in a row: with no run answered or blamed, and no calm spell, between them
_CALM_SECONDS = 60.0
_REPORT_SECONDS = 5.0  # for the thread that found a loss to tell of it


class Supervisor(Listener):
    """`restore(replaced, everything)` must put the right weights back into the workers.

    Without it a lost worker stays lost: calls to it fail, and the others go on.
    """

    restore: Callable[[Collection[str], bool], None] | None = None
    after_restore: Callable[[], None] | None = None  # still before it is ready

    def __init__(self, workers: WorkerGroup, dispatcher: Dispatcher) -> None:
        self._label = workers.deployment.label
        self._workers = workers
        self._dispatcher = dispatcher
        self.state: State = "ready"
        self.failure: str | None = None
        self.restarts = 0
        self.changed_by_inference: set[str] = set()  # addresses
        self.untold_loss: WorkerLostError | None = None
        self._last_loss: WorkerLostError | None = None
        self._losses: list[str] = []  # since it was last ready
        self._must_undo = False
        self._restarts_in_a_row = 0
        self._last_recovery = 0.0, 0  # when, and how many runs had been answered or blamed
        self._queue: deque[object] = deque()  # of those who want the weights
        self._is_in_use = False
        self._changed = Condition()
        self._recovery: Thread | None = None

    @property
    def trouble(self) -> str | None:
        """What it is recovering from, or which workers have gone silent."""
        if self.state == "recovering":
            return ", and ".join(dict.fromkeys(self._losses)) or "a failed change is being undone"
        if self.state == "ready" and (silent := self._workers.silent()):
            return ", and ".join(f"worker '{address}' does not answer" for address in silent)
        return None

    def close(self) -> None:
        self._end("closed", f"{self._label} is closed")

    def long_deadline(self) -> Deadline:
        """For housekeeping, which must be able to outwait a recovery."""
        return Deadline(max(60.0, self._workers.options.timeout))

    def exclusively(
        self,
        action: Callable[[], Result],
        deadline: Deadline | None = None,
        may_repeat: bool = True,
    ) -> Result:
        """Act alone on the weights, first come first served; and again if a worker is lost.

        A repeat has the workers to itself. The action is blamed for the second loss that happens
        while they have no other work.
        """
        deadline, has_been_alone_at_a_loss = deadline or self.long_deadline(), False
        pause: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        while True:
            with self._holding_weights(deadline):
                losses_before = self._dispatcher.losses
                try:
                    with pause:
                        return action()
                except WorkerLostError:
                    loss = self._loss_since(losses_before)
                    if loss is None or not may_repeat:
                        raise
                if not self._dispatcher.was_last_loss_shared:
                    if has_been_alone_at_a_loss:
                        self._dispatcher.blamed += 1
                        raise killed_twice(loss)
                    has_been_alone_at_a_loss = True
            pause = self._dispatcher.paused(deadline)

    def tell_of_loss(self) -> None:
        """The first forward after a loss raises at once, rather than stall for seconds unasked."""
        loss, self.untold_loss = self.untold_loss, None
        if loss is not None:
            raise being_replaced(loss)

    def undo(self) -> None:
        """Call it under a pause, when a change failed halfway: the last good state comes back."""
        self._begin_recovery(must_undo=True)

    def replace_all(self, loss: WorkerLostError) -> None:
        """For an owner with no `restore`, which then sets the new workers up itself."""
        self._restarts_in_a_row = 0
        self._workers.lost |= dict.fromkeys(self._workers.addresses, loss)
        self._workers.calls.fail(loss)
        self._replace(dict(self._workers.lost))

    def on_message(self, message: Message) -> None:
        if type(header := message[0]) is StateChanged:
            self.changed_by_inference.add(header.address)
        else:
            self._dispatcher.on_message(message)

    def on_loss(self, error: WorkerLostError, culprit: Failure | None) -> None:
        logger.warning("%s: %s", self._label, error)
        is_news = self.state == "ready"
        with self._changed:  # keeps the recovery from starting before the runs are recalled
            if self.restore is not None:
                self._losses.append(str(error))
                self._begin_recovery()
            if not self._dispatcher.on_loss(error, culprit) and is_news:
                self.untold_loss = error
            self._last_loss = error
            self._changed.notify_all()
        if self.restore is None:
            self._workers.announce_losses()

    def on_fault(self, error: UnavailableError) -> None:
        self._end("failed", f"{self._label} has failed: {error}")

    def on_tick(self) -> None:
        self._dispatcher.on_tick()

    def _loss_since(self, losses_before: int) -> WorkerLostError | None:
        """None if no worker was lost: the error then told of what an earlier loss took."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._dispatcher.losses > losses_before or not self._workers.lost,
                _REPORT_SECONDS,
            )
            return self._last_loss if self._dispatcher.losses > losses_before else None

    @contextlib.contextmanager
    def _holding_weights(self, deadline: Deadline) -> Iterator[None]:
        place, deadline.compile_time = object(), self._workers.compile_time
        try:
            with self._changed:
                self._queue.append(place)
                deadline.wait_for(self._changed, lambda: self._may_act(place))
                if deadline.has_passed or not self._may_act(place):
                    raise deadline.missed(f"{self._label} was busy or recovering")
                self._is_in_use = True
            try:
                yield
            finally:
                self._is_in_use = False
        finally:
            with self._changed:
                self._queue.remove(place)
                self._changed.notify_all()

    def _may_act(self, place: object) -> bool:
        self._check_open()
        return self.state == "ready" and not self._workers.lost and self._queue[0] is place

    def _check_open(self) -> None:
        if self.state in ("failed", "closed"):
            raise UnavailableError(self._last_words)

    def _begin_recovery(self, must_undo: bool = False) -> None:
        with self._changed:
            self._must_undo |= must_undo
            if self.state == "ready":
                self.state = "recovering"
                self._dispatcher.pause()
                self._start_recovery()

    def _start_recovery(self) -> None:
        recovery = Thread(target=self._recover, name="hetero-recovery", daemon=True)
        try:
            recovery.start()
        except RuntimeError as error:
            self._end("failed", f"{self._label} cannot recover: {error}")
        else:
            self._recovery = recovery

    def wait_for_recovery(self) -> None:
        if self._recovery is not None:
            self._recovery.join(_CALM_SECONDS)

    def _recover(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_in_use or self.state == "closed")
        when, settled = self._last_recovery
        if self._count_settled() > settled or time.monotonic() > when + _CALM_SECONDS:
            self._restarts_in_a_row = 0
        try:
            while not self._become_ready():
                self._mend()
            self._dispatcher.resume()
        except BaseException as error:
            cause = str(error) if isinstance(error, UnavailableError) else summarize(error)
            self._end("failed", f"{self._label} has failed: {cause}")

    def _count_settled(self) -> int:
        """A loss that a request caused says nothing against the workers."""
        return self._dispatcher.answered + self._dispatcher.blamed

    def _become_ready(self) -> bool:
        with self._changed:
            self._check_open()
            if self._workers.lost or self._must_undo:
                return False
            self.state, self.untold_loss, self._losses = "ready", None, []
            self._last_recovery = time.monotonic(), self._count_settled()
            self._changed.notify_all()
        logger.info("%s is ready again", self._label)
        return True

    def _mend(self) -> None:
        """One attempt. If another worker is lost on the way, the next attempt restores all."""
        assert self.restore is not None
        lost = dict(self._workers.lost)
        try:
            replaced = self._replace(lost) if lost else []
            self.restore(replaced, self._must_undo)
            self._must_undo = False
            if self.after_restore is not None:
                self.after_restore()
        except WorkerLostError:
            self._must_undo = True

    def _replace(self, lost: dict[str, WorkerLostError]) -> Collection[str]:
        self._restarts_in_a_row += 1
        if self._restarts_in_a_row > MOST_RESTARTS:
            cause = list(lost.values())[-1]
            raise UnavailableError(f"{cause}, after {MOST_RESTARTS} restarts in a row")
        self.restarts += len(lost)
        try:
            self._workers.replace(lost)
        except NodeLostError as error:
            logger.warning("%s: %s, so it is planned anew", self._label, error)
            self._workers.lost |= dict.fromkeys(self._workers.addresses, error)
            self._move()
            return self._workers.addresses
        return lost

    def _move(self) -> None:
        had_gpu = any(bundle.gpus for bundle in self._workers.plan.bundles)
        self._workers.relocate(self._check_open)
        for note in fallback_notes(self._workers.plan.workers) if had_gpu else ():
            logger.warning("%s: %s", self._label, note)

    def _end(self, state: State, words: str) -> None:
        with self._changed:
            if self.state in ("closed", state):
                return
            self.state, self._last_words = state, words
            if state == "failed":
                self.failure = words
            self._changed.notify_all()
        self._dispatcher.refuse(UnavailableError(words))
        if state == "failed":
            logger.error("%s", words)
            self._workers.disband()
