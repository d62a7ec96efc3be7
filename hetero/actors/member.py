"""One actor as its caller sees it: a handle, a heartbeat, and a way to end it."""

import contextlib
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
import ray
from ray.exceptions import GetTimeoutError

from hetero.actors.actor import (
    CONCURRENCY_GROUPS,
    POLL_SECONDS,
    CpuActor,
    GpuActor,
    Orders,
    Started,
)
from hetero.actors.exchange import Message
from hetero.actors.links.through_ray import fetch, read
from hetero.actors.meter import Reading
from hetero.scheduler.plan import Replica, Worker

_LEAST_SILENCE_SECONDS = 5.0


@cache
def _remote(actor_class: type) -> Any:
    return ray.remote(concurrency_groups=CONCURRENCY_GROUPS, enable_task_events=False)(actor_class)


class Member:
    started: Started

    def __init__(
        self,
        worker: Worker,
        replica: Replica,
        orders: Orders,
        options: dict[str, Any],
        predecessor: "Member | None",
    ) -> None:
        self.worker = worker
        self.replica = replica
        actor_class = CpuActor if worker.device == "cpu" else GpuActor
        self.handle = _remote(actor_class).options(**options).remote(orders)
        self.is_lost = False
        self._dismissed = False
        self._watcher: threading.Thread | None = None
        self._inherited = Reading() if predecessor is None else predecessor.totals()
        self._latest = Reading()
        self._noting = threading.Lock()

    def totals(self) -> Reading:
        """Of this actor, as far as it has told them, and of all that it replaced."""
        return self._latest.after(self._inherited)

    def note(self, reading: Reading) -> None:
        with self._noting:
            if not self._dismissed and reading.taken > self._latest.taken:
                self._latest = reading

    def describe(self) -> dict[str, Any]:
        """`pid` is None while the actor is starting."""
        started = getattr(self, "started", None)
        return {
            "name": self.worker.name,
            "replica": self.worker.replicas.index(self.replica),
            "declared_device": self.worker.declared_device,
            "device": "cpu" if started and started.device == "cpu" else self.worker.device,
            "node": self.replica.node,
            "pid": started and started.pid,
            "modules": list(self.worker.modules),
        }

    def watch(
        self,
        timeout: float,
        on_message: Callable[[Message], None],
        on_loss: Callable[["Member", str], object],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        """Poll from a thread, for frames and for signs of life, until dismissed or lost."""

        def run() -> None:
            cause = None
            try:
                while cause is None and not self._dismissed:
                    cause = self._poll(timeout, on_message)
                if cause is not None and not self._dismissed:
                    on_loss(self, cause)
            except BaseException as error:  # without this thread, no death or hang would show
                on_fault(error)

        name = f"hetero-{self.replica.address}"
        self._watcher = threading.Thread(target=run, name=name, daemon=True)
        self._watcher.start()

    def dismiss(self) -> None:
        with self._noting:
            self._dismissed = True
        if ray.is_initialized():
            ray.kill(self.handle)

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

    def _poll(self, timeout: float, on_message: Callable[[Message], None]) -> str | None:
        """Why the actor is lost, or None. Ray reports a death, but never a hang."""
        if not ray.is_initialized():
            return "ended with Ray"
        silence = max(timeout, _LEAST_SILENCE_SECONDS) + POLL_SECONDS
        try:
            letters, busy_seconds, totals = ray.get(self.handle.poll.remote(), timeout=silence)
            frames = [fetch(letter, silence) for letter in letters]
        except GetTimeoutError:
            return f"gave no sign of life for {silence:g} s"
        except Exception:  # Ray has many names for an actor, a node or a session that is gone
            return "died"
        if totals is not None:
            self.note(totals)
        for frame in frames:
            on_message(read(frame))
        return f"hung for more than {timeout:g} s" if busy_seconds > timeout else None
