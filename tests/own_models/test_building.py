"""Each worker builds its own share of a model, and gets the weights of a whole build."""

import random
import subprocess
import sys
from functools import partial

import pytest
from torch.testing import assert_close

import hetero
from hetero.errors import SpecError
from hetero.modules import build, resolve
from hetero.modules.construction.partial import build_partly
from hetero.scheduler import to_json, to_svg
from hetero.spec import load_spec
from tests.own_models.support import one_module_spec, ranker_spec


@pytest.mark.parametrize(
    ("seed", "dtype"), list(enumerate(["float32"] * 4 + ["float64", "bfloat16"]))
)
def test_any_share_has_the_values_of_a_whole_build(seed, dtype):
    rows = 100 if seed else 90_001  # which is drawn in pieces
    (module,) = load_spec(one_module_spec("Initialized", None, {"rows": rows})).modules
    make = partial(build, module, resolve(module), seed=seed, dtype=dtype)
    whole = make().state_dict()
    names = random.Random(seed).sample(sorted(whole.keys() - {"table.weight"}), 10)
    names += ["noise", "target.weight", "by_numpy.weight", "orthogonal.weight"][: seed + 1]
    share = build_partly(make, lambda built: [built.state_dict()[name] for name in names])
    held = share.state_dict()
    assert_close({k: held[k] for k in names}, {k: whole[k] for k in names}, rtol=0, atol=0)
    assert not held["table.weight"].any()


def test_the_other_parts_take_no_memory():
    script = """
from hetero.modules.construction.partial import build_partly
from tests.own_models.models import Large

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10

before = peak()
build_partly(lambda: Large(200 << 10), lambda built: [built.second.weight])
print(peak() - before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 200 <= int(done.stdout) < 250  # MiB, of a model of 400


def test_a_device_map_changes_no_weight():
    with (
        hetero.Pipeline(ranker_spec(), in_process=True) as split,
        hetero.Pipeline(ranker_spec(None), in_process=True) as whole,
    ):
        assert_close(dict(split.state_dict()), dict(whole.state_dict()), rtol=0, atol=0)


def test_the_plan_shows_the_parts():
    workers = {"model": {"replicas": 2}, "cuda": {"cpus": 0.25}}
    plan = hetero.plan(ranker_spec(workers=workers))
    parts = {each["name"]: each for each in to_json(plan)["workers"] if each["part_of"] == "model"}
    assert [each["address"] for each in parts["model/cpu"]["replicas"]] == [
        "model/cpu",
        "model/cpu#1",
    ]
    assert parts["model/cuda"]["declared_device"] == "cuda"
    assert parts["model/cuda"]["replicas"][0]["cpus"] == 0.25
    assert ["model.tower", "model/cuda", "0", "(model)"] in map(str.split, str(plan).splitlines())
    assert ">model.tower<" in to_svg(plan)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (ranker_spec({"towr": "cuda"}), r"device_map: .*'towr' .*did you mean 'tower'"),
        (ranker_spec({"tables.c": "cpu"}), r"'tables\.\w'.*'tables\.\w'"),
        (ranker_spec({"tables": "cpu", "words": 0}), r"'tables\.a\.weight' on cpu .* tied"),
        (ranker_spec({"tower": "tpu"}), r"device_map\.tower: 'tpu' is not a device"),
        (ranker_spec({}), "names no submodule"),
        (ranker_spec(["tower"]), "expected a map"),
        (ranker_spec(workers={"cuda": {"replicas": 2}}), "replicas to its worker, 'model'"),
        (
            ranker_spec(optimizer={"type": "SGD", "update_during_backward": True}),
            "has a device_map",
        ),
    ],
)
def test_planning_refuses(spec, cause):
    with pytest.raises(SpecError, match=cause):
        hetero.plan(spec)


def test_a_part_that_refers_to_another_worker_is_refused():
    spec = one_module_spec("Entangled", {"second": "cuda"})
    with pytest.raises(SpecError, match=r"'second\.others' refers to 'first'"):
        hetero.Pipeline(spec, in_process=True)
