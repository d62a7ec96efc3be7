"""Workers as objects in the caller's own process, for debuggers and profilers.

They are the same workers, and exchange the same frames. But they have no threads: whoever sends
them work then does it, one task after another, until none is left.
"""

import contextlib
import os
import random
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from hetero import compat
from hetero.errors import ModuleError
from hetero.runtime.deployment import Deployment
from hetero.runtime.worker_group import GroupOptions, WorkerGroup
from hetero.scheduler import Resources, plan
from hetero.transport.frames import Frame, read
from hetero.transport.meter import Meter, Reading
from hetero.transport.transport import CALLER_ADDRESS, Message, Transport
from hetero.worker.context import WorkerContext
from hetero.worker.threads.cores import count_cores
from hetero.worker.worker import Worker

_computing = threading.RLock()  # for all groups, as they share torch's generators


class _Link:
    kind: plan.LinkKind = "in-process"

    def __init__(self, deliver: Callable[[Message], None]) -> None:
        self._deliver = deliver

    def send(self, frame: Frame, size: int) -> None:
        with torch.inference_mode(False):
            self._deliver(read(frame))

    def close(self) -> None:
        pass


class _Transport(Transport):
    """A worker that waits for a peer lets the others work meanwhile."""

    let_others_work: Callable[[], None]

    def receive(self, timeout: float | None) -> list[Message]:
        if timeout is None:
            self.let_others_work()
            if not self.has_deliveries:
                raise ModuleError("it waits for a worker that is itself waiting, in this process")
        return super().receive(0)


class InProcessGroup(WorkerGroup):
    def __init__(self, deployment: Deployment, options: GroupOptions) -> None:
        self._workers: dict[str, Worker] = {}
        self._busy: set[Worker] = set()
        self._answers: deque[Message] = deque()
        super().__init__(deployment, deployment.schedule(resources_of_process()), options)

    def assemble(self) -> None:
        self.replace(self.addresses)

    def replace(self, addresses: Collection[str]) -> None:
        with _computing, _as_in_a_new_process():
            self._end(addresses)
            for worker in self.plan.workers:
                for replica in worker.replicas:
                    if replica.address in addresses:
                        self._build(worker, replica)
            ends = {address: built.context.transport for address, built in self._workers.items()}
            for transport in (self.transport, *ends.values()):
                transport.link(CALLER_ADDRESS, _Link(self._answers.append))
                for address, peer in ends.items():
                    transport.link(address, _Link(peer.deliver))

    def relocate(self, check_open: Callable[[], None]) -> None:
        self.assemble()

    def disband(self) -> None:
        with _computing:
            self._end(self.addresses)

    def describe(self) -> list[dict[str, Any]]:
        return [
            worker.describe(replica) | {"pid": os.getpid()}
            for worker in self.plan.workers
            for replica in worker.replicas
        ]

    def readings(self, timeout: float) -> dict[str, Reading]:
        ends = [
            self.transport,
            *(worker.context.transport for worker in list(self._workers.values())),
        ]
        return {end.address: end.meter.read() for end in ends}

    def work(self) -> None:
        with _computing, _as_in_a_new_process():
            is_busy = True
            while is_busy:
                stepped = [self._step(worker) for worker in list(self._workers.values())]
                is_busy = any(stepped) or bool(self._answers)
                while self._answers:
                    self._dispatch(self._answers.popleft())

    def _tick(self) -> None:
        super()._tick()
        transports = [worker.context.transport for worker in list(self._workers.values())]
        # Releases, and runs that a pause held back, are sent with nobody to do them.
        if any(transport.has_deliveries for transport in transports) and _computing.acquire(
            blocking=False
        ):
            try:
                self.work()
            finally:
                _computing.release()

    def _step(self, worker: Worker) -> bool:
        if worker in self._busy:
            return False
        context = worker.context
        self._busy.add(worker)
        try:
            with torch.cuda.device(context.device if context.is_on_gpu else -1):
                return worker.step()
        finally:
            self._busy.remove(worker)

    def _build(self, worker: plan.Worker, replica: plan.Replica) -> None:
        transport = _Transport(replica.address, self._secret, Meter(self.options.traces))
        transport.let_others_work = self.work
        number, device = worker.replicas.index(replica), self._device_of(replica)
        context = WorkerContext(worker.name, number, transport, device, is_in_process=True)
        self._workers[replica.address] = built = Worker(context)
        if self.deployment.set_up is not None:
            self.deployment.set_up(self.plan, built)

    def _device_of(self, replica: plan.Replica) -> torch.device:
        with_gpus = [number for number, bundle in enumerate(self.plan.bundles) if bundle.gpus]
        if replica.bundle in with_gpus:
            return torch.device("cuda", with_gpus.index(replica.bundle))
        return torch.device("cpu")

    def _end(self, addresses: Collection[str]) -> None:
        for address in self._workers.keys() & addresses:
            context = self._workers.pop(address).context
            context.member.leave()
            context.transport.close()


def resources_of_process() -> Resources:
    cpus, gpus = count_cores(), torch.cuda.device_count()
    node = plan.Node("local", cpus, gpus, cpus, gpus)
    return Resources((node,), node.id, in_process=True)


@contextlib.contextmanager
def _as_in_a_new_process() -> Iterator[None]:
    """The caller's modes do not reach the workers, nor theirs and their seeds the caller."""
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        while hooks := compat.saved_tensor_hooks():  # a checkpoint's
            compat.pop_saved_tensor_hooks()
            stack.callback(compat.push_saved_tensor_hooks, *hooks)
        yield
