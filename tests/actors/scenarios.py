"""What runs in the process that owns a three-node cluster. Each leaves it with three nodes."""

import contextlib
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.cluster_utils import Cluster
from torch import nn

import hetero
from hetero.actors.cluster import current_resources
from hetero.actors.compat import staying_on_loopback, without_dashboard_agent
from hetero.actors.embedded import quiet_environment, session_folder
from hetero.errors import (
    ClusterError,
    DeadlineError,
    PlacementError,
    UnavailableError,
    WorkerLostError,
)
from hetero.modules import build
from hetero.spec import load_spec
from tests.actors.support import DIGITS, own_environment
from tests.server import PATIENCE, wait_until

resources = contextlib.ExitStack()
log = BufferingHandler(10**6)
cluster = None


def start():
    global cluster
    folder = resources.enter_context(session_folder())
    (folder / "ray").mkdir()  # where a Cluster notes its address
    environment = own_environment(**quiet_environment(folder), RAY_TMPDIR=folder)
    os.environ.clear()
    os.environ.update(environment, RAY_enable_metrics_collection="0")
    resources.enter_context(staying_on_loopback())
    resources.enter_context(without_dashboard_agent())
    logging.getLogger("hetero").addHandler(log)
    cluster = Cluster()
    resources.callback(cluster.shutdown)
    cluster.add_node(
        temp_dir=str(folder),
        include_dashboard=False,
        no_monitor=True,
        _system_config={"health_check_initial_delay_ms": 0, "health_check_period_ms": 300},
    )
    for zone in ("east", "west"):
        cluster.add_node(labels={"zone": zone, "pool": "workers"})
    ray.init(cluster.address, logging_level=logging.ERROR)
    resources.callback(ray.shutdown)


def stop():
    resources.close()


def node_of(id):
    (node,) = (node for node in cluster.list_all_nodes() if node.node_id == id)
    return node


def kill(node):
    cluster.remove_node(node, allow_graceful=False)
    wait_until(lambda: node.node_id not in {n["NodeID"] for n in ray.nodes() if n["Alive"]})


def digits_on(**workers):
    return load_spec(DIGITS).model_dump(mode="json") | {"workers": workers}


def one_worker(device="cpu", **worker):
    return {
        "name": "lone",
        "fallback": "cpu",
        "inputs": {"x": {"dtype": "float32"}},
        "modules": [{"name": "y", "type": "Linear", "args": LINEAR, "device": device}],
        "workers": {device: worker},
    }


LINEAR = {"in_features": 2, "out_features": 2}


def pixels(seed, rows=32):
    return 16 * torch.rand(rows, 64, generator=torch.Generator().manual_seed(seed))


def pending_bundles():
    """The demand as an autoscaler reads it."""
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    gangs = state.pending_gang_resource_requests
    return [bundle for gang in gangs for bundle in gang.bundle_selectors[0].resource_requests]


def nothing_is_reserved():
    return all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values())


def has_logged(words):
    return any(words in record.getMessage() for record in log.buffer)


class Scorer:
    def __init__(self, spec):
        self.pipeline = hetero.Pipeline(spec)

    def __call__(self, batch):
        scores = self.pipeline.submit({"x": batch["x"]}).result()["y"]
        node = self.pipeline.workers()[0]["node"]
        return {"id": batch["id"], "y": scores.numpy(), "node": [node] * len(scores)}

    def __del__(self):
        self.pipeline.close()


def run_inside_ray_data():
    """As docs/datasets.md has it."""
    spec = one_worker(labels={"pool": "workers"}, cpus=0.6)  # so that the two cannot share a node
    rows = [{"id": number, "x": np.array([number, 1], np.float32)} for number in range(400)]
    scored = ray.data.from_items(rows, override_num_blocks=8).map_batches(
        Scorer,
        fn_constructor_args=[spec],
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=0.1,
        batch_size=25,
    )
    found = sorted(scored.take_all(), key=lambda row: row["id"])
    module = load_spec(spec).modules[0]
    plain = build(module, nn.Linear, seed=load_spec(spec).seed, dtype="float32")
    expected = plain(torch.tensor(np.stack([row["x"] for row in rows])))
    torch.testing.assert_close(torch.tensor(np.stack([row["y"] for row in found])), expected)
    assert {node_of(row["node"]).node_labels["pool"] for row in found} == {"workers"}
    del scored
    wait_until(nothing_is_reserved, 60)


def compute_across_nodes():
    spec = digits_on(cpu={"labels": {"zone": "east"}}, cuda={"labels": {"zone": "west"}})
    with hetero.Pipeline(spec) as pipeline:
        nodes = {worker["name"]: worker["node"] for worker in pipeline.workers()}
        assert {name: node_of(id).node_labels["zone"] for name, id in nodes.items()} == {
            "cpu": "east",
            "cuda": "west",
        }
        assert all(id[:12] in str(pipeline.plan) for id in nodes.values())
        assert {crossing.link for crossing in pipeline.plan.crossings} == {"ray"}

        plain = nn.ModuleDict({"encoded": nn.Linear(64, 256), "decoded": nn.Linear(256, 64)})
        plain.load_state_dict(pipeline.state_dict())
        # Enough rows to go by the object store, rather than inside the calls.
        x, plain_x = (pixels(0, rows=2000).requires_grad_() for _ in range(2))
        outputs = pipeline(pixels=x)
        (outputs["error"] + 1e-4 * outputs["sparsity"]).backward()
        code = plain.encoded(plain_x / 16).relu()
        error, sparsity = nn.functional.mse_loss(plain.decoded(code), plain_x / 16), code.sum()
        (error + 1e-4 * sparsity).backward()
        torch.testing.assert_close(outputs, {"error": error, "sparsity": sparsity})
        torch.testing.assert_close(x.grad, plain_x.grad, rtol=1e-4, atol=1e-9)
        gradients = {name: weight.grad for name, weight in plain.named_parameters()}
        torch.testing.assert_close(pipeline.gradients(), gradients)
    assert nothing_is_reserved()


def plan_neighbours_together():
    plan = hetero.plan(digits_on(cuda={"labels": {"zone": "west"}}))
    assert {node_of(bundle.node).node_labels["zone"] for bundle in plan.bundles} == {"west"}
    assert [crossing.link for crossing in plan.crossings].count("shared-memory") == 1
    with pytest.raises(PlacementError, match="did you mean 'west'"):
        hetero.plan(one_worker(labels={"zone": "vest"}))


def train_through_the_loss_of_a_node():
    batches = [{"pixels": pixels(seed)} for seed in range(8)]
    with (
        hetero.Pipeline(digits_on(cuda={"labels": {"pool": "workers"}})) as pipeline,
        tempfile.TemporaryDirectory() as beginning,
    ):
        pipeline.save_checkpoint(beginning)
        undisturbed = [pipeline.train_step(batch, 2) for batch in batches]
        weights = pipeline.state_dict()

        pipeline.load_checkpoint(beginning)
        steps = [pipeline.train_step(batch, 2) for batch in batches[:4]]
        lost = node_of(pipeline.workers()[-1]["node"])
        cluster.remove_node(lost, allow_graceful=False)
        try:
            steps += [pipeline.train_step(batch, 2) for batch in batches[4:]]
        finally:
            zone = lost.node_labels["zone"]
            cluster.add_node(labels={"zone": zone, "pool": "workers"})
        assert steps == undisturbed
        torch.testing.assert_close(pipeline.state_dict(), weights, rtol=0, atol=0)
        assert lost.node_id not in {worker["node"] for worker in pipeline.workers()}
    assert nothing_is_reserved()


def wait_for_a_gpu_node_and_for_its_replacement():
    with ThreadPoolExecutor(1) as thread:
        spec = one_worker("cuda", accelerator="T4")
        starting = thread.submit(hetero.Pipeline, spec, wait_for_nodes=PATIENCE)
        (bundle,) = wait_until(lambda: starting.done() or pending_bundles())
        assert bundle.resources_bundle["GPU"] > 0
        assert "T4" in str(bundle.label_selectors)
        assert has_logged("0.1 GPU, ray.io/accelerator-type=T4")
        node = cluster.add_node(num_gpus=1, labels={"ray.io/accelerator-type": "T4"})
    with starting.result() as pipeline:
        assert [worker["node"] for worker in pipeline.workers()] == [node.node_id]
        assert pipeline.plan.workers[0].device == "cuda"
        wait_until(lambda: not pending_bundles())

        log.flush()
        kill(node)
        wait_until(lambda: has_logged("waits up to") and pending_bundles())
        assert pipeline.state == "recovering"
        waiting = pipeline.submit({"x": torch.ones(1, 2)})
    assert isinstance(waiting.exception(PATIENCE), UnavailableError)
    wait_until(nothing_is_reserved)


def wait_in_vain():
    with pytest.raises(PlacementError, match=r"after 1\.5 s of waiting.*zone=north"):
        hetero.Pipeline(one_worker(labels={"zone": "north"}), wait_for_nodes=1.5)
    assert nothing_is_reserved()


def meet_a_frozen_node():
    x = {"x": torch.ones(1, 2)}
    with contextlib.ExitStack() as thaw:
        with hetero.Pipeline(one_worker(labels={"zone": "east"})) as pipeline:
            (worker,) = pipeline.workers()
            (raylet,) = node_of(worker["node"]).all_processes["raylet"]
            for process in map(psutil.Process, (raylet.process.pid, worker["pid"])):
                process.suspend()
                thaw.callback(process.resume)
            error = pipeline.submit(x, timeout=1).exception(PATIENCE)
            assert isinstance(error, DeadlineError | WorkerLostError)
        assert pipeline.state == "closed"
    wait_until(nothing_is_reserved)


def meet_a_node_that_starts_python_with(line, words):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(line)
        node = cluster.add_node(labels={"zone": "odd"}, env_vars={"PYTHONPATH": folder})
        try:
            with pytest.raises(ClusterError, match=f"^node {node.node_id[:12]} .* {words}"):
                hetero.Pipeline(one_worker(labels={"zone": "odd"}))
            assert nothing_is_reserved()
        finally:
            kill(node)


def spread_over_the_gpus_of_a_node():
    def usage():
        (found,) = (each for each in current_resources().nodes if each.id == node.node_id)
        return sorted(found.gpu_usage)

    node = cluster.add_node(num_gpus=2)
    try:
        with hetero.Pipeline(one_worker("cuda")), hetero.Pipeline(one_worker("cuda", gpus=0.3)):
            assert usage() == pytest.approx([0.1, 0.3])
            with pytest.raises(PlacementError, match="no node has room for worker 'cuda'"):
                hetero.Pipeline(one_worker("cuda", gpus=1))
    finally:
        kill(node)
    wait_until(nothing_is_reserved)


def spread_experts_over_nodes(folder):
    from tests.experts.architectures import tiny

    plain, ids = tiny("Qwen3MoeForCausalLM", num_hidden_layers=3), torch.arange(2, 14).view(2, 6)
    plain.save_pretrained(folder)
    device_map = {"*.experts": "cpu", "*.0.mlp.experts": "host", "*.2.mlp.experts": "cpu:1"}
    module = {"name": "m", "type": "hf.Model", "args": {"name": folder}, "device_map": device_map}
    spec = {
        "inputs": {"ids": {"dtype": "int64", "shape": [-1, -1]}},
        "modules": [module],
        "outputs": "m.logits",
        "workers": {"cpu": {"labels": {"zone": "east"}}, "cpu:1": {"labels": {"zone": "west"}}},
    }
    with hetero.Pipeline(spec) as pipeline:
        nodes = {worker["name"]: worker["node"] for worker in pipeline.workers()}
        assert nodes["m/cpu"] != nodes["m/cpu:1"]
        found, expected = pipeline(ids)["m.logits"], plain(ids).logits
        (found.square().mean() + expected.square().mean()).backward()
        torch.testing.assert_close(found, expected)
        gradients = {f"m.model.{name}": weight.grad for name, weight in plain.named_parameters()}
        torch.testing.assert_close(pipeline.gradients(), gradients)
