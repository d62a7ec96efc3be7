"""The actors of one pipeline: reserved together, linked to each other, replaced and ended."""

import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import ray
from ray.exceptions import RayError

from hetero.actors.actor import Orders
from hetero.actors.calls import PendingCalls
from hetero.actors.cluster import Connection
from hetero.actors.exchange import CALLER_ADDRESS, Exchange, Message
from hetero.actors.inbox import Inbox
from hetero.actors.links.through_ray import RayLink
from hetero.actors.member import Member
from hetero.actors.meter import Meter, Reading
from hetero.actors.node_check import check_nodes
from hetero.actors.reservation import Reservation
from hetero.actors.worker import HOUSEKEEPING_GRACE_SECONDS, Seat, Worker
from hetero.errors import HeteroError, UnavailableError, WorkerLostError, summarize
from hetero.scheduler import plan
from hetero.wire.messages import Call, Failure, Forward
from hetero.wire.values import NOTHING, pack

logger = logging.getLogger(__name__)

_START_SECONDS = 600.0  # modules may have to download their weights


class NodeLostError(WorkerLostError):
    """A reserved node is gone, so the workers must be planned anew."""


@dataclass(frozen=True)
class CrewOptions:
    timeout: float = 300.0  # a worker that spends longer on one task counts as hung
    shared_memory: bool = True
    may_fall_back: bool = False
    traces: bool = False


class Listener:
    """What a crew tells its owner, on any thread. None of these may block."""

    def on_message(self, message: Message) -> None:
        """Anything but the answer to a call."""

    def on_loss(self, error: WorkerLostError, culprit: Failure | None) -> None:
        """`culprit` is the failure of the run or call that ruined the worker, if that is known."""

    def on_tick(self) -> None: ...

    def on_fault(self, error: UnavailableError) -> None:
        """One of the crew's own threads has died, so it takes no more calls. This one may block."""


class Crew:
    def __init__(
        self,
        connection: Connection,
        make_worker: Callable[[str, Seat], Worker],
        options: CrewOptions,
        listener: Listener,
    ) -> None:
        """`make_worker` is pickled, and runs in each actor with the worker's name."""
        self.members: dict[str, Member] = {}
        self.lost: dict[str, WorkerLostError] = {}
        self.ids = itertools.count()  # for calls and runs alike
        self._connection = connection
        self._make_worker = make_worker
        self._options = options
        self._listener = listener
        self._secret = secrets.token_bytes(32)
        self._reservation: Reservation | None = None
        self._calls = PendingCalls()
        self._lock = threading.RLock()
        self._closed = False
        self._fault: UnavailableError | None = None
        self.exchange = Exchange(CALLER_ADDRESS, self._secret, Meter(options.traces))
        self.inbox = Inbox(self.exchange, self._dispatch, self._tick, self._break_down)
        self.is_near = False  # every worker answers through the inbox, and none by Ray

    def assemble(self, workers: Sequence[plan.Worker], bundles: Sequence[plan.Bundle]) -> None:
        """Reserve the bundles and start every replica of every worker."""
        self._resources = self._connection.resources()
        with self._lock:
            self._check_open()
            self._reservation = Reservation(bundles)
        here = self._resources.caller_node
        self.is_near = all(self._shares_memory(bundle.node, here) for bundle in bundles)
        far = {bundle.node for bundle in bundles} - {here}
        check_nodes([node for node in self._resources.nodes if node.id in far], self._check_open)
        self._start([(worker, replica) for worker in workers for replica in worker.replicas])

    def replace(self, addresses: Collection[str]) -> None:
        """Start new actors, with newly built workers, in the places of these."""
        members = [self.members[address] for address in addresses]
        self._dismiss(members)
        self._start([(member.worker, member.replica) for member in members])

    def disband(self) -> None:
        """End every actor and give the reservation back."""
        with self._lock:
            members = list(self.members.values())
            reservation, self._reservation = self._reservation, None
        self._dismiss(members)
        if reservation is not None:
            reservation.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._calls.fail(UnavailableError("the workers were closed during the call"))
        self.disband()
        self.inbox.close()

    def call(self, address: str, method: str, *arguments: Any) -> Future[Any]:
        """Run a worker's method, such as "weights.gradients", on its compute thread, in order."""
        id = next(self.ids)
        with self._lock:
            self._check_open()
            if address in self.lost:
                raise self.lost[address].again()
            future = self._calls.add(id, address)
        try:
            self.exchange.send(address, Call(id, method), pack(arguments))
        except BaseException:
            self._calls.discard(id)
            raise
        return future

    def call_each(self, addresses: Iterable[str], method: str, *arguments: Any) -> list[Any]:
        """The same call on several workers at once; their results."""
        futures = [self.call(address, method, *arguments) for address in addresses]
        return [future.result() for future in futures]

    def describe(self) -> list[dict[str, Any]]:
        return [member.describe() for member in list(self.members.values())]

    def readings(self, timeout: float) -> dict[str, Reading]:
        """The meters of the caller and of every worker, whose totals never fall.

        A worker that does not answer in time shows its last totals, and no memory.
        """
        members, fresh = dict(self.members), {}
        if not self._closed and ray.is_initialized():
            asked = {
                address: member.handle.report.remote()
                for address, member in members.items()
                if address not in self.lost
            }
            ray.wait(list(asked.values()), num_returns=len(asked), timeout=timeout)
            for address, answer in asked.items():
                with contextlib.suppress(RayError):
                    fresh[address] = ray.get(answer, timeout=0)
                    members[address].note(fresh[address])
        readings = {CALLER_ADDRESS: self.exchange.meter.read()}
        for address, member in members.items():
            now = fresh.get(address, Reading())
            readings[address] = replace(member.totals(), spans=now.spans, memory=now.memory)
        return readings

    def _start(self, places: Sequence[tuple[plan.Worker, plan.Replica]]) -> None:
        with self._lock:
            self._check_open()
            members = [self._launch(worker, replica) for worker, replica in places]
            self.members |= {member.replica.address: member for member in members}
        building = {
            member.handle.start.remote(
                cloudpickle.dumps(partial(self._make_worker, member.worker.name))
            ): member
            for member in members
        }
        for member, started in self._await(building):
            member.started = started
            if started.device == "cpu" != member.worker.device:
                logger.warning("worker '%s' has no GPU and runs on the CPU", member.replica.address)
        for member in members:
            self._link_caller(member)
        linking = {
            member.handle.link.remote(self._peers_of(member)): member
            for member in self.members.values()
        }
        self._await(linking)
        for member in members:
            self.lost.pop(member.replica.address, None)
            member.watch(self._options.timeout, self._dispatch, self._lose, self._break_down)

    def _launch(self, worker: plan.Worker, replica: plan.Replica) -> Member:
        assert self._reservation is not None
        orders = Orders(
            replica.address,
            worker.replicas.index(replica),
            replica.threads,
            self._secret,
            self._connection.worker_environment(),
            self._connection.import_paths(replica.node),
            self._options.may_fall_back,
            self._options.traces,
        )
        options = self._reservation.options_for(replica)
        return Member(worker, replica, orders, options, self.members.get(replica.address))

    def _await(self, pending: dict[Any, Member]) -> list[tuple[Member, Any]]:
        """Results of actor calls. Ray would wait for ever for an actor whose node is gone."""
        give_up = time.monotonic() + max(_START_SECONDS, self._options.timeout)
        results = []
        while pending:
            done, _ = ray.wait(list(pending), timeout=0.5)
            self._check_open()
            for answer in done:
                member = pending.pop(answer)
                results.append((member, self._outcome(answer, member)))
            if done:
                continue
            if self._reservation is not None and (nodes := self._reservation.lost_nodes()):
                raise NodeLostError(f"node {min(nodes)[:8]} left the cluster")
            for member in pending.values():
                if member.is_lost or time.monotonic() > give_up:
                    raise self._lose(member, "did not start in time")
        return results

    def _outcome(self, answer: Any, member: Member) -> Any:
        try:
            result = ray.get(answer)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise self._lose(member, f"died while starting ({cause})") from error
        if isinstance(result, HeteroError):
            raise result
        return result

    def _shares_memory(self, node: str | None, other: str | None) -> bool:
        kind = self._resources.link_between(node, other)
        return self._options.shared_memory and kind == "shared-memory"

    def _link_caller(self, member: Member) -> None:
        is_near = self._shares_memory(member.replica.node, self._resources.caller_node)
        link = member.started.endpoint if is_near else RayLink(member.handle, self.exchange.deliver)
        self.exchange.link(member.replica.address, link)

    def _peers_of(self, member: Member) -> dict[str, Any]:
        is_near = partial(self._shares_memory, member.replica.node)
        peers = {
            address: peer.started.endpoint if is_near(peer.replica.node) else peer.handle
            for address, peer in self.members.items()
            if peer is not member
        }
        caller = self.exchange.endpoint if is_near(self._resources.caller_node) else None
        return peers | {CALLER_ADDRESS: caller}

    def _dismiss(self, members: Sequence[Member]) -> None:
        for member in members:
            member.dismiss()
        for member in members:
            member.wait_until_gone(is_local=member.replica.node == self._resources.caller_node)

    def _dispatch(self, message: Message) -> None:
        header, _ = message
        if type(header) is Forward:
            self._listener.on_message(message)
        elif isinstance(header, Failure) and header.spoilt is not None:
            self._lose(self.members[header.spoilt], "spoilt its CUDA context", header)
        elif not self._calls.answer(message):
            self._listener.on_message(message)

    def _lose(self, member: Member, cause: str, culprit: Failure | None = None) -> WorkerLostError:
        address = member.replica.address
        error = WorkerLostError(f"worker '{address}' {cause}")
        with self._lock:
            if self._closed or member.is_lost or self.members[address] is not member:
                return error
            member.is_lost = True
            self.lost[address] = error
        self._listener.on_loss(error, culprit)
        if culprit is not None:
            self._calls.answer((culprit, NOTHING))
        self._calls.fail(error, address)
        return error

    def _tick(self) -> None:
        # The heartbeat finds a hung worker sooner. This is for an answer that went astray, as it
        # does when an interrupt meets the thread that reads it.
        self._calls.expire(2 * self._options.timeout + HOUSEKEEPING_GRACE_SECONDS)
        self._listener.on_tick()

    def _break_down(self, error: BaseException) -> None:
        fault = UnavailableError(
            f"thread '{threading.current_thread().name}' raised {summarize(error)} while it "
            "watched the workers; start them again"
        )
        with self._lock:
            if self._closed or self._fault is not None:
                return
            self._fault = fault
        logger.error("%s", fault, exc_info=error)
        self._calls.fail(fault)
        self._listener.on_fault(fault)

    def _check_open(self) -> None:
        if self._fault is not None:
            raise self._fault.again()
        if self._closed:
            raise UnavailableError("the workers are closed")
        if not ray.is_initialized():  # any further use of Ray would start a new one, unasked
            raise UnavailableError("Ray was shut down under the workers")
