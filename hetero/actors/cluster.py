"""This process's connection to Ray, shared by all its pipelines, and what the cluster has."""

import atexit
import contextlib
import os
import site
import sys
import textwrap
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Self

import ray

from hetero.actors import compat
from hetero.actors.attached import RUN_ON_A_NODE, attached_ray
from hetero.actors.embedded import embedded_ray
from hetero.actors.gpu_usage import gpu_usage_by_node
from hetero.actors.relay import relaying_to_log
from hetero.errors import ClusterError, HeteroError, SpecError
from hetero.scheduler.bundles import ACCELERATOR_LABEL
from hetero.scheduler.plan import Node, Resources

_HAS_SHARED_MEMORY = sys.platform == "linux"
_KINDS_OF_MEMORY = ("memory", "object_store_memory")  # into which Ray divides a node's
_COMPILER_VARIABLES = ("CXX", "TORCHINDUCTOR_CACHE_DIR")  # paths of this machine
# These decide a GPU's precision and determinism, and so go from the caller to its workers.
_CUDA_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)

handed_down: dict[str, str] = {}
"""In an actor that starts pipelines for a command: the variables of the command's workers."""


class _Session:
    """A Ray session that hetero opened, kept by a thread of its own.

    Linux ends an embedded Ray with the thread that started it, and the user's may end sooner.
    Off the main thread, Ray also leaves the program's Python signal handlers alone.
    """

    current: "_Session | None" = None
    lock = threading.RLock()

    def __init__(self, address: str | None) -> None:
        self.address = address
        self.users = 0
        self._over = threading.Event()
        opened: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._hold_open, args=(address, opened), name="hetero-ray", daemon=True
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

    def _hold_open(self, address: str | None, opened: Future[None]) -> None:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(relaying_to_log())
                stack.enter_context(compat.without_crash_handler())
                stack.enter_context(embedded_ray() if address is None else attached_ray(address))
            except HeteroError as error:
                opened.set_exception(error)
            except Exception as error:
                what = "start Ray" if address is None else f"join the Ray cluster at {address}"
                cause = textwrap.shorten(f"{type(error).__name__}: {error}", 400)
                opened.set_exception(ClusterError(f"cannot {what}: {cause}"))
            else:
                opened.set_result(None)
                self._over.wait()


class Connection:
    """One claim on Ray. When the last is closed, a session that hetero opened ends."""

    def __init__(self, session: _Session | None) -> None:
        self._session = session
        self.is_embedded = session is not None and session.address is None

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
        home = {"HOME": str(Path.home())} if self.is_embedded else {}
        names = _CUDA_VARIABLES + (_COMPILER_VARIABLES if self.is_embedded else ())
        return handed_down | home | {name: os.environ[name] for name in names if name in os.environ}

    def import_paths(self, node: str) -> list[str]:
        """Where a worker on this node is to look for the user's modules, besides its own paths."""
        paths = [Path(path).absolute() for path in sys.path]
        context = ray.get_runtime_context()
        if node == context.get_node_id():
            return list(map(str, paths))
        if context.runtime_env.get("working_dir"):
            # Each node unpacks it in a place of its own, and starts workers there.
            here = Path.cwd()
            return [str(path.relative_to(here)) for path in paths if path.is_relative_to(here)]
        # The same image or a shared disk may have these. Installed packages are the node's own.
        installed = (sys.prefix, sys.base_prefix, site.getuserbase())
        return [str(path) for path in paths if not any(map(path.is_relative_to, installed))]

    def resources(self) -> Resources:
        free = compat.free_resources_by_node()
        alive = [node for node in ray.nodes() if node["Alive"]]
        usage = gpu_usage_by_node() if any(n["Resources"].get("GPU", 0) > 1 for n in alive) else {}
        nodes = tuple(
            Node(
                id=node["NodeID"],
                cpus=node["Resources"].get("CPU", 0.0),
                gpus=node["Resources"].get("GPU", 0.0),
                free_cpus=free.get(node["NodeID"], {}).get("CPU", 0.0),
                free_gpus=free.get(node["NodeID"], {}).get("GPU", 0.0),
                host=node["NodeManagerHostname"],
                labels=node.get("Labels", {}),
                gpu_usage=tuple(usage.get(node["NodeID"], {}).values()),
                memory=int(sum(node["Resources"].get(kind, 0) for kind in _KINDS_OF_MEMORY)),
            )
            for node in alive
        )
        return Resources(nodes, ray.get_runtime_context().get_node_id(), _HAS_SHARED_MEMORY)


def connect(address: str | None = None) -> Connection:
    """Join the running Ray; else the one at `address` or RAY_ADDRESS; else start one, quietly."""
    if compat.is_ray_client():
        raise ClusterError(f"a pipeline cannot run through Ray Client (ray://); {RUN_ON_A_NODE}")
    with _Session.lock:
        if _Session.current is None and not ray.is_initialized():
            _Session.current = _Session(_cluster_at(address))
        if _Session.current is not None:
            _check_same_cluster(_Session.current, address)
            _Session.current.users += 1
        return Connection(_Session.current)


def _cluster_at(address: str | None) -> str | None:
    """None stands for an embedded Ray, which Ray calls "local"."""
    address = address or os.environ.get("RAY_ADDRESS") or None
    return None if address == "local" else address


def _check_same_cluster(session: _Session, address: str | None) -> None:
    if not address or address == "auto" or _cluster_at(address) == session.address:
        return
    if address != ray.get_runtime_context().gcs_address:
        joined = session.address or "an embedded Ray"
        raise SpecError(
            f"the address is {address}, but this process is on {joined} and can be on only one "
            "cluster; close its other pipelines first",
            "address",
        )


def would_embed(address: str | None = None) -> bool:
    """Whether `connect` would have to start a Ray."""
    return not ray.is_initialized() and _cluster_at(address) is None


def current_resources(address: str | None = None) -> Resources:
    """What `connect` would find. For an embedded Ray that is this machine, and nothing starts."""
    if not would_embed(address):
        with connect(address) as connection:
            return connection.resources()
    import torch

    cpus, gpus = compat.local_cpu_count(), torch.cuda.device_count()
    accelerator = gpus and compat.local_gpu_type()
    labels = {ACCELERATOR_LABEL: accelerator} if accelerator else {}
    node = Node("local", cpus, gpus, cpus, gpus, labels=labels)
    return Resources((node,), node.id, _HAS_SHARED_MEMORY)
