"""Ray's private names still do what hetero needs, and only compat.py uses them."""

import os
import re
import socket
from pathlib import Path

import grpc
import psutil
import pytest
import ray
from ray._private import ray_constants, services
from ray._private.node import Node

import hetero
from hetero.actors import compat
from tests.server import wait_until

PRIVATE_NAME = re.compile(
    r"\bray(\.\w+)*\._(?!_)|\bray\.core\b|from ray\S* import .*\b_\w|\b_temp_dir\b"
)
PATCH = re.compile(r"\bmock\b|\bsetattr\(ray\b|^\s*ray\.[\w.]+ = ", re.M)


@pytest.fixture
def address(ray_cluster):
    return ray.get_runtime_context().gcs_address


def test_no_other_source_file_uses_a_private_name_or_patches_ray():
    sources = {path: path.read_text() for path in Path(hetero.__file__).parent.rglob("*.py")}
    sources = {path: text for path, text in sources.items() if re.search(r"\bray\b", text)}
    for pattern in (PRIVATE_NAME, PATCH):
        assert [path for path in sources if pattern.search(sources[path])] == [
            Path(compat.__file__)
        ]


def test_ray_takes_a_loopback_address(monkeypatch):
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "outward")
    assert services.get_node_ip_address() == "outward"
    with compat.staying_on_loopback():
        assert compat.is_localhost(services.get_node_ip_address())


def test_ray_still_reads_the_switch_for_its_crash_handler():
    """test_embedded.py sends the signal."""
    with compat.without_crash_handler():
        assert ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER
    assert b"RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in Path(ray._raylet.__file__).read_bytes()


def test_an_embedded_ray_has_its_own_folder_and_no_idle_services(ray_cluster):
    raylet = psutil.Process(compat.raylet_pid())
    assert raylet.name() == "raylet"
    assert "/hetero-ray-" in " ".join(raylet.cmdline())
    assert not {"monitor", "dashboard"} & set(ray._private.worker.global_worker.node.all_processes)
    assert {ray_constants.PROCESS_TYPE_MONITOR, ray_constants.PROCESS_TYPE_DASHBOARD} == {
        "monitor",
        "dashboard",
    }


def test_the_idle_services_come_back_for_a_ray_that_the_user_starts():
    before = Node.start_monitor, Node.start_api_server
    with compat.without_idle_services():
        assert Node.start_monitor not in before and Node.start_api_server not in before
    assert (Node.start_monitor, Node.start_api_server) == before


def test_an_embedded_ray_has_no_dashboard_agent_but_sets_up_runtime_environments(ray_cluster):
    (node,) = ray.nodes()
    assert node["MetricsAgentPort"] == node["DashboardAgentListenPort"] == -1
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    assert (logs / "runtime_env_agent.log").exists() and not (logs / "dashboard_agent.log").exists()
    task = ray.remote(num_cpus=0, runtime_env={"env_vars": {"WORD": "set"}})
    assert ray.get(task(lambda: os.environ["WORD"]).remote()) == "set"


def test_the_dashboard_agent_comes_back_for_a_ray_that_the_user_starts():
    before = services.start_ray_process
    with compat.without_dashboard_agent():
        assert services.start_ray_process is not before
    assert services.start_ray_process is before
    assert ray._private.utils.get_dashboard_dependency_error() is None


def test_what_a_task_prints_goes_to_the_log(ray_cluster, caplog):
    ray.get(ray.remote(num_cpus=0)(lambda: print("from a task", flush=True)).remote())
    wait_until(lambda: re.search(r"\(worker pid \d+\) from a task", caplog.text), 60)


def test_the_autoscalers_output_is_filtered(ray_cluster):
    seen = []
    with compat.redirecting_output(lambda source, task, lines: seen.extend(lines)):
        for source in ("autoscaler", 7):
            ray._private.worker.print_to_stdstream({"pid": source, "lines": [f"{source}"]}, False)
    assert "7" in seen and "autoscaler" not in seen


def test_an_address_is_split_and_a_local_host_is_known():
    assert compat.split_address("head:6379") == ("head", "6379")
    assert compat.split_address("[::1]:6379") == ("::1", "6379")
    assert compat.split_address("head") == ("", "")
    assert compat.is_localhost("127.0.0.1") and not compat.is_localhost("head")


def test_auto_finds_the_cluster_of_this_machine_or_none(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray._private.utils, "read_ray_address", lambda _: None)
    for running, found in [({"127.0.0.1:6379"}, "127.0.0.1:6379"), (set(), None)]:
        monkeypatch.setattr(services, "find_gcs_addresses", running.copy)
        assert compat.find_local_cluster() == found


def test_a_running_cluster_is_reached_with_its_token(address):
    compat.forget_cached_token()
    assert not compat.is_token_missing()
    compat.ping_head(address, timeout=30)
    assert compat.has_node_on_this_machine(address, timeout=30)
    assert not compat.is_ray_client()


def test_a_head_that_is_down_raises_grpcs_error(ray_cluster):
    with socket.socket() as bound, pytest.raises(grpc.RpcError):
        bound.bind(("127.0.0.1", 0))
        compat.ping_head(f"127.0.0.1:{bound.getsockname()[1]}", timeout=1)


def test_this_machine_is_described_as_ray_describes_it(ray_cluster):
    (node,) = ray.nodes()
    assert compat.local_cpu_count() == node["Resources"]["CPU"]
    assert compat.local_gpu_type() == node["Labels"].get("ray.io/accelerator-type")
    assert compat.free_resources_by_node()[node["NodeID"]]["memory"] > 0
