"""What a module keeps beside its weights goes as in torch, through cuts, saves and losses."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import ModuleError, UnavailableError
from tests import forking
from tests.pipeline import stateful
from tests.pipeline.stateful import spec_of
from tests.server import ROOT

X = torch.arange(16.0).view(8, 2) / 8
WAYS = ["attribute", "helper", "array", "buffer", "containers", "late"]


class Plain:
    def __init__(self, pipeline, model):
        torch.nn.ModuleDict({"m": model}).load_state_dict(pipeline.state_dict())
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(self):
        self.optimizer.zero_grad()
        self.model.train()(X).abs().sum().backward()
        self.optimizer.step()

    def check(self, pipeline):
        for _ in range(2):  # once for each replica
            assert_close(pipeline.submit({"x": X}).result()["m"], self.model.eval()(X))


def kill(pipeline):
    os.kill(pid := pipeline.workers()[0]["pid"], signal.SIGKILL)
    return pid


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("how", WAYS)
def test_a_count_goes_on_through_micro_batches_a_failed_step_and_a_checkpoint(
    how, replicas, tmp_path
):
    spec = spec_of(stateful.Warming, {"cpu": {"replicas": replicas}}, how=how)
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain = Plain(pipeline, stateful.Warming(how))
        for _ in range(3):
            assert "'m." in pipeline.train_step({"x": X}, micro_batches=4)["note"]
            plain.step()
        with pytest.raises(ModuleError, match="a bad batch"):
            pipeline.train_step({"x": X * torch.nan})
        plain.check(pipeline)
        pipeline.save_checkpoint(tmp_path)
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        pipeline.load_checkpoint(tmp_path)
        pipeline.train_step({"x": X})
        plain.step()
        plain.check(pipeline)


def test_a_cache_keeps_only_the_first_step_whole():
    with hetero.Pipeline(spec_of(stateful.Caching), in_process=True) as pipeline:
        notes = ["note" in pipeline.train_step({"x": X}, micro_batches=2) for _ in range(3)]
    assert notes == [True, False, False]


@pytest.mark.parametrize("as_tensor", [False, True])
def test_extra_state_is_in_the_state_dict_and_in_a_weights_file(as_tensor, tmp_path):
    spec = spec_of(stateful.WithExtraState, as_tensor=as_tensor)
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain = Plain(pipeline, stateful.WithExtraState(as_tensor))
        for _ in range(2):
            pipeline.train_step({"x": X})
            plain.step()
        state = pipeline.state_dict()
        assert state["m._extra_state"] == plain.model.get_extra_state()
        pipeline.save_weights(tmp_path / "w")
    with hetero.Pipeline(spec | {"weights": str(tmp_path / "w")}, in_process=True) as pipeline:
        plain.check(pipeline)
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        assert pipeline.load_state_dict(state) == ([], [])
        plain.check(pipeline)


def test_replicas_share_a_weight_that_a_forward_has_written():
    spec = spec_of(stateful.Clamping, {"cpu": {"replicas": 2}})
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain = Plain(pipeline, stateful.Clamping())
        for micro_batches in (1, 2, 2):
            pipeline.train_step({"x": X}, micro_batches)
            plain.step()
            plain.check(pipeline)


@pytest.mark.slow
def test_a_new_worker_goes_on_with_attributes_and_random_numbers(ray_cluster, tmp_path):
    spec = spec_of(stateful.Warming, how="containers")
    spec["modules"][1:1] = [
        {"name": "pair", "type": "Concat", "args": {"dim": 1}, "inputs": ["m", "m"]},
        {"name": "noisy", "type": f"{stateful.__name__}:Noisy"},
    ]
    with hetero.Pipeline(spec | {"outputs": ["noisy"]}) as pipeline:
        for has_snapshot in (False, True):
            if has_snapshot:
                pipeline.load_state_dict(pipeline.state_dict())
            for _ in range(3):
                pipeline.train_step({"x": X})
            before = pipeline.submit({"x": X}).result()
            kill(pipeline)
            assert_close(pipeline.submit({"x": X}).result(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["unrepeatable", "inference", "own loop"])
def test_what_cannot_be_rebuilt_fails_aloud(ray_cluster, case):
    spec, words = {
        "unrepeatable": (spec_of(stateful.Noisy, source="system"), "when repeated"),
        "inference": (spec_of(stateful.Streaming), "in eval mode"),
        "own loop": (spec_of(stateful.WithExtraState), "outside train_step"),
    }[case]
    with hetero.Pipeline(spec) as pipeline:
        for _ in range(4):
            if case == "unrepeatable":
                pipeline.train_step({"x": X})
            else:
                pipeline.train(case == "own loop")(x=X)
        kill(pipeline)
        with pytest.raises(UnavailableError, match=words):
            pipeline.submit({"x": X}).result()


def train_kill_and_compare():
    with hetero.Pipeline(spec_of(stateful.WithExtraState)) as pipeline:
        plain, pids = Plain(pipeline, stateful.WithExtraState()), set()
        for step in range(6):
            if step == 2:
                pipeline.load_state_dict(pipeline.state_dict())
            if step == 4:
                pids.add(kill(pipeline))
            pipeline.train_step({"x": X})
            plain.step()
        plain.check(pipeline)
        (worker,) = pipeline.workers()
        assert worker["pid"] not in pids and forking.twin_of(worker["pid"]) is None
        assert pipeline.statistics().restarts == 1


@pytest.mark.slow
def test_a_worker_that_starts_fresh_is_replaced_by_one_that_does():
    """As a user's do: no process here is a fork of one that has imported anything."""
    code = f"from {__name__} import train_kill_and_compare; train_kill_and_compare()"
    env = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | forking.FRESH
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, check=True, timeout=300)
