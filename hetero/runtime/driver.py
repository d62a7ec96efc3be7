"""The driver: all that a pipeline or a split model uses to reach its workers."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from hetero.actors.autoscaling import WaitLimits
from hetero.actors.cluster import connect
from hetero.runtime.dispatcher import Dispatcher
from hetero.runtime.placement import Deployment, Placement
from hetero.runtime.runs import Run
from hetero.runtime.supervisor import Supervisor
from hetero.runtime.waiting import LoopWaiter, Waiter, future_of
from hetero.runtime.worker_group import GroupOptions, WorkerGroup
from hetero.scheduler import Plan

P = ParamSpec("P")
Result = TypeVar("Result")


class Driver:
    """Starts the workers, and gives them two kinds of work. Any thread may use it.

    A run passes through the plan's stages, and the `dispatcher` decides when and on which replicas.
    A call is one function on one worker, and goes at once. The `supervisor` replaces lost workers.
    """

    def __init__(self, deployment: Deployment, address: str | None, options: GroupOptions) -> None:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(connect(address))
            self._placement = Placement(deployment, connection, options.shared_memory)
            self._placement.find(WaitLimits(options.wait_for_nodes, options.wait_for_nodes))
            self.workers = WorkerGroup(connection, deployment.set_up, options)
            self.dispatcher = Dispatcher(self.workers, self.plan)
            self.supervisor = Supervisor(self._placement, self.workers, self.dispatcher)
            stack.callback(self.supervisor.wait_for_recovery)  # it must be out of Ray by its end
            stack.callback(self.workers.close)
            self.workers.assemble(self.plan)
            self.workers.listener = self.supervisor
            self.workers.check_none_is_lost()
            self._closing = stack.pop_all()
        self.on_loop = LoopWaiter(self.dispatcher)

    @property
    def plan(self) -> Plan:
        return self._placement.plan

    @property
    def replicas(self) -> list[list[str]]:
        """The addresses of each worker's actors."""
        return [[each.address for each in worker.replicas] for worker in self.plan.workers]

    def close(self) -> None:
        self.supervisor.close()
        self._closing.close()

    def start(self, run: Run, is_exclusive: bool = False) -> Waiter[Any]:
        """With `is_exclusive`, for the holder of a pause, it goes ahead of all that wait."""
        waiter = self._waiter(partial(self.dispatcher.withdraw, run))
        submit = self.dispatcher.submit_now if is_exclusive else self.dispatcher.submit
        submit(run, waiter.end)
        return waiter

    def submit(self, run: Run) -> Future[Any]:
        """Cancelling the future withdraws the run."""
        return future_of(self.dispatcher, run)

    def call(
        self,
        address: str,
        function: Callable[Concatenate[Any, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Waiter[Result]:
        """Start a function on a worker, as `hetero.worker.calls` says. Calls keep their order."""
        releases = self.dispatcher.send_releases(but_for=address)
        id = next(self.workers.ids)
        waiter = self._waiter(partial(self.workers.calls.discard, id))
        self.workers.call(id, address, function, (args, kwargs), waiter.end, releases)
        return waiter

    def call_each(
        self,
        addresses: Iterable[str],
        function: Callable[Concatenate[Any, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Result]:
        """The same call on several workers at once, and their results."""
        waiters = [self.call(address, function, *args, **kwargs) for address in addresses]
        return [waiter.wait() for waiter in waiters]

    def _waiter(self, withdraw: Callable[[], None]) -> Waiter[Any]:
        return Waiter(self.workers.inbox, self._awaits_one_answer, withdraw)

    def _awaits_one_answer(self) -> bool:
        return self.workers.is_near and len(self.workers.calls) + self.dispatcher.count == 1
