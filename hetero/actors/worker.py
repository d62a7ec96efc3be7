"""A worker: modules on one device, and the one thread that computes with them. No Ray here."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from hetero.actors.exchange import CALLER_ADDRESS, Exchange
from hetero.actors.weights import Weights
from hetero.errors import HeteroError, ModuleError, summarize
from hetero.wire.messages import Call, Failure, Header, Reply
from hetero.wire.values import Parcel, pack

logger = logging.getLogger(__name__)

# Building modules or an optimizer may take longer than any run is allowed to.
HOUSEKEEPING_GRACE_SECONDS = 120.0
# After a task this long, many messages may wait, and it pays to read them all before the next.
_BACKLOG_SECONDS = 0.002

Task = tuple[int, Callable[[], object]]
"""The id of the run or call that fails if the function raises, and the function."""


@dataclass(frozen=True)
class Seat:
    """What an actor gives the worker that it holds."""

    exchange: Exchange
    device: torch.device
    replica: int = 0


class Worker:
    """Answers calls. A subclass fills `weights` with modules, and may add tasks of its own."""

    weights: Weights

    def __init__(self, seat: Seat) -> None:
        self.exchange = seat.exchange
        self.device = seat.device
        self._busy_since: float | None = None
        self._last_task_seconds = 0.0
        self.is_on_gpu = seat.device.type == "cuda"
        self._serving = True

    @property
    def busy_seconds(self) -> float:
        """How long the task in hand has taken so far. Any thread may ask."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def serve(self) -> None:
        """The compute thread: take in what has arrived, do one task, and again."""
        while self._serving:
            self._take_in(timeout=0 if self.has_tasks() else None)
            if self._last_task_seconds > _BACKLOG_SECONDS:
                while self._take_in(timeout=0):  # a run's release may lie behind its inputs
                    pass
            self._work()

    def stop(self) -> None:
        self._serving = False
        self.exchange.wake()

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Lets a caller run any function of this worker here."""
        return function(self, *arguments)

    def acknowledge(self) -> None:
        """Its answer tells the caller that all it sent before has been taken in."""

    def accept(self, header: Header, parcel: Parcel) -> None:
        """Take note of a message that is not a call."""
        raise NotImplementedError(type(header).__name__)

    def has_tasks(self) -> bool:
        """False if `next_task` would surely give None."""
        return False

    def next_task(self) -> Task | None:
        return None

    def forget(self, failed: int) -> None:
        """Drop all that a failed task's run holds here."""

    # These two are methods of their own so that no local keeps a tensor while the thread sleeps.

    def _take_in(self, timeout: float | None) -> bool:
        messages = self.exchange.receive(timeout)
        for header, parcel in messages:
            if isinstance(header, Call):
                grace = 0.0 if header.method == "apply" else HOUSEKEEPING_GRACE_SECONDS
                self._perform(header.id, partial(self._answer, header, parcel), grace)
            elif isinstance(header, Failure):  # in the place of a message that was lost
                self.forget(header.id)
                self.exchange.send(CALLER_ADDRESS, header)
            else:
                self.accept(header, parcel)
        return bool(messages)

    def _work(self) -> None:
        task = self.next_task()
        if task is not None:
            self._perform(*task)

    def _answer(self, call: Call, arguments: Parcel) -> None:
        torch.set_grad_enabled(False)
        result = attrgetter(call.method)(self)(*arguments.unpack())
        self.exchange.send(CALLER_ADDRESS, Reply(call.id), pack(result))

    def _perform(self, id: int, function: Callable[[], object], grace: float = 0.0) -> None:
        started = time.monotonic()
        self._busy_since = started + grace
        try:
            function()
        except Exception as error:
            logger.debug("a task of %s failed", self.exchange.address, exc_info=True)
            self.forget(id)
            self.exchange.send(CALLER_ADDRESS, self._failure(id, error))
        self._busy_since = None
        self._last_task_seconds = time.monotonic() - started

    def _failure(self, id: int, error: Exception) -> Failure:
        address = self.exchange.address
        if not isinstance(error, HeteroError):
            error = ModuleError(f"worker '{address}' raised {summarize(error)}")
        spoilt = None if self._is_device_sound() else address
        return Failure(id, error.code, str(error), error.field, spoilt)

    def _is_device_sound(self) -> bool:
        """A device-side assert spoils the CUDA context for good; only a new process helps."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def synchronize(self) -> None:
        """Wait for the device, so that its errors are charged to the task that caused them."""
        if self.is_on_gpu:
            torch.cuda.synchronize(self.device)
