"""Every private name of Ray that hetero uses, and every patch that it makes to Ray.

Any release of Ray may change these, and so pyproject.toml bounds its version. To raise the bound,
run tests/actors against the new release; test_compat.py tries each function here.
"""

import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
from ray._common import network_utils
from ray._private import gcs_utils, ray_constants, services, state, utils, worker
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.client_mode_hook import client_mode_should_convert
from ray._private.node import Node
from ray._private.thirdparty import pynvml
from ray._raylet import AuthenticationTokenLoader, GcsClient
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.core.generated.gcs_service_pb2 import GetClusterIdRequest
from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub
from ray.exceptions import AuthenticationError

_GPU_RESOURCE = re.compile(r"GPU(?:_group(?:_(?P<index>\d+))?_(?P<group>[0-9a-f]+))?")

OutputHandler = Callable[[str | int, str | None, Iterable[str]], None]
"""Takes the source (a worker's pid, "raylet" or "autoscaler"), the task's name, and the lines."""


# Patches. Each must be entered before `ray.init`.


def staying_on_loopback() -> AbstractContextManager[object]:
    """Keep Ray from taking this machine's outward address in place of 127.0.0.1.

    Setting Ray's variable for this is not enough: Ray read it on import, perhaps the user's.
    """
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def without_crash_handler() -> AbstractContextManager[object]:
    """Ray's handler takes SIGTERM for a crash: it prints a stack, and aborts the clean-up."""
    return patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def without_idle_services() -> AbstractContextManager[object]:
    """Leave out the autoscaler and the usage reporter, for which `ray.init` has no option.

    In an embedded Ray they would do nothing, at the price of two Python processes.
    """

    def skip(*_: Any, **__: Any) -> None:
        pass

    return patch.multiple(Node, start_monitor=skip, start_api_server=skip)


@contextmanager
def without_dashboard_agent() -> Iterator[None]:
    """With no dashboard and no metrics it would do nothing, but Ray waits seconds for its imports.

    A raylet insists on a command, so it gets one that only waits for the raylet's end. The ports
    are those of a Ray that was installed without its dashboard.
    """
    idler = subprocess.list2cmdline([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"])
    ports = ("metrics-agent-port", "metrics_export_port", "dashboard_agent_listen_port")
    flags = [f"--dashboard_agent_command={idler}", *(f"--{port}=-1" for port in ports)]
    start = services.start_ray_process

    def start_process(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, *flags]  # the last of a name counts
        return start(command, process_type, **options)

    with_no_imports = patch.object(utils, "get_dashboard_dependency_error", ImportError)
    with with_no_imports, patch.object(services, "start_ray_process", start_process):
        yield


def redirecting_output(handle: OutputHandler) -> AbstractContextManager[object]:
    """Give `handle` what Ray would print. Ray has no setting that keeps its notices off stdout."""

    def redirect(batch: dict[str, Any], ignore_prefix: bool) -> None:
        source, lines = batch["pid"], batch["lines"]
        if source == "autoscaler":
            lines = worker.filter_autoscaler_events(lines)
        handle(source, batch.get("task_name"), lines)

    return patch.object(worker, "print_to_stdstream", redirect)


# Starting a Ray. `embedded.py` sets the environment that keeps it quiet.


def init_local(folder: Path, **options: Any) -> None:
    """`ray.init` for a new Ray that keeps its sockets and logs in `folder`."""
    ray.init("local", _temp_dir=str(folder), **options)


def raylet_pid() -> int:
    """Of the Ray that this process has started."""
    (raylet,) = worker.global_worker.node.all_processes["raylet"]
    return raylet.process.pid


# Joining a cluster.


def forget_cached_token() -> None:
    """Make Ray read its token again, from the environment or its file."""
    AuthenticationTokenLoader.instance().reset_cache()


def is_token_missing() -> bool:
    """Whether authentication is on, and Ray finds no token."""
    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
    except AuthenticationError:
        return True
    return False


def split_address(address: str) -> tuple[str, str]:
    """The host and the port. Both are empty if there is no port."""
    return network_utils.parse_address(address) or ("", "")


def is_localhost(host: str) -> bool:
    return network_utils.is_localhost(host)


def find_local_cluster() -> str | None:
    """The address that "auto" stands for, or None if no cluster runs on this machine."""
    try:
        return services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        return None


def ping_head(address: str, timeout: float) -> None:
    """Call the cluster's head once, with the token. Raises `grpc.RpcError` if that fails."""
    with gcs_utils.create_gcs_channel(address) as channel:
        NodeInfoGcsServiceStub(channel).GetClusterId(GetClusterIdRequest(), timeout)


def has_node_on_this_machine(address: str, timeout: int) -> bool:
    try:
        services.get_node_to_connect_for_driver(GcsClient(address=address), timeout_seconds=timeout)
    except RuntimeError:
        return False
    return True


def is_ray_client() -> bool:
    """Whether this process is connected through Ray Client (ray://)."""
    return client_mode_should_convert()


# Resources.


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """By node id. A resource that is used up is left out."""
    return state.available_resources_per_node()


class HeldGpu(NamedTuple):
    node: str
    gpu: int
    share: float
    bundle: tuple[str, int] | None  # its placement group's id, and its index there


def gpus_of_actors() -> Iterator[HeldGpu]:
    """One for each GPU of each living actor, of any job."""
    for row in state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE"):
        actor = ActorTableData.FromString(row)
        found = [(_GPU_RESOURCE.fullmatch(entry.name), entry) for entry in actor.resource_mapping]
        # A bundle's GPU is listed again as its group's, so the longest name says the most.
        named = [(name, entry) for name, entry in found if name is not None]
        for name, entry in sorted(named, key=lambda pair: len(pair[0][0]))[-1:]:
            bundle = (name["group"], int(name["index"])) if name["index"] else None
            for gpu in entry.resource_ids:
                yield HeldGpu(actor.address.node_id.hex(), gpu.index, gpu.quantity, bundle)


def local_cpu_count() -> int:
    """The CPUs that a Ray started here would have. It respects a container's limit."""
    return utils.get_num_cpus()


def free_gpu_bytes() -> list[int]:
    """Of each GPU that this process may see, by NVML, which unlike CUDA takes no memory itself.

    Empty if that cannot be told, as with no driver, or for a MIG slice.
    """
    visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    try:
        pynvml.nvmlInit()
        try:
            handles = [
                pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
                if gpu.isdigit()
                else pynvml.nvmlDeviceGetHandleByUUID(gpu)
                for gpu in (
                    map(str, range(pynvml.nvmlDeviceGetCount())) if visible is None else visible
                )
            ]
            return [int(pynvml.nvmlDeviceGetMemoryInfo(handle).free) for handle in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def local_gpu_type() -> str | None:
    """What a Ray started here would give as the node's accelerator type, such as "H100"."""
    return NvidiaGPUAcceleratorManager.get_current_node_accelerator_type()
