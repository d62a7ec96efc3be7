"""A spec's module with a `device_map`, on real actors, beside the plain model."""

import os
import signal
import threading
import traceback

import psutil
import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import DeadlineError, ModuleError
from hetero.worker.worker import Worker
from tests.own_models.support import TYPE, batch, inputs_of, plain_ranker, ranker_spec
from tests.server import wait_until


def with_halves(spec, log):
    """A second model on the same worker."""
    halves = {"name": "halves", "type": TYPE.format("Halves"), "args": {"log": str(log)}}
    halves |= {"inputs": "label", "worker": "model", "device_map": {"second": "cuda"}}
    spec["modules"].append(halves | {"overlap": True})
    return spec | {"outputs": ["model", "halves"]}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("halves") / "calls.txt"


@pytest.fixture(scope="module")
def pipeline(ray_cluster, log):
    with hetero.Pipeline(with_halves(ranker_spec(), log)) as pipeline:
        yield pipeline


@pytest.fixture
def overlapping(ray_cluster, log):
    spec = with_halves(ranker_spec(), log)
    spec["modules"][0]["overlap"] = True
    with hetero.Pipeline(spec) as pipeline:
        yield pipeline


@pytest.fixture
def plain(pipeline):
    return plain_ranker(pipeline)


def score(pipeline, data):
    return pipeline.compute(inputs_of(data), ["model"])["model"]


def holds_nothing(pipeline):
    driver = pipeline.driver
    return not any(driver.call_each(driver.workers.addresses, Worker.count_runs))


def test_each_part_has_a_process_of_its_own(pipeline):
    workers = {each["name"]: each for each in pipeline.workers()}
    assert workers["model/cpu"]["modules"] == ["model.tables", "model.words"]
    assert workers["model/cuda"]["modules"] == ["model.tower"]
    assert len({os.getpid(), *(each["pid"] for each in workers.values())}) == len(workers) + 1


def test_outputs_and_every_gradient_are_the_plain_models(pipeline, plain):
    pipeline.zero_grad()
    for seed in range(3):  # it learns which results to send at once
        own, theirs = batch(seed), batch(seed)
        own["features"].requires_grad_(), theirs["features"].requires_grad_()
        result, expected = score(pipeline, own), plain(**inputs_of(theirs))
        assert_close(result, expected)
        result.square().sum().backward(), expected.square().sum().backward()
        assert_close(own["features"].grad, theirs["features"].grad)
    gradients = {k: v for k, v in pipeline.gradients().items() if k.startswith("model.")}
    assert_close(gradients, {name: each.grad for name, each in plain.named_parameters("model")})
    del result
    wait_until(lambda: holds_nothing(pipeline), 20)


@pytest.mark.parametrize("stashing", [[], range(30), [5, 6, 7, 12, 14, 15, 22, 25]])
def test_many_batches_at_once_get_their_own_answers(pipeline, plain, stashing):
    """For some of them, the model keeps a value in an attribute across its calls."""
    batches = [batch(seed, 8 + seed, 4 if seed in stashing else None) for seed in range(30)]
    results = pipeline.map(batches, outputs=["model"])
    with torch.no_grad():
        for data, result in zip(batches, results, strict=True):
            assert_close(result["model"], plain(**inputs_of(data)))


def test_the_parts_compute_at_the_same_time(pipeline, log):
    assert len(list(pipeline.map([{"label": torch.ones(1, 1)}] * 6, outputs=["halves"]))) == 6
    calls = [list(map(float, line.split())) for line in log.read_text().splitlines()]
    assert any(a[0] != b[0] and a[1] < b[2] and b[1] < a[2] for a in calls for b in calls)


def test_an_error_shows_the_users_own_frames_on_both_workers(pipeline, plain):
    with pytest.raises(ModuleError, match=r"'model\.tower' .* told to fail") as caught:
        score(pipeline, batch(0, command=1))
    shown = "".join(traceback.format_exception(caught.value))
    assert "hidden = self.tower(hidden, command)" in shown
    assert 'raise ValueError("the tower was told to fail")' in shown
    assert "module_host.py" not in shown and caught.value.field == "modules.model"
    assert_close(score(pipeline, batch(0)), plain(**inputs_of(batch(0))))


def test_a_print_reaches_the_caller(pipeline, caplog):
    score(pipeline, batch(0, command=2))
    wait_until(lambda: "a word from the tower" in caplog.text, 30)


def test_a_run_that_ends_early_leaves_nothing_behind(pipeline, plain):
    late = pipeline.submit(inputs_of(batch(0, command=3)), outputs=["model"], timeout=0.1)
    sound = pipeline.submit(inputs_of(batch(1)), outputs=["model"])
    with pytest.raises(DeadlineError):
        late.result()
    assert_close(sound.result()["model"], plain(**inputs_of(batch(1))))
    before = pipeline.state_dict()
    with pytest.raises(ModuleError, match="told to fail"):
        pipeline.train_step(batch(0, command=1), micro_batches=4)
    assert_close(pipeline.state_dict(), before, rtol=0, atol=0)
    wait_until(lambda: holds_nothing(pipeline), 20)


@pytest.mark.slow
def test_training_has_the_same_bits_through_a_kill_as_one_batch_after_another(overlapping, log):
    """In one process nothing overlaps, so the order of every sum is the plain one."""
    pipeline = overlapping
    threads = torch.get_num_threads()
    torch.set_num_threads(pipeline.plan.workers[0].replicas[0].threads)
    try:
        with hetero.Pipeline(with_halves(ranker_spec(), log), in_process=True) as serial:
            serial.load_state_dict(pipeline.state_dict())
            expected = [serial.train_step(batch(seed), micro_batches=8) for seed in range(6)]
            weights = serial.state_dict()
    finally:
        torch.set_num_threads(threads)
    assert not any("note" in each for each in expected)
    pid = next(each["pid"] for each in pipeline.workers() if each["name"] == "model/cuda")
    results = [pipeline.train_step(batch(seed), micro_batches=8) for seed in range(3)]
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.3, os.kill, [pid, signal.SIGKILL]).start()
    results += [pipeline.train_step(batch(seed), micro_batches=8) for seed in range(3, 6)]
    assert results == expected and not psutil.pid_exists(pid)
    assert_close(pipeline.state_dict(), weights, rtol=0, atol=0)
