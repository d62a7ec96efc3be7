"""One actor as its caller sees it: a handle, a heartbeat, and a way to end it."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import cloudpickle
import psutil
import ray
from ray.exceptions import GetTimeoutError, RayError

from hetero.actors.actor import (
    CONCURRENCY_GROUPS,
    POLL_SECONDS,
    ActorConfig,
    CpuActor,
    GpuActor,
    Started,
)
from hetero.actors.ray_link import fetch
from hetero.errors import WorkerLostError
from hetero.scheduler.plan import Replica, Worker
from hetero.transport.frames import read
from hetero.transport.meter import Reading
from hetero.transport.transport import Message
from hetero.worker.compile_time import CompileTime

_LEAST_SILENCE_SECONDS = 5.0

ActorCall = Any
"""Ray's reference to the result of an actor's method."""


@cache
def _remote(actor_class: type) -> Any:
    return ray.remote(concurrency_groups=CONCURRENCY_GROUPS, enable_task_events=False)(actor_class)


class WorkerHandle:
    started: Started

    def __init__(
        self,
        worker: Worker,
        replica: Replica,
        config: ActorConfig,
        options: dict[str, Any],
        predecessor: "WorkerHandle | None",
    ) -> None:
        self.worker = worker
        self.replica = replica
        actor_class = CpuActor if worker.device == "cpu" else GpuActor
        self.actor = _remote(actor_class).options(**options).remote(config)
        self.is_lost = False
        self._dismissed = False
        self._last_heard = time.monotonic()
        self._watcher: threading.Thread | None = None
        self._inherited = Reading() if predecessor is None else predecessor.totals()
        self._latest = Reading()
        self._noting = threading.Lock()

    @property
    def is_silent(self) -> bool:
        """Its heartbeat is overdue, though it may not count as lost until the timeout is up."""
        return time.monotonic() - self._last_heard > POLL_SECONDS + _LEAST_SILENCE_SECONDS

    def totals(self) -> Reading:
        """Of this actor, as far as it has told them, and of all that it replaced."""
        return self._latest.after(self._inherited)

    def note(self, reading: Reading) -> None:
        with self._noting:
            if not self._dismissed and reading.taken > self._latest.taken:
                self._latest = reading

    def start(self, set_up: Callable[[Any], None] | None) -> ActorCall:
        """Builds the worker, and gives `Started`."""
        return self.actor.start.remote(cloudpickle.dumps(set_up))

    def link(self, peers: dict[str, Any]) -> ActorCall:
        return self.actor.link.remote(peers)

    def describe(self) -> dict[str, Any]:
        """`pid` is None while the actor is starting."""
        started = getattr(self, "started", None)
        return self.worker.describe(self.replica) | {
            "device": "cpu" if started and started.device == "cpu" else self.worker.device,
            "pid": started and started.pid,
        }

    def watch(
        self,
        timeout: float,
        compile_time: CompileTime,
        on_message: Callable[[Message], None],
        on_loss: Callable[["WorkerHandle", str], object],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        """Poll from a thread, for frames and for signs of life, until dismissed or lost."""

        def run() -> None:
            cause = None
            try:
                while cause is None and not self._dismissed:
                    cause = self._poll(timeout, compile_time, on_message)
                    self._last_heard = time.monotonic()
                if cause is not None and not self._dismissed:
                    on_loss(self, cause)
            except BaseException as error:  # without this thread, no death or hang would show
                on_fault(error)
            finally:
                compile_time.note(self, False)

        self._last_heard = time.monotonic()
        name = f"hetero-{self.replica.address}"
        self._watcher = threading.Thread(target=run, name=name, daemon=True)
        self._watcher.start()

    def dismiss(self) -> None:
        with self._noting:
            self._dismissed = True
        if ray.is_initialized():
            ray.kill(self.actor)

    def wait_until_gone(self, is_local: bool) -> None:
        if self._watcher is None:
            return  # it never got as far as running a worker
        if is_local:
            self._end_process()
        if self._watcher is not threading.current_thread():
            self._watcher.join(2 * POLL_SECONDS)  # it must not be inside Ray when Ray shuts down

    def _end_process(self) -> None:
        """Ray's kill is a request, which a stopped process never hears."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.started.pid)
            if process.create_time() == self.started.born and psutil.wait_procs([process], 2)[1]:
                process.kill()
                process.wait(5)

    def _poll(
        self, timeout: float, compile_time: CompileTime, on_message: Callable[[Message], None]
    ) -> str | None:
        """Why the actor is lost, or None. Ray reports a death, but never a hang."""
        if not ray.is_initialized():
            return "ended with Ray"
        silence = max(timeout, _LEAST_SILENCE_SECONDS) + POLL_SECONDS
        try:
            queued, busy, is_compiling, totals = ray.get(self.actor.poll.remote(), timeout=silence)
            frames = [fetch(frame, silence) for frame in queued]
        except GetTimeoutError:
            return f"gave no sign of life for {silence:g} s"
        except Exception:  # Ray has many names for an actor, a node or a session that is gone
            return "died"
        compile_time.note(self, is_compiling)
        if totals is not None:
            self.note(totals)
        for frame in frames:
            on_message(read(frame))
        is_hung = busy > timeout and busy - compile_time.since(time.monotonic() - busy) > timeout
        return f"hung for more than {timeout:g} s" if is_hung else None


def is_ray_running() -> bool:
    return ray.is_initialized()


def first_finished(calls: Collection[ActorCall], timeout: float) -> list[ActorCall]:
    """One of the calls, or none if the time runs out."""
    return ray.wait(list(calls), timeout=timeout)[0]


def result_of(call: ActorCall) -> Any:
    """Of a finished call. A `WorkerLostError` has Ray's last line on the actor's death."""
    try:
        return ray.get(call)
    except RayError as error:
        raise WorkerLostError(str(error).strip().splitlines()[-1]) from error


def read_meters(handles: Mapping[str, WorkerHandle], timeout: float) -> dict[str, Reading]:
    """Of the actors that answer in time."""
    asked = {address: handle.actor.report.remote() for address, handle in handles.items()}
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=timeout)
    readings = {}
    for address, answer in asked.items():
        with contextlib.suppress(RayError):
            readings[address] = ray.get(answer, timeout=0)
            handles[address].note(readings[address])
    return readings
