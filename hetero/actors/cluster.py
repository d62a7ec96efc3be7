"""This process's connection to Ray, shared by all its pipelines, and what the cluster has."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Self

import ray
from ray._private.state import available_resources_per_node

from hetero.actors.embedded import embedded_ray
from hetero.errors import ClusterError, summarize
from hetero.scheduler.plan import Node, Resources

_HAS_SHARED_MEMORY = sys.platform == "linux"


class _Session:
    """A Ray session that hetero opened, kept by a thread of its own.

    Linux ends an embedded Ray with the thread that started it, and the user's may end sooner.
    Off the main thread, Ray also leaves the program's signal handlers alone.
    """

    current: "_Session | None" = None
    lock = threading.RLock()

    def __init__(self, address: str | None) -> None:
        self.is_embedded = address is None
        self.users = 0
        self._over = threading.Event()
        opened: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._keep, args=(address, opened), name="hetero-ray", daemon=True
        )
        self._thread.start()
        try:
            opened.result()
        except BaseException:
            self.end()
            raise
        atexit.register(self.end)

    def end(self) -> None:
        atexit.unregister(self.end)
        self._over.set()
        self._thread.join()

    def _keep(self, address: str | None, opened: Future[None]) -> None:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(embedded_ray() if address is None else _attached(address))
            except Exception as error:
                what = "start Ray" if address is None else f"reach the Ray cluster at {address}"
                opened.set_exception(ClusterError(f"cannot {what}: {summarize(error)}"))
                return
            opened.set_result(None)
            self._over.wait()


@contextlib.contextmanager
def _attached(address: str) -> Iterator[None]:
    ray.init(address, logging_level=logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


class Connection:
    """One claim on Ray. When the last is closed, a session that hetero opened ends."""

    def __init__(self, session: _Session | None) -> None:
        self._session = session
        self.is_embedded = session is not None and session.is_embedded

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with _Session.lock:
            session, self._session = self._session, None
            if session is not None:
                session.users -= 1
                if session.users == 0:
                    _Session.current = None
                    session.end()

    def worker_environment(self) -> dict[str, str]:
        """An embedded Ray has a private home, but modules expect the user's, with its caches."""
        return {"HOME": str(Path.home())} if self.is_embedded else {}

    def resources(self) -> Resources:
        free = available_resources_per_node()
        nodes = tuple(
            Node(
                id=node["NodeID"],
                cpus=node["Resources"].get("CPU", 0.0),
                gpus=node["Resources"].get("GPU", 0.0),
                free_cpus=free.get(node["NodeID"], {}).get("CPU", 0.0),
                free_gpus=free.get(node["NodeID"], {}).get("GPU", 0.0),
                host=node["NodeManagerHostname"],
                labels=node.get("Labels", {}),
            )
            for node in ray.nodes()
            if node["Alive"]
        )
        return Resources(nodes, ray.get_runtime_context().get_node_id(), _HAS_SHARED_MEMORY)


def connect(address: str | None = None) -> Connection:
    """Join the running Ray; else the one at `address` or RAY_ADDRESS; else start one, quietly."""
    with _Session.lock:
        if _Session.current is None and not ray.is_initialized():
            _Session.current = _Session(address or os.environ.get("RAY_ADDRESS") or None)
        if _Session.current is not None:
            _Session.current.users += 1
        return Connection(_Session.current)


def current_resources(address: str | None = None) -> Resources:
    """What `connect` would find. For an embedded Ray that is this machine, and nothing starts."""
    if ray.is_initialized() or address or os.environ.get("RAY_ADDRESS"):
        with connect(address) as connection:
            return connection.resources()
    import torch
    from ray._private.accelerators import NvidiaGPUAcceleratorManager
    from ray._private.utils import get_num_cpus

    cpus, gpus = get_num_cpus(), torch.cuda.device_count()
    accelerator = gpus and NvidiaGPUAcceleratorManager.get_current_node_accelerator_type()
    labels = {"ray.io/accelerator-type": accelerator} if accelerator else {}
    node = Node("local", cpus, gpus, cpus, gpus, labels=labels)
    return Resources((node,), node.id, _HAS_SHARED_MEMORY)
