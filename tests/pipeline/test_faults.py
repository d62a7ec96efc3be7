"""Under shortages, cancels and kills, each call gets its own answer or a true error."""

import contextlib
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import (
    DeadlineError,
    ModuleError,
    ResourceError,
    UnavailableError,
    WorkerLostError,
)
from hetero.runtime.dispatcher import MOST_BYTES, Dispatcher
from tests.pipeline.modules import Moody, own
from tests.server import PATIENCE, wait_until

LINEAR = {"type": "Linear", "args": {"in_features": 2, "out_features": 2}}


def spec_with(gate):
    return {
        "name": "tried",
        "inputs": {"x": {}, "order": {}},
        "modules": [
            {"name": "double", "type": "Scale", "args": {"factor": 2}, "inputs": "x"},
            {"name": "triple", "type": "Scale", "args": {"factor": 3}, "worker": "second"},
            {"name": "held", "type": own("Held"), "args": {"path": str(gate)}, "inputs": "x"},
            {"name": "moody", "type": own("Moody"), "inputs": "order", "worker": "second"},
            {"name": "front", "inputs": "x", **LINEAR},
            {"name": "back", "worker": "second", **LINEAR},
            {"name": "cost", "type": "L1Cost"},
        ],
        "outputs": ["triple", "held", "moody", "cost"],
        "loss": "cost",
        "optimizer": {"type": "SGD", "args": {"lr": 0.1}},
    }


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "shut"


@pytest.fixture(scope="module")
def pipeline(ray_cluster, gate):
    with hetero.Pipeline(spec_with(gate), timeout=PATIENCE, retry=True) as pipeline:
        yield pipeline


def pid_of(pipeline, name):
    return next(worker["pid"] for worker in pipeline.workers() if worker["name"] == name)


def tripled(pipeline, size, **options):
    return pipeline.submit({"x": torch.ones(size)}, outputs=["triple"], **options)


def test_threads_that_share_a_forward_get_their_own_gradients(pipeline):
    x = torch.ones(2, requires_grad=True)
    y = pipeline.compute({"x": x}, ["triple"])["triple"]
    barrier = threading.Barrier(4)

    def gradient(scale):
        barrier.wait()
        return torch.autograd.grad(y, x, torch.full_like(y, scale), retain_graph=True)[0][0].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gradient, range(40))) == [6 * scale for scale in range(40)]


def test_a_backward_after_a_failed_one_names_that_failure(pipeline):
    order = torch.tensor([float(Moody.RAISE_IN_BACKWARD)], requires_grad=True)
    y = pipeline.compute({"order": order}, ["moody"])["moody"]
    for words in ("^backward through 'moody'", "went with an earlier backward that failed"):
        with pytest.raises(ModuleError, match=words):
            y.backward(retain_graph=True)


@contextlib.contextmanager
def without_descriptors(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("short", "size"), [("second", 100_000), ("cpu", 200_000), (None, 400_000)]
)
def test_a_shortage_of_descriptors_fails_one_call(pipeline, short, size):
    tripled(pipeline, 1).result(PATIENCE)
    first = pid_of(pipeline, "cpu")
    os.kill(first, signal.SIGSTOP)  # so that the shortage begins after the caller has sent
    future = tripled(pipeline, size)
    with without_descriptors(pid_of(pipeline, short) if short else os.getpid()):
        os.kill(first, signal.SIGCONT)
        error = future.exception(PATIENCE)
    assert isinstance(error, ResourceError) and "out of file descriptors" in str(error)
    assert_close(tripled(pipeline, size).result(PATIENCE)["triple"], torch.full([size], 6.0))
    assert (pipeline.state, pipeline.statistics().restarts) == ("ready", 0)


@pytest.mark.parametrize("how", ["cancelled", "late"])
def test_runs_that_ended_count_against_the_window_until_a_worker_drops_them(pipeline, gate, how):
    def bytes_sent():
        return pipeline.statistics().links["(caller)", "cpu"].bytes

    x = torch.ones(4 << 20)
    gate.touch()
    try:
        held = pipeline.submit({"x": [1.0]}, outputs=["held"])
        time.sleep(0.5)
        before = bytes_sent()
        for _ in range(24):
            future = pipeline.submit(
                {"x": x}, outputs=["held"], timeout=0.01 if how == "late" else None
            )
            assert future.cancel() if how == "cancelled" else future.exception(PATIENCE)
        assert bytes_sent() - before <= MOST_BYTES
    finally:
        gate.unlink()
    assert held.result(PATIENCE)["held"] == 1
    assert pipeline.submit({"x": x}, outputs=["held"]).result(PATIENCE)["held"] == len(x)


def test_work_whose_deadline_has_passed_does_not_start(pipeline):
    def sent(statistics):
        return {ends: replace(link, seconds=0) for ends, link in statistics.links.items()}

    before = pipeline.statistics()
    assert isinstance(tripled(pipeline, 1, timeout=0).exception(PATIENCE), DeadlineError)
    with pytest.raises(DeadlineError):
        pipeline.train_step({"x": torch.ones(1, 2)}, timeout=0)
    assert pipeline.state == "ready"
    assert sent(pipeline.statistics()) == sent(before)


def test_a_request_that_kills_its_worker_fails_alone_and_the_figures_survive(pipeline):
    x = {"x": torch.ones(1, 2)}
    pipeline.train_step(x)
    before, step = pipeline.statistics(), pipeline.step
    dawdling, guilty = (
        pipeline.submit({"order": [order]}, outputs=["moody"])
        for order in (Moody.DAWDLE, Moody.DIE)
    )
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(pipeline.state_dict)
        assert pipeline.train_step(x)["step"] == step + 1
        assert "back.weight" in reading.result()
    assert dawdling.result(PATIENCE)["moody"] == Moody.DAWDLE
    assert str(guilty.exception(PATIENCE)) == (
        "worker 'second' died twice on this very input, so it is not tried again"
    )
    for after in (
        pipeline.statistics(),
        wait_until(lambda: pipeline.state == "ready") and pipeline.statistics(),
    ):
        assert all(after.stages[n].calls >= each.calls for n, each in before.stages.items())
        assert all(after.links[ends].bytes >= each.bytes for ends, each in before.links.items())


def test_an_optimizer_that_lost_its_state_on_one_worker_steps_none(pipeline):
    optimizer = hetero.Optimizer(pipeline, torch.optim.SGD, lr=0.1, momentum=0.9)

    def backward():
        optimizer.zero_grad()
        pipeline.compute({"x": torch.ones(1, 2)}, ["cost"])["cost"].backward()

    backward()
    optimizer.step()
    saved, weights = optimizer.state_dict(), pipeline.state_dict()
    pipeline.load_state_dict(weights)  # which records them, so a worker can be replaced
    restarts = pipeline.statistics().restarts
    os.kill(pid_of(pipeline, "second"), signal.SIGKILL)
    wait_until(lambda: pipeline.statistics().restarts > restarts and pipeline.state == "ready")
    backward()
    with pytest.raises(WorkerLostError, match="optimizer's state is lost"):
        optimizer.step()
    assert_close(pipeline.state_dict(), weights, rtol=0, atol=0)

    gradients = pipeline.gradients()
    optimizer.load_state_dict(saved)
    optimizer.step()
    for number, (name, weight) in enumerate(pipeline.state_dict().items()):
        velocity = 0.9 * saved["state"][number]["momentum_buffer"] + gradients[name]
        assert_close(weight, weights[name] - 0.1 * velocity)


def test_a_background_thread_that_dies_fails_the_pipeline_aloud(ray_cluster, gate, monkeypatch):
    tick = Dispatcher.on_tick
    modules = [{"name": "y", "type": own("Held"), "args": {"path": str(gate)}}]
    with hetero.Pipeline({"inputs": {"x": {}}, "modules": modules}) as pipeline:
        gate.touch()
        try:
            waiting = pipeline.submit({"x": [1.0]})
            doomed = pipeline.driver.dispatcher
            monkeypatch.setattr(
                Dispatcher, "on_tick", lambda self: 1 / 0 if self is doomed else tick(self)
            )
            assert isinstance(waiting.exception(PATIENCE), UnavailableError)
        finally:
            gate.unlink()
        assert pipeline.state == "failed"
        assert "thread 'hetero-caller' raised ZeroDivisionError" in pipeline.failure
        with pytest.raises(UnavailableError, match="ZeroDivisionError"):
            pipeline.state_dict()
