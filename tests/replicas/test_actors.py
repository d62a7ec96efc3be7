"""Replicas as actors: sharded tables, what passes through the caller, and faults in a sum."""

import os
import signal
import socket
import threading

import psutil
import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import WorkerLostError
from hetero.transport.transport import CALLER_ADDRESS
from tests.own_models import support as own_models
from tests.pipeline.oracle import Oracle
from tests.replicas.support import (
    WORDS,
    assert_identical,
    assert_same_bits,
    batch,
    before_next_sum,
    listening,
)

WIDTH = 512
DENSE = ["dense", "dense#1", "dense#2"]


def linear(name, source, *features):
    args = dict(zip(("in_features", "out_features"), features, strict=True))
    return {"name": name, "type": "Linear", "args": args, "inputs": [source], "worker": "dense"}


SPEC = {
    "name": "shared",
    "dtype": "float64",
    "inputs": {"ids": {"dtype": "int64", "shape": [-1]}, "y": {"dtype": "float64"}},
    "modules": [
        {"name": "table", "type": "Embedding", "inputs": ["ids"], "shards": 2}
        | {"args": {"num_embeddings": WORDS, "embedding_dim": 4, "sparse": True}},
        linear("up", "table", 4, WIDTH),
        linear("wide", "up", WIDTH, WIDTH),
        linear("head", "wide", WIDTH, 1),
        {"name": "error", "type": "MSELoss", "inputs": ["head", "y"], "worker": "dense"},
    ],
    "outputs": ["head"],
    "loss": {"error": 1.0},
    "optimizer": {"type": "SGD", "args": {"lr": 0.001}},
    "workers": {"dense": {"replicas": 3}},
}


@pytest.fixture(scope="module")
def pipeline(ray_cluster):
    with hetero.Pipeline(SPEC, timeout=8) as pipeline:
        yield pipeline


def pid_of(pipeline, replica):
    dense = [worker for worker in pipeline.workers() if worker["name"] == "dense"]
    return dense[replica]["pid"]


def step(pipeline, seed):
    return pipeline.train_step(batch(seed), 1 + (seed + 2) % 6, timeout=200)


def test_dense_replicas_share_sharded_tables_and_listen_on_loopback(pipeline):
    before = pipeline.driver.call_each(DENSE, listening)
    oracle = Oracle(SPEC, pipeline.state_dict()).train()
    optimizer = oracle.optimizer()
    for seed in range(6):
        optimizer.zero_grad()
        loss = oracle.loss(batch(seed))
        loss.backward()
        optimizer.step()
        assert step(pipeline, seed)["loss"] == pytest.approx(loss.item())
    assert_close(pipeline.state_dict(), oracle.state_dict())
    assert_identical(pipeline)
    for old, now in zip(before, pipeline.driver.call_each(DENSE, listening), strict=True):
        ((host, port),) = now - old
        assert host == "127.0.0.1"
        with socket.create_connection((host, port)) as stray:  # as a health check would
            stray.sendall(b"GET / HTTP/1.0\r\n\r\n")
    step(pipeline, 6)
    assert pipeline.statistics().restarts == 0


def test_no_gradient_passes_through_the_caller(pipeline):
    def count():
        links = pipeline.statistics().links
        return sum(link.bytes for ends, link in links.items() if CALLER_ADDRESS in ends)

    pipeline.load_state_dict(pipeline.state_dict())  # so that no snapshot falls due
    before = count()
    step(pipeline, 0)
    assert count() - before < WIDTH * WIDTH * 8 / 50


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["dies", pytest.param("hangs", marks=pytest.mark.long)])
def test_a_replica_lost_inside_a_sum_is_replaced_with_the_same_bits(pipeline, tmp_path, fault):
    pipeline.save_checkpoint(tmp_path)
    expected = [step(pipeline, seed) for seed in range(5)], pipeline.state_dict()
    pipeline.load_checkpoint(tmp_path)
    victim, restarts = pid_of(pipeline, 2), pipeline.statistics().restarts

    def strike():
        os.kill(victim, signal.SIGSTOP)
        if fault == "dies":  # once the others wait for it
            threading.Timer(1, os.kill, [victim, signal.SIGKILL]).start()

    results = [step(pipeline, seed) for seed in range(3)]
    before_next_sum(pipeline, strike)
    results += [step(pipeline, seed) for seed in range(3, 5)]
    assert_same_bits((results, pipeline.state_dict()), expected)
    assert_identical(pipeline)
    assert pipeline.statistics().restarts == restarts + 1
    assert not psutil.pid_exists(victim)


@pytest.mark.slow
def test_an_own_loop_is_told_of_gradients_lost_inside_a_sum_and_goes_on(pipeline):
    optimizer = hetero.Optimizer(pipeline, torch.optim.SGD, lr=0.001)
    oracle = Oracle(SPEC, pipeline.state_dict())

    def backward(model):
        for seed in range(3):
            model({"ids": batch(seed)["ids"]})["head"].sum().backward()

    backward(pipeline.compute)
    before_next_sum(pipeline, lambda: os.kill(pid_of(pipeline, 0), signal.SIGKILL))
    with pytest.raises(WorkerLostError):
        optimizer.step()
    optimizer.zero_grad()
    backward(pipeline.compute)
    optimizer.step()
    backward(oracle)
    torch.optim.SGD(oracle.parameters(), lr=0.001).step()
    assert_close(pipeline.state_dict(), oracle.state_dict())
    assert_identical(pipeline)


@pytest.mark.slow
def test_replicas_of_a_divided_model_whose_batches_overlap(ray_cluster):
    spec = own_models.ranker_spec(workers={"model": {"replicas": 2}})
    spec["modules"][0]["overlap"] = True
    with (
        hetero.Pipeline(spec) as divided,
        hetero.Pipeline(own_models.ranker_spec(None), in_process=True) as whole,
    ):
        whole.load_state_dict(divided.state_dict())
        for seed in range(4):
            ours, theirs = (p.train_step(own_models.batch(seed), 8) for p in (divided, whole))
            assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
        assert_close(dict(divided.state_dict()), dict(whole.state_dict()))
        assert_identical(divided)
