"""The workers of one plan, wherever they run, and the calls to them."""

import contextlib
import itertools
import logging
import secrets
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from hetero.errors import HeteroError, UnavailableError, WorkerLostError, summarize
from hetero.runtime.calls import PendingCalls
from hetero.runtime.deployment import Deployment
from hetero.runtime.inbox import Inbox
from hetero.runtime.runs import Ending
from hetero.scheduler import Plan
from hetero.transport import direct_copies
from hetero.transport.messages import Call, Failure, PeerLost, Release, Reply
from hetero.transport.meter import Meter, Reading
from hetero.transport.transport import CALLER_ADDRESS, Message, Transport
from hetero.transport.values import NOTHING, pack
from hetero.worker.calls import GRACE_SECONDS, name_of
from hetero.worker.compile_time import CompileTime

logger = logging.getLogger(__name__)

NO_TIMEOUT = 1e7
"""Seconds, for workers in the caller's process, which a breakpoint may stop for any time."""


class NodeLostError(WorkerLostError):
    """A reserved node is gone, so the workers must be planned anew."""


@dataclass(frozen=True)
class GroupOptions:
    timeout: float = 300.0  # a worker that spends longer on one task counts as hung
    shared_memory: bool = True
    may_fall_back: bool = False
    traces: bool = False
    wait_for_nodes: float = 0.0  # seconds, for an autoscaling cluster
    copies_directly: bool = field(default_factory=direct_copies.is_switched_on)
    in_process: bool = False


class Listener:
    """What a group tells its owner, on any thread. None of these may block."""

    def on_message(self, message: Message) -> None:
        """Anything but the answer to a call."""

    def on_loss(self, error: WorkerLostError, culprit: Failure | None) -> None:
        """`culprit` is the failure of the run or call that ruined the worker, if that is known."""

    def on_tick(self) -> None: ...

    def on_fault(self, error: UnavailableError) -> None:
        """One of the group's own threads has died, so it takes no more calls. This may block."""


class WorkerGroup(ABC):
    """An `ActorGroup` or an `InProcessGroup`. Set `listener` once `assemble` has returned.

    `plan` is the latest that fitted. Its workers and stages stay; their nodes may change.
    """

    def __init__(self, deployment: Deployment, plan: Plan, options: GroupOptions) -> None:
        self.deployment = deployment
        self.plan = plan
        self.addresses = [replica.address for worker in plan.workers for replica in worker.replicas]
        self.lost: dict[str, WorkerLostError] = {}
        self.ids = itertools.count()  # for calls and runs alike
        self.options = options
        self.listener = Listener()
        self._secret = secrets.token_bytes(32)
        self.calls = PendingCalls()
        self.compile_time = CompileTime()
        self._lock = threading.RLock()
        self.releases: deque[tuple[int, str | None]] = deque()
        self._refusal: UnavailableError | None = None  # once it is closed, or broken
        self.transport = Transport(CALLER_ADDRESS, self._secret, Meter(options.traces))
        self.inbox = Inbox(self.transport, self._dispatch, self._tick, self._break_down)

    @property
    def is_near(self) -> bool:
        """Whether all workers are other processes that share memory with this one."""
        return self.inbox.gets_all_answers

    @abstractmethod
    def assemble(self) -> None:
        """Start every replica of every worker."""

    @abstractmethod
    def replace(self, addresses: Collection[str]) -> None:
        """Put newly built workers in the places of these."""

    @abstractmethod
    def relocate(self, check_open: Callable[[], None]) -> None:
        """Start all workers anew, wherever they fit now. `check_open` raises to end a wait."""

    @abstractmethod
    def disband(self) -> None:
        """End every worker, and give back what it reserved."""

    @abstractmethod
    def describe(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def readings(self, timeout: float) -> dict[str, Reading]:
        """The meters of the caller and of every worker, whose totals never fall."""

    def silent(self) -> list[str]:
        """The addresses of the workers whose heartbeat is overdue."""
        return []

    def work(self) -> None:  # noqa: B027
        """Call it after sending anything: workers with no thread of their own then use this one."""

    def close(self) -> None:
        with self._lock:
            self._refusal = self._refusal or UnavailableError("the workers are closed")
        self.calls.fail(UnavailableError("the workers were closed during the call"))
        self.disband()
        self.inbox.close()

    def call(
        self,
        id: int,
        address: str,
        function: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        on_end: Ending,
    ) -> None:
        """`on_end` is called once, on any thread, unless this raises."""
        releases = self.send_releases(but_for=address) if self.releases else ()
        # It is listed first, so a loss or a closing that the checks miss finds it, and fails it.
        self.calls.add(id, address, on_end)
        try:
            if self._refusal is not None or not self.inbox.gets_all_answers:
                self._check_open()
            if (loss := self.lost.get(address)) is not None:
                raise loss.again()
            self.transport.send(address, Call(id, name_of(function), releases), pack(arguments))
        except BaseException as error:
            for handle in releases:
                self.releases.append((handle, address))
            if self.calls.discard(id) or not isinstance(error, HeteroError):
                raise

    def release_later(self, handle: int, address: str | None = None) -> None:
        """Free what one worker holds, or all do. It takes no lock, so a finalizer may call it."""
        self.releases.append((handle, address))

    def send_releases(self, but_for: str | None = None) -> list[int]:
        """Those `but_for` one worker alone are returned instead, to go with a call."""
        left = []
        while self.releases:
            try:
                handle, address = self.releases.popleft()
            except IndexError:  # another thread took the last one
                break
            if address is not None and address == but_for:
                left.append(handle)
            else:
                self.release(handle, address)
        return left

    def release(self, handle: int, only: str | None = None) -> None:
        for address in self.reachable() if self._refusal is None else ():
            if only in (None, address):
                self.transport.send(address, Release(handle))

    def reachable(self) -> list[str]:
        return [address for address in self.addresses if address not in self.lost]

    def announce_losses(self) -> None:
        """Tell the other workers of those that are lost, and will not be replaced."""
        for address, lost in itertools.product(self.reachable(), list(self.lost)):
            with contextlib.suppress(HeteroError):  # the heartbeat would then end its wait
                self.transport.send(address, PeerLost(next(self.ids), lost))

    def check_none_is_lost(self) -> None:
        for error in list(self.lost.values()):
            raise error.again()

    def _dispatch(self, message: Message) -> None:
        header, payload = message
        if type(header) is Reply:
            self.calls.answer(header, payload)
        elif type(header) is Failure:
            self._on_failure(header)
        else:
            self.listener.on_message(message)

    def _on_failure(self, failure: Failure) -> None:
        if not self.calls.answer(failure, NOTHING):
            self.listener.on_message((failure, NOTHING))

    def _tick(self) -> None:
        # The heartbeat finds a hung worker sooner. This is for an answer that went astray, as it
        # does when an interrupt meets the thread that reads it.
        self.calls.expire(2 * self.options.timeout + GRACE_SECONDS, self.compile_time)
        self.listener.on_tick()
        self.send_releases()

    def _break_down(self, error: BaseException) -> None:
        fault = UnavailableError(
            f"thread '{threading.current_thread().name}' raised {summarize(error)} while it "
            "watched the workers; start them again"
        )
        with self._lock:
            if self._refusal is not None:
                return
            self._refusal = fault
        logger.error("%s", fault, exc_info=error)
        self.calls.fail(fault)
        self.listener.on_fault(fault)

    def _check_open(self) -> None:
        if self._refusal is not None:
            raise self._refusal.again()
