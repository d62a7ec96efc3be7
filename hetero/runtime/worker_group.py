"""A group of actors: reserved together, linked to each other, replaced and ended."""

import contextlib
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hetero.actors.actor import ActorConfig
from hetero.actors.cluster import Connection
from hetero.actors.handle import (
    ActorCall,
    WorkerHandle,
    first_finished,
    is_ray_running,
    read_meters,
    result_of,
)
from hetero.actors.node_check import check_nodes
from hetero.actors.ray_link import RayLink
from hetero.actors.reservation import Reservation
from hetero.errors import HeteroError, UnavailableError, WorkerLostError, summarize
from hetero.runtime.calls import PendingCalls
from hetero.runtime.inbox import Inbox
from hetero.runtime.runs import Ending
from hetero.scheduler import plan
from hetero.transport import direct_copies
from hetero.transport.messages import Call, Failure, Forward, PeerLost, Release
from hetero.transport.meter import Meter, Reading
from hetero.transport.transport import CALLER_ADDRESS, Message, Transport
from hetero.transport.values import NOTHING, pack
from hetero.worker.calls import GRACE_SECONDS, name_of
from hetero.worker.cores import ThreadPlan
from hetero.worker.worker import Worker

logger = logging.getLogger("hetero.actors.crew")  # its released name

_START_SECONDS = 600.0  # modules may have to download their weights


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


class Listener:
    """What a group tells its owner, on any thread. None of these may block."""

    def on_message(self, message: Message) -> None:
        """Anything but the answer to a call."""

    def on_loss(self, error: WorkerLostError, culprit: Failure | None) -> None:
        """`culprit` is the failure of the run or call that ruined the worker, if that is known."""

    def on_tick(self) -> None: ...

    def on_fault(self, error: UnavailableError) -> None:
        """One of the group's own threads has died, so it takes no more calls. This may block."""


class WorkerGroup:
    def __init__(
        self,
        connection: Connection,
        set_up: Callable[[plan.Plan, Worker], None] | None,
        options: GroupOptions,
    ) -> None:
        """`set_up` is pickled, and runs in each new actor. Set `listener` once all are up."""
        self.handles: dict[str, WorkerHandle] = {}
        self.lost: dict[str, WorkerLostError] = {}
        self.ids = itertools.count()  # for calls and runs alike
        self._connection = connection
        self._set_up = set_up
        self.options = options
        self.listener = Listener()
        self._secret = secrets.token_bytes(32)
        self._reservation: Reservation | None = None
        self.calls = PendingCalls()
        self._lock = threading.RLock()
        self._closed = False
        self._fault: UnavailableError | None = None
        self.transport = Transport(CALLER_ADDRESS, self._secret, Meter(options.traces))
        self.inbox = Inbox(self.transport, self._dispatch, self._tick, self._break_down)
        self.is_near = False  # every worker answers through the inbox, and none by Ray

    def assemble(self, planned: plan.Plan) -> None:
        """Reserve the bundles and start every replica of every worker."""
        self._plan, workers, bundles = planned, planned.workers, planned.bundles
        self._resources = self._connection.resources()
        with self._lock:
            self._check_open()
            self._reservation = Reservation(bundles, self._resources.nodes)
        here = self._resources.caller_node
        self.is_near = all(self._shares_memory(bundle.node, here) for bundle in bundles)
        far = {bundle.node for bundle in bundles} - {here}
        check_nodes([node for node in self._resources.nodes if node.id in far], self._check_open)
        self._start([(worker, replica) for worker in workers for replica in worker.replicas])

    def replace(self, addresses: Collection[str]) -> None:
        """Start new actors, with newly built workers, in the places of these."""
        handles = [self.handles[address] for address in addresses]
        self._dismiss(handles)
        self._start([(handle.worker, handle.replica) for handle in handles])

    def disband(self) -> None:
        """End every actor and give the reservation back."""
        with self._lock:
            handles = list(self.handles.values())
            reservation, self._reservation = self._reservation, None
        self._dismiss(handles)
        if reservation is not None:
            reservation.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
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
        releases: Sequence[int] = (),
    ) -> None:
        """`on_end` is called once, on any thread, unless this raises."""
        with self._lock:
            self._check_open()
            if address in self.lost:
                raise self.lost[address].again()
            self.calls.add(id, address, on_end)
        try:
            self.transport.send(address, Call(id, name_of(function), releases), pack(arguments))
        except BaseException:
            self.calls.discard(id)
            with contextlib.suppress(HeteroError):
                for handle in releases:
                    self.transport.send(address, Release(handle))
            raise

    def announce_losses(self) -> None:
        """Tell the other workers of those that are lost, and will not be replaced."""
        for address, lost in itertools.product(self.handles.keys() - self.lost, list(self.lost)):
            with contextlib.suppress(HeteroError):  # the heartbeat would then end its wait
                self.transport.send(address, PeerLost(next(self.ids), lost))

    def check_none_is_lost(self) -> None:
        for error in list(self.lost.values()):
            raise error.again()

    def describe(self) -> list[dict[str, Any]]:
        return [handle.describe() for handle in list(self.handles.values())]

    def readings(self, timeout: float) -> dict[str, Reading]:
        """The meters of the caller and of every worker, whose totals never fall.

        A worker that does not answer in time shows its last totals, and no memory.
        """
        handles, fresh = dict(self.handles), {}
        if not self._closed and is_ray_running():
            alive = {address: each for address, each in handles.items() if address not in self.lost}
            fresh = read_meters(alive, timeout)
        readings = {CALLER_ADDRESS: self.transport.meter.read()}
        for address, handle in handles.items():
            now = fresh.get(address, Reading())
            readings[address] = replace(handle.totals(), spans=now.spans, memory=now.memory)
        return readings

    def _start(self, places: Sequence[tuple[plan.Worker, plan.Replica]]) -> None:
        with self._lock:
            self._check_open()
            handles = [self._launch(worker, replica) for worker, replica in places]
            self.handles |= {handle.replica.address: handle for handle in handles}
        set_up = self._set_up and partial(self._set_up, self._plan)
        building = {handle.start(set_up): handle for handle in handles}
        for handle, started in self._await(building):
            handle.started = started
            if started.device == "cpu" != handle.worker.device:
                logger.warning("worker '%s' has no GPU and runs on the CPU", handle.replica.address)
        for handle in handles:
            self._link_caller(handle)
        self._await({each.link(self._peers_of(each)): each for each in self.handles.values()})
        for handle in handles:
            self.lost.pop(handle.replica.address, None)
            handle.watch(self.options.timeout, self._dispatch, self._lose, self._break_down)

    def _launch(self, worker: plan.Worker, replica: plan.Replica) -> WorkerHandle:
        assert self._reservation is not None
        replicas = [each for worker in self._plan.workers for each in worker.replicas]
        neighbours = sum(each.node == replica.node for each in replicas)
        cpus = sum(node.cpus for node in self._resources.nodes if node.id == replica.node)
        config = ActorConfig(
            worker.name,
            replica.address,
            worker.replicas.index(replica),
            ThreadPlan(replica.threads, neighbours, replica.has_declared_cpus, int(cpus)),
            self._secret,
            self._connection.worker_environment(),
            self._connection.import_paths(replica.node),
            self.options.may_fall_back,
            self.options.traces,
            self.options.copies_directly,
        )
        options = self._reservation.options_for(replica)
        return WorkerHandle(worker, replica, config, options, self.handles.get(replica.address))

    def _await(self, pending: dict[ActorCall, WorkerHandle]) -> list[tuple[WorkerHandle, Any]]:
        """Results of actor calls. Ray would wait for ever for an actor whose node is gone."""
        give_up = time.monotonic() + max(_START_SECONDS, self.options.timeout)
        results = []
        while pending:
            done = first_finished(pending, timeout=0.5)
            self._check_open()
            for answer in done:
                handle = pending.pop(answer)
                results.append((handle, self._outcome(answer, handle)))
            if done:
                continue
            if self._reservation is not None and (nodes := self._reservation.lost_nodes()):
                raise NodeLostError(f"node {min(nodes)[:8]} left the cluster")
            for handle in pending.values():
                if handle.is_lost or time.monotonic() > give_up:
                    raise self._lose(handle, "did not start in time")
        return results

    def _outcome(self, answer: ActorCall, handle: WorkerHandle) -> Any:
        try:
            result = result_of(answer)
        except WorkerLostError as error:
            raise self._lose(handle, f"died while starting ({error})") from error
        if isinstance(result, HeteroError):
            raise result
        return result

    def _shares_memory(self, node: str | None, other: str | None) -> bool:
        kind = self._resources.link_between(node, other)
        return self.options.shared_memory and kind == "shared-memory"

    def _link_caller(self, handle: WorkerHandle) -> None:
        is_near = self._shares_memory(handle.replica.node, self._resources.caller_node)
        link = handle.started.endpoint if is_near else RayLink(handle.actor, self.transport.deliver)
        self.transport.link(handle.replica.address, link)

    def _peers_of(self, handle: WorkerHandle) -> dict[str, Any]:
        is_near = partial(self._shares_memory, handle.replica.node)
        peers = {
            address: peer.started.endpoint if is_near(peer.replica.node) else peer.actor
            for address, peer in self.handles.items()
            if peer is not handle
        }
        caller = self.transport.endpoint if is_near(self._resources.caller_node) else None
        return peers | {CALLER_ADDRESS: caller}

    def _dismiss(self, handles: Sequence[WorkerHandle]) -> None:
        for handle in handles:
            handle.dismiss()
        for handle in handles:
            handle.wait_until_gone(is_local=handle.replica.node == self._resources.caller_node)

    def _dispatch(self, message: Message) -> None:
        header, _ = message
        if type(header) is Forward:
            self.listener.on_message(message)
        elif isinstance(header, Failure) and header.spoilt is not None:
            self._lose(self.handles[header.spoilt], "spoilt its CUDA context", header)
        elif not self.calls.answer(message):
            self.listener.on_message(message)

    def _lose(
        self, handle: WorkerHandle, cause: str, culprit: Failure | None = None
    ) -> WorkerLostError:
        address = handle.replica.address
        error = WorkerLostError(f"worker '{address}' {cause}")
        with self._lock:
            if self._closed or handle.is_lost or self.handles[address] is not handle:
                return error
            handle.is_lost = True
            self.lost[address] = error
        self.listener.on_loss(error, culprit)
        if culprit is not None:
            self.calls.answer((culprit, NOTHING))
        self.calls.fail(error, address)
        return error

    def _tick(self) -> None:
        # The heartbeat finds a hung worker sooner. This is for an answer that went astray, as it
        # does when an interrupt meets the thread that reads it.
        self.calls.expire(2 * self.options.timeout + GRACE_SECONDS)
        self.listener.on_tick()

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
        self.calls.fail(fault)
        self.listener.on_fault(fault)

    def _check_open(self) -> None:
        if self._fault is not None:
            raise self._fault.again()
        if self._closed:
            raise UnavailableError("the workers are closed")
        if not is_ray_running():  # any further use of Ray would start a new one, unasked
            raise UnavailableError("Ray was shut down under the workers")
