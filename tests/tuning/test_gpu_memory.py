"""Reading the GPUs' free memory, from a driver that is made up."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from hetero.actors import compat
from hetero.runtime.resources import measure_memory


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, [10, 11, 12]), ("2,0", [12, 10]), ("GPU-1", [11]), ("", [])]
)
def test_only_the_visible_gpus_count(monkeypatch, visible, expected):
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetHandleByUUID": lambda uuid: int(uuid[-1]),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(free=10 + handle),
    }
    for name, function in driver.items():
        monkeypatch.setattr(compat.pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert compat.free_gpu_bytes() == expected


@pytest.mark.slow
def test_a_node_is_asked_by_a_task(ray_cluster, caplog):
    resources = ray_cluster.resources()
    claimed = replace(resources, nodes=(replace(resources.nodes[0], gpus=1),))
    (node,) = measure_memory(claimed).nodes
    assert node.memory > 0 and len(node.gpu_memory) == len(compat.free_gpu_bytes())
    assert "did not tell" not in caplog.text
