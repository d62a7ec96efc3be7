"""Workers that die, hang or freeze."""

import os
import signal
import time

import psutil
import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import (
    DeadlineError,
    ModuleError,
    StorageError,
    UnavailableError,
    WorkerLostError,
)
from hetero.pipeline.state import snapshots
from hetero.runtime import supervisor
from hetero.storage.history import History
from tests.pipeline.modules import Moody, own

SPEC = {
    "name": "mortal",
    "inputs": {"x": {"dtype": "float32"}, "order": {"dtype": "float32"}},
    "modules": [
        {"name": "norm", "type": "BatchNorm1d", "args": {"num_features": 4}, "inputs": ["x"]},
        {"name": "drop", "type": "Dropout"},
        {"name": "dense", "type": "Linear", "args": {"in_features": 4, "out_features": 4}}
        | {"worker": "second"},
        {"name": "out", "type": own("Obey"), "inputs": ["dense", "order"]},
        {"name": "error", "type": "MSELoss", "inputs": ["out", "x"]},
    ],
    "outputs": ["out"],
    "loss": {"error": 1.0},
    "optimizer": {"type": "Adam", "args": {"lr": 0.1}, "allow_inexact_micro_batches": True},
}


def batch(seed=0, order=0):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "order": torch.full((8,), float(order))}


def signal_worker(pipeline, number, how=signal.SIGKILL):
    pid = pipeline.workers()[number]["pid"]
    os.kill(pid, how)
    return pid


def wait_for(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


class FullDisk(History):
    is_full = False

    def append(self, entry):
        if self.is_full:
            raise StorageError("no space left")
        super().append(entry)


@pytest.fixture(scope="module")
def history():
    history = FullDisk()
    yield history
    history.close()


@pytest.fixture(scope="module")
def pipeline(ray_cluster, history):
    with hetero.Pipeline(SPEC, history=history) as pipeline:
        pipeline.load_state_dict({name: each + 1 for name, each in pipeline.state_dict().items()})
        yield pipeline


def test_a_killed_worker_is_a_typed_error_and_comes_back_with_its_weights(pipeline):
    pipeline(**batch())["out"].sum().backward()
    before = pipeline(**batch())["out"]
    killed = signal_worker(pipeline, 1)
    with pytest.raises(WorkerLostError, match="worker 'second' died"):
        pipeline(**batch())
    assert pipeline.state == "recovering"
    with pytest.raises(WorkerLostError, match="run the forward again"):
        before.sum().backward()
    assert_close(pipeline(**batch())["out"], before, rtol=0, atol=0)
    assert pipeline.state == "ready"
    assert pipeline.workers()[1]["pid"] != killed
    with pytest.raises(WorkerLostError, match="lost with its gradients"):
        pipeline.gradients()
    pipeline.zero_grad()


def test_a_request_that_kills_its_worker_twice_fails_alone(pipeline):
    expected = [pipeline.submit(batch(seed)).result(60) for seed in range(6)]
    futures = [pipeline.submit(batch(seed)) for seed in range(3)]
    poison = pipeline.submit(batch(order=Moody.DIE))
    futures += [pipeline.submit(batch(seed)) for seed in range(3, 6)]
    assert_close([future.result(120) for future in futures], expected, rtol=0, atol=0)
    with pytest.raises(ModuleError, match="worker 'second' died twice on this very input"):
        poison.result(120)


def test_training_through_a_kill_and_a_full_disk_ends_with_the_same_bits(
    pipeline, history, tmp_path, monkeypatch
):
    pipeline.save_checkpoint(tmp_path)
    expected = [pipeline.train_step(batch(seed), 2) for seed in range(9)], pipeline.state_dict()
    pipeline.load_checkpoint(tmp_path)
    monkeypatch.setattr(snapshots, "JOURNAL_BYTES", 500)  # a snapshot every four steps
    results = []
    for seed in range(9):
        if seed == 2:
            history.is_full = True
            with pytest.raises(StorageError):
                pipeline.train_step(batch(99), 2)
            history.is_full = False
        if seed == 6:
            assert len(history.steps()) == 2
            signal_worker(pipeline, 0)
        results.append(pipeline.train_step(batch(seed), 2))
    assert_close((results, pipeline.state_dict()), expected, rtol=0, atol=0)


def test_weights_that_no_snapshot_holds_are_never_replaced_with_older_ones(pipeline):
    pipeline.train()(**batch())  # moves the running mean
    signal_worker(pipeline, 0)
    wait_for(lambda: pipeline.state == "failed")
    with pytest.raises(UnavailableError, match="changed outside train_step"):
        pipeline.submit(batch())


@pytest.mark.slow
def test_hung_and_frozen_workers_are_replaced_until_it_happens_too_often(ray_cluster, monkeypatch):
    with hetero.Pipeline(SPEC | {"loss": {}, "optimizer": None}, timeout=2) as pipeline:
        expected = pipeline.submit(batch(), timeout=60).result()
        with pytest.raises(DeadlineError):
            pipeline(**batch(order=Moody.HANG))
        assert_close(pipeline.submit(batch(), timeout=120).result(), expected)

        frozen = signal_worker(pipeline, 0, signal.SIGSTOP)
        assert_close(pipeline.submit(batch(), timeout=120).result(), expected)
        assert not psutil.pid_exists(frozen)

        monkeypatch.setattr(supervisor, "MOST_RESTARTS", 0)
        signal_worker(pipeline, 1)
        with pytest.raises(UnavailableError, match=r"has failed: worker 'second' died, after 0"):
            pipeline.submit(batch(), timeout=120).result()
        assert pipeline.state == "failed"
