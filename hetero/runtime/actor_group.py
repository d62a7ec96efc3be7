"""Workers as Ray actors: reserved together, linked to each other, replaced and ended."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hetero.actors.actor import ActorConfig
from hetero.actors.autoscaling import WaitLimits, wait_for_room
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
from hetero.actors.reservation import NotGrantedError, Reservation
from hetero.errors import HeteroError, UnavailableError, WorkerLostError
from hetero.runtime.deployment import Deployment
from hetero.runtime.runs import Deadline
from hetero.runtime.worker_group import GroupOptions, NodeLostError, WorkerGroup
from hetero.scheduler import plan
from hetero.transport.messages import Failure
from hetero.transport.meter import Reading
from hetero.transport.transport import CALLER_ADDRESS
from hetero.transport.values import NOTHING
from hetero.worker.threads.cores import ThreadPlan

logger = logging.getLogger(__name__)

_START_SECONDS = 600.0  # modules may have to download their weights


class ActorGroup(WorkerGroup):
    def __init__(
        self, deployment: Deployment, connection: Connection, options: GroupOptions
    ) -> None:
        self.handles: dict[str, WorkerHandle] = {}
        self._connection = connection
        self._reservation: Reservation | None = None
        limits = WaitLimits(options.wait_for_nodes, options.wait_for_nodes)
        super().__init__(deployment, self._find_plan(deployment, options, limits), options)

    def assemble(self) -> None:
        """Reserve the bundles and start every replica of every worker."""
        workers, bundles = self.plan.workers, self.plan.bundles
        self._resources = self._connection.resources()
        with self._lock:
            self._check_open()
            self._reservation = Reservation(bundles, self._resources.nodes)
        here = self._resources.caller_node
        self.inbox.gets_all_answers = all(self._shares_memory(b.node, here) for b in bundles)
        far = {bundle.node for bundle in bundles} - {here}
        check_nodes([node for node in self._resources.nodes if node.id in far], self._check_open)
        self._start([(worker, replica) for worker in workers for replica in worker.replicas])

    def replace(self, addresses: Collection[str]) -> None:
        handles = [self.handles[address] for address in addresses]
        self._dismiss(handles)
        self._start([(handle.worker, handle.replica) for handle in handles])

    def relocate(self, check_open: Callable[[], None]) -> None:
        """A pipeline on a fallback waits for no GPU."""
        had_gpu, options = any(bundle.gpus for bundle in self.plan.bundles), self.options
        deadline = Deadline(max(options.wait_for_nodes, options.timeout))
        self.disband()
        while True:
            first_gpu = min(options.wait_for_nodes, deadline.left) if had_gpu else 0.0
            limits = WaitLimits(deadline.left, first_gpu, check_open)
            self.plan = self._find_plan(self.deployment, options, limits)
            try:
                return self.assemble()
            except NotGrantedError:  # others that lost the node are quick too
                if deadline.left == 0:
                    raise

    def disband(self) -> None:
        with self._lock:
            handles = list(self.handles.values())
            reservation, self._reservation = self._reservation, None
        self._dismiss(handles)
        if reservation is not None:
            reservation.release()

    def describe(self) -> list[dict[str, Any]]:
        return [handle.describe() for handle in list(self.handles.values())]

    def silent(self) -> list[str]:
        return [address for address, handle in list(self.handles.items()) if handle.is_silent]

    def readings(self, timeout: float) -> dict[str, Reading]:
        """A worker that does not answer in time shows its last totals, and nothing recent."""
        handles, fresh = dict(self.handles), {}
        if self._refusal is None and is_ray_running():
            alive = {
                address: handle for address, handle in handles.items() if address not in self.lost
            }
            fresh = read_meters(alive, timeout)
        readings = {CALLER_ADDRESS: self.transport.meter.read()}
        for address, handle in handles.items():
            if (now := fresh.get(address)) is None:
                readings[address] = Reading().after(handle.totals())
            else:
                readings[address] = replace(handle.totals(), spans=now.spans, memory=now.memory)
        return readings

    def _find_plan(
        self, deployment: Deployment, options: GroupOptions, limits: WaitLimits
    ) -> plan.Plan:
        def fit(resources: plan.Resources) -> plan.Plan:
            if not options.shared_memory:
                resources = replace(resources, shared_memory=False)
            return deployment.schedule(resources)

        label, requests, fallback = deployment.label, deployment.requests, deployment.fallback
        return wait_for_room(self._connection, label, requests, fallback, fit, limits)

    def _start(self, places: Sequence[tuple[plan.Worker, plan.Replica]]) -> None:
        with self._lock:
            self._check_open()
            handles = [self._launch(worker, replica) for worker, replica in places]
            self.handles |= {handle.replica.address: handle for handle in handles}
        set_up = self.deployment.set_up and partial(self.deployment.set_up, self.plan)
        building = {handle.start(set_up): handle for handle in handles}
        for handle, started in self._await(building):
            handle.started = started
            if started.device == "cpu" != handle.worker.device:
                logger.warning("worker '%s' has no GPU and runs on the CPU", handle.replica.address)
        for handle in handles:
            self._link_caller(handle)
        self._await(
            {handle.link(self._peers_of(handle)): handle for handle in self.handles.values()}
        )
        for handle in handles:
            self.lost.pop(handle.replica.address, None)
            handle.watch(
                self.options.timeout,
                self.compile_time,
                self._dispatch,
                self._lose,
                self._break_down,
            )

    def _launch(self, worker: plan.Worker, replica: plan.Replica) -> WorkerHandle:
        assert self._reservation is not None
        replicas = [other for worker in self.plan.workers for other in worker.replicas]
        neighbours = sum(other.node == replica.node for other in replicas)
        cpus = sum(node.cpus for node in self._resources.nodes if node.id == replica.node)
        hands_over = bool(worker.part_of) or any(
            w.part_of == worker.name for w in self.plan.workers
        )
        config = ActorConfig(
            worker.name,
            replica.address,
            worker.replicas.index(replica),
            ThreadPlan(
                replica.threads, neighbours, replica.has_declared_cpus, int(cpus), hands_over
            ),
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

    def _on_failure(self, failure: Failure) -> None:
        if failure.spoilt is None:
            super()._on_failure(failure)
        else:
            self._lose(self.handles[failure.spoilt], "spoilt its CUDA context", failure)

    def _lose(
        self, handle: WorkerHandle, cause: str, culprit: Failure | None = None
    ) -> WorkerLostError:
        """A model and its parts have state in common, so they are lost together."""
        address = handle.replica.address
        error = WorkerLostError(f"worker '{address}' {cause}")
        with self._lock:
            if self._refusal or handle.is_lost or self.handles[address] is not handle:
                return error
            family = [
                other for other in self.handles.values() if _model_of(other) == _model_of(handle)
            ]
            for member in family:
                member.is_lost = True
                self.lost[member.replica.address] = error
        self.listener.on_loss(error, culprit)
        if culprit is not None:
            self.calls.answer(culprit, NOTHING)
        for member in family:
            self.calls.fail(error, member.replica.address)
        return error

    def _check_open(self) -> None:
        super()._check_open()
        if not is_ray_running():  # any further use of Ray would start a new one, unasked
            raise UnavailableError("Ray was shut down under the workers")


def _model_of(handle: WorkerHandle) -> tuple[str, int]:
    worker = handle.worker
    return worker.part_of or worker.name, worker.replicas.index(handle.replica)
