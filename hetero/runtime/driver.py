"""The driver: all that a pipeline or a split model uses to reach its workers."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from hetero.runtime.deployment import Deployment
from hetero.runtime.dispatcher import Dispatcher
from hetero.runtime.in_process import InProcessGroup
from hetero.runtime.runs import Run
from hetero.runtime.supervisor import Supervisor
from hetero.runtime.waiting import LoopWaiter, RunFuture, Waiter
from hetero.runtime.worker_group import GroupOptions, WorkerGroup
from hetero.scheduler import Plan
from hetero.worker.calls import Caller

P = ParamSpec("P")
Result = TypeVar("Result")


class Driver(Caller):
    """Starts the workers, and gives them two kinds of work. Any thread may use it.

    A run passes through the plan's stages, and the `dispatcher` decides when and on which replicas.
    A call is one function on one worker, and goes at once. The `supervisor` replaces lost workers.
    """

    def __init__(self, deployment: Deployment, address: str | None, options: GroupOptions) -> None:
        with contextlib.ExitStack() as stack:
            self.workers = _open_group(deployment, address, options, stack)
            self.dispatcher = Dispatcher(self.workers, self.plan)
            self.supervisor = Supervisor(self.workers, self.dispatcher)
            stack.callback(self.supervisor.wait_for_recovery)  # it must be out of Ray by its end
            stack.callback(self.workers.close)
            self.workers.assemble()
            self.workers.listener = self.supervisor
            self.workers.check_none_is_lost()
            self._closing = stack.pop_all()
        self.on_loop = LoopWaiter(self.dispatcher)
        self.ids, self.at_each_tick = self.workers.ids, self.dispatcher.at_each_tick

    @property
    def plan(self) -> Plan:
        return self.workers.plan

    @property
    def replicas(self) -> list[list[str]]:
        """The addresses of each worker's actors."""
        return [[replica.address for replica in worker.replicas] for worker in self.plan.workers]

    @property
    def first_replicas(self) -> list[str]:
        return [worker.replicas[0].address for worker in self.plan.workers]

    def close(self) -> None:
        self.supervisor.close()
        self._closing.close()

    def start(self, run: Run, is_exclusive: bool = False) -> Waiter[Any]:
        """With `is_exclusive`, within `dispatcher.paused`, it goes ahead of all that wait."""
        waiter: Waiter[Any] = Waiter(self.workers.inbox, self.dispatcher.withdraw, run)
        submit = self.dispatcher.submit_now if is_exclusive else self.dispatcher.submit
        submit(run, waiter.end)
        try:
            self.workers.work()
        except BaseException:  # an interrupt
            self.dispatcher.withdraw(run)
            raise
        return waiter

    def submit(self, run: Run) -> Future[Any]:
        """Cancelling the future withdraws the run."""
        future = RunFuture(self.dispatcher, run)
        future.submit()
        try:
            self.workers.work()
        except BaseException:  # an interrupt
            future.cancel()
            raise
        return future

    def call(
        self,
        address: str,
        function: Callable[Concatenate[Any, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Waiter[Result]:
        workers, id = self.workers, next(self.ids)
        waiter: Waiter[Result] = Waiter(workers.inbox, workers.calls.discard, id)
        workers.call(id, address, function, (args, kwargs), waiter.end)
        workers.work()
        return waiter

    def collect(
        self,
        addresses: Iterable[str],
        function: Callable[Concatenate[Any, P], dict[str, Result]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> dict[str, Result]:
        """`call_each` for a function that gives a dict, with the dicts merged."""
        shares = self.call_each(addresses, function, *args, **kwargs)
        return {name: value for share in shares for name, value in share.items()}

    def release_later(self, handle: int, address: str) -> None:
        self.workers.release_later(handle, address)


def _open_group(
    deployment: Deployment, address: str | None, options: GroupOptions, stack: contextlib.ExitStack
) -> WorkerGroup:
    if options.in_process:
        return InProcessGroup(deployment, options)
    # Only now, since Ray is slow to import.
    from hetero.actors.cluster import connect
    from hetero.runtime.actor_group import ActorGroup

    return ActorGroup(deployment, stack.enter_context(connect(address)), options)
