"""A split model's use of the driver, and which of its calls outdate the caller's copies."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, pairwise
from typing import Any

from hetero.errors import SpecError, UnavailableError, WorkerLostError
from hetero.runtime.closing import Closer
from hetero.runtime.driver import Driver
from hetero.runtime.placement import Deployment
from hetero.runtime.worker_group import GroupOptions
from hetero.scheduler import Plan, Resources, WorkerRequest, fallback_notes, place
from hetero.worker.optimizer_shard import OptimizerShards, ShardCall
from hetero.worker.threads import stop_idle_threads

logger = logging.getLogger("hetero.split.team")  # its released name


class SplitWorkers:
    """It closes when nothing refers to it any more. A worker's address is its device."""

    def __init__(
        self,
        modules: Mapping[str, Sequence[str]],
        fallback: str | None,
        address: str | None,
        timeout: float,
    ) -> None:
        """`modules` are the paths that each device is to hold."""
        if fallback not in (None, "cpu"):
            raise SpecError(f"fallback must be 'cpu' or None, not {fallback!r}", "fallback")
        deployment = _deployment_of(modules, fallback)
        deployment.check_fits_here(address)
        self.epoch = 0  # changes after anything that may have changed a worker's tensors
        self.before_changes: list[Callable[[], None]] = []
        self._epochs = count(1)
        options = GroupOptions(timeout, may_fall_back=fallback is not None)
        with contextlib.ExitStack() as stack:
            self.driver = Driver(deployment, address, options)
            stack.callback(self.driver.close)
            self._closer = Closer(self, stack.pop_all())
        self._on_our_cores = (
            {each.name for each in self.driver.plan.workers if each.device == "cpu"}
            if self.driver.workers.is_near
            else set()
        )
        for note in fallback_notes(self.driver.plan.workers):
            logger.warning(note)

    def close(self) -> None:
        self._closer.close()

    def make_room(self, address: str) -> None:
        """Before a worker computes, on cores where this process's idle threads may be spinning."""
        if address in self._on_our_cores:
            stop_idle_threads()

    def note_change(self) -> None:
        self.epoch = next(self._epochs)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Around the sending of whatever may use or change the workers' tensors."""
        for prepare in self.before_changes:
            prepare()
        try:
            with self.explaining_absence():
                yield
        finally:
            self.note_change()

    @contextlib.contextmanager
    def explaining_absence(self) -> Iterator[None]:
        try:
            yield
        except WorkerLostError as error:
            raise WorkerLostError(
                f"{error}, and its weights went with it; build and split the model again, and load "
                "your last checkpoint"
            ) from None
        except UnavailableError:
            if self.driver.supervisor.state != "closed":
                raise
            raise UnavailableError(
                "this model's workers are closed, and its remote weights went with them; to keep "
                "using a model, call hetero.gather(model) instead of close()"
            ) from None

    # What `hetero.Optimizer` needs of its weights' owner.

    def ask(self, call: ShardCall) -> list[Any]:
        with self.changing():
            addresses = list(self.driver.workers.handles)
            return self.driver.call_each(addresses, OptimizerShards.perform, call)

    update = check = ask  # unlike a pipeline, a split model has no replicas to keep alike

    @property
    def losses(self) -> int:
        return self.driver.dispatcher.losses


def _deployment_of(modules: Mapping[str, Sequence[str]], fallback: str | None) -> Deployment:
    """The model's own code is the schedule, so its plan has no stages."""
    requests = [WorkerRequest(name, name, tuple(paths)) for name, paths in modules.items()]
    neighbours = list(pairwise(modules))

    def schedule(resources: Resources) -> Plan:
        workers, bundles = place(requests, resources, fallback=fallback, neighbours=neighbours)
        return Plan("model", workers, (), (), bundles)

    return Deployment("the model", requests, fallback, schedule)
