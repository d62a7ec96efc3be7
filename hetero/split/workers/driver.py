"""A split model's use of the driver."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from hetero.errors import SpecError, UnavailableError, WorkerLostError
from hetero.runtime.closing import Closer
from hetero.runtime.deployment import Deployment
from hetero.runtime.driver import Driver
from hetero.runtime.worker_group import NO_TIMEOUT, GroupOptions
from hetero.scheduler import Plan, Resources, WorkerRequest, fallback_notes, place
from hetero.spec.fields import device_of_place
from hetero.split.workers.parts import PartWorkers
from hetero.worker.threads.choosing import stop_idle_threads
from hetero.worker.training.optimizer_shard import OptimizerShards, ShardCall

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitOptions:
    """The keywords that `distribute` and `remote` have in common."""

    fallback: str | None
    address: str | None
    timeout: float
    in_process: bool
    snapshot_every: int | None = None

    def __post_init__(self) -> None:
        if self.fallback not in (None, "cpu"):
            raise SpecError(f"fallback must be 'cpu' or None, not {self.fallback!r}", "fallback")
        every = self.snapshot_every
        if every is not None and not (type(every) is int and every > 0):
            raise SpecError(
                f"snapshot_every is {every!r:.60}; give a number of optimizer steps from 1 up",
                "snapshot_every",
            )


class SplitWorkers(PartWorkers):
    """It closes when nothing refers to it any more. A worker's address is its device."""

    recover: Callable[[WorkerLostError], WorkerLostError] | None = None
    """Mends a loss, and gives the error that tells the user of it."""

    def __init__(self, modules: Mapping[str, Sequence[str]], split: SplitOptions) -> None:
        """`modules` are the paths that each device is to hold."""
        deployment = _deployment_of(modules, split.fallback)
        if not split.in_process:
            deployment.check_fits_here(split.address)
        options = GroupOptions(
            NO_TIMEOUT if split.in_process else split.timeout,
            may_fall_back=split.fallback is not None,
            in_process=split.in_process,
        )
        with contextlib.ExitStack() as stack:
            self.driver = Driver(deployment, split.address, options)
            stack.callback(self.driver.close)
            self.resources = stack.pop_all()
        super().__init__(self.driver)
        self.keeps_results = not split.in_process
        self._closer = Closer(self, self.resources)
        self._last_thread = threading.get_ident()
        self._on_our_cores = (
            {worker.name for worker in self.driver.plan.workers if worker.device == "cpu"}
            if self.driver.workers.is_near
            else set()
        )
        for note in fallback_notes(self.driver.plan.workers):
            logger.warning(note)

    def close(self) -> None:
        self._closer.close()

    def make_room(self, address: str) -> None:
        """This process's idle threads may be spinning on its cores."""
        if address in self._on_our_cores:
            stop_idle_threads()

    def has_all_cores(self, address: str) -> bool:
        """A thread waits for each of its calls, so they overlap only if several threads call."""
        last, self._last_thread = self._last_thread, threading.get_ident()
        shares_cores = address in self._on_our_cores and len(self._on_our_cores) > 1
        return shares_cores and last == self._last_thread

    @contextlib.contextmanager
    def explaining_absence(self) -> Iterator[None]:
        try:
            yield
        except WorkerLostError as error:
            if self.recover is not None:
                raise self.recover(error) from None
            raise WorkerLostError(
                f"{error}, and its weights went with it; build and split the model again, and load "
                "your last checkpoint (with snapshot_every, distribute does that itself)"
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
            addresses = self.driver.workers.addresses
            return self.driver.call_each(addresses, OptimizerShards.perform, call)

    update = check = ask  # unlike a pipeline, a split model has no replicas to keep alike

    @property
    def losses(self) -> int:
        return self.driver.dispatcher.losses


def _deployment_of(modules: Mapping[str, Sequence[str]], fallback: str | None) -> Deployment:
    """The model's own code is the schedule, so its plan has no stages."""
    requests = [
        WorkerRequest(name, device_of_place(name), tuple(paths)) for name, paths in modules.items()
    ]
    neighbours = list(pairwise(modules))

    def schedule(resources: Resources) -> Plan:
        workers, bundles = place(requests, resources, fallback=fallback, neighbours=neighbours)
        return Plan("model", workers, (), (), bundles)

    return Deployment("the model", requests, fallback, schedule)
