"""The same plan with no Ray: the same answers, on the caller's own thread."""

import cProfile
import json
import pstats
import random
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hetero
from tests.own_models import models
from tests.own_models.support import batch, inputs_of, one_module_spec, plain_ranker, ranker_spec
from tests.server import ROOT


@pytest.fixture(scope="module")
def pipeline():
    with hetero.Pipeline(ranker_spec(), in_process=True) as pipeline:
        yield pipeline


def test_it_is_the_same_plan(pipeline):
    usual = hetero.plan(ranker_spec())
    assert pipeline.plan.stages == usual.stages
    assert [(w.name, w.modules) for w in pipeline.plan.workers] == [
        (w.name, w.modules) for w in usual.workers
    ]


def test_a_profiler_sees_every_part(pipeline):
    with cProfile.Profile() as python, torch.profiler.profile() as operators:
        pipeline.submit(inputs_of(batch(0))).result()
    assert models.Tower.forward.__code__.co_firstlineno in {
        line for file, line, _ in pstats.Stats(python).stats if file == models.__file__
    }
    assert {"aten::embedding", "aten::tanh"} <= {each.name for each in operators.events()}


def test_neither_sides_modes_nor_seeds_reach_the_other(pipeline):
    plain, data = plain_ranker(pipeline), inputs_of(batch(0))
    with torch.inference_mode():
        result = pipeline(**data)["model"]
    assert_close(result, plain(**data))
    with torch.autocast("cpu"), torch.no_grad():
        assert_close(pipeline(**data)["model"], plain(**data))
    before, pythons = torch.get_rng_state(), random.getstate()
    pipeline.train_step(batch(0), micro_batches=2)
    assert torch.equal(torch.get_rng_state(), before) and torch.is_grad_enabled()
    assert random.getstate() == pythons


def test_a_checkpoint_around_it(pipeline):
    plain, data = plain_ranker(pipeline), inputs_of(batch(0))
    features = data["features"].requires_grad_()
    result = checkpoint(pipeline, data["ids"], features, use_reentrant=False)["model"]
    assert_close(
        torch.autograd.grad(result.sum(), features),
        torch.autograd.grad(plain(**data).sum(), features),
    )


@pytest.mark.parametrize("recomputes", [None, False, True])
def test_steps_are_those_of_the_undivided_module(recomputes):
    """Dropout too, and with the tower in a checkpoint of either kind."""
    args, weights = {"recomputes": recomputes}, []
    for spec in (ranker_spec(args=args), ranker_spec(None, args)):
        with hetero.Pipeline(spec, in_process=True) as each:
            for seed in range(3):
                assert "note" not in each.train_step(batch(seed), micro_batches=4)
            weights.append(dict(each.state_dict()))
    assert_close(*weights)


def test_replicas_and_checkpoints_go_between_divided_and_whole(tmp_path):
    with (
        hetero.Pipeline(ranker_spec(workers={"model": {"replicas": 2}}), in_process=True) as split,
        hetero.Pipeline(ranker_spec(None), in_process=True) as whole,
    ):
        whole.train_step(batch(0), micro_batches=4)
        whole.save_checkpoint(tmp_path)
        split.load_checkpoint(tmp_path)
        for each in (split, whole):
            each.train_step(batch(1), micro_batches=4)
        assert_close(dict(split.state_dict()), dict(whole.state_dict()))


def test_a_trial_finds_a_batch_norm_in_a_part_and_moves_no_statistic():
    spec = one_module_spec("Normed", {"inner": "cuda"}, optimizer="SGD", loss="cost")
    spec["modules"].append({"name": "cost", "type": "L1Cost"})
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        result = pipeline.train_step({"x": torch.randn(16, 4)}, micro_batches=2)
        assert "not cut into micro-batches" in result["note"]
        assert pipeline.state_dict()["model.inner.1.num_batches_tracked"] == 2


def test_ragged_rows_go_to_a_part_and_come_back():
    spec = one_module_spec("Tagged", {"bags": "cpu", "words": "cuda"})
    spec["inputs"] = {"x": {"dtype": "int64", "ragged": True}}
    rows = torch.nested.nested_tensor([[1, 2], [3], [4, 1, 1]], layout=torch.jagged)
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain = torch.nn.ModuleDict({"model": models.Tagged()})
        plain.load_state_dict(pipeline.state_dict())
        results = pipeline(rows)["model"], plain["model"](rows)
        assert_close(*results)
        sum(results).sum().backward()
        for name, gradient in pipeline.gradients().items():
            assert_close(gradient.to_dense(), plain.get_parameter(name).grad.to_dense())


def test_a_command_imports_no_ray_and_shows_prints_and_the_modules_traceback(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(ranker_spec()))
    (tmp_path / "in.csv").write_text("a,b,f0,f1,f2,f3\n1,2,102,0,0,0\n1,2,101,0,0,0\n")
    no_ray = "import sys; sys.modules['ray'] = None; from hetero.cli.main import main; main()"
    flags = ["--data", tmp_path / "in.csv", "--output", tmp_path / "out.csv", "--batch-size", "1"]
    command = [sys.executable, "-c", no_ray, "run", tmp_path / "spec.json", "--in-process", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "a word from the tower" in done.stderr and not done.stdout
    assert 'raise ValueError("the tower was told to fail")' in done.stderr
