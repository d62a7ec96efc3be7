"""Profiles. Times are compared only with sleeps, which cannot end early."""

import json
from functools import partial
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.data import TableOptions
from hetero.errors import SpecError, UnreadableError
from hetero.scheduler.profile import StageProfile, load_profile
from hetero.scheduler.profile_table import profile_table
from hetero.spec import load_spec
from hetero.tuning import profiling
from hetero.tuning.sample import Sample

HERE = "tests.tuning.modules"
SPEC = {
    "name": "measured",
    "fallback": "cpu",
    "inputs": {
        "x": {"shape": [-1, 4], "columns": "a:d"},
        "y": {"shape": [-1, 1], "columns": ["y"]},
    },
    "modules": [
        {
            "name": "wide",
            "type": "Linear",
            "args": {"in_features": 4, "out_features": 64},
            "inputs": "x",
        },
        {"name": "back", "type": f"{HERE}:SlowBackward"},
        {"name": "slow", "type": f"{HERE}:Sleep", "args": {"each_call": 0.03}, "device": "cuda"},
        {"name": "narrow", "type": f"{HERE}:Widening"},
        {"name": "error", "type": "MSELoss", "inputs": ["narrow", "y"]},
    ],
    "outputs": ["narrow"],
    "loss": "error",
    "optimizer": "Adam",
    "batching": {"max_size": 8},
}
WEIGHT_BYTES, VALUE_BYTES = 4 * (4 * 64 + 64), 4 * 8 * 64


def run_profile(data, *flags):
    (spec := data.with_name("spec.json")).write_text(json.dumps(SPEC))
    result = CliRunner().invoke(
        app, ["profile", str(spec), "--data", str(data), "--seconds", "0.4", *flags]
    )
    assert result.exit_code == 0, result.exception
    return result.stdout


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(
        "hetero.cli.profile.start_pipeline", partial(hetero.Pipeline, in_process=True)
    )
    monkeypatch.setattr("hetero.cli.profile.exit_on_stop_signals", lambda: None)


def measure(spec, data, **options):
    spec = load_spec(spec)
    sample = Sample(spec, spec.inputs, data, TableOptions())
    start = partial(hetero.Pipeline, in_process=True)
    options = {"size": 8, "seconds": 0.2, "trains": False, "has_gpu": False} | options
    return profiling.profile_spec(spec, sample, start, **options)[0]


@pytest.mark.slow
def test_the_command_measures_modules_and_crossings(ray_cluster, data, tmp_path, monkeypatch):
    monkeypatch.setattr("hetero.cli.profile.exit_on_stop_signals", lambda: None)
    saved, drawing = tmp_path / "profile.json", tmp_path / "plan.svg"
    printed = run_profile(data, "--json", "--output", str(saved), "--svg", str(drawing))
    assert json.loads(printed) == json.loads(saved.read_text())
    profile = load_profile(saved, load_spec(SPEC))
    wide, back, slow, narrow, error = profile.modules
    assert (wide.weight_bytes, wide.gradient_bytes) == (WEIGHT_BYTES, WEIGHT_BYTES)
    assert wide.optimizer_bytes == 2 * WEIGHT_BYTES + 2 * 4  # and two counts of steps
    assert wide.activation_bytes == VALUE_BYTES and narrow.activation_bytes > 100 * VALUE_BYTES
    assert slow.seconds["cpu"] >= 0.03 and back.training_seconds["cpu"] >= 0.02
    assert error.seconds["cpu"] > 0
    sizes = {each.value: each.bytes for each in profile.crossings if each.seconds > 0}
    assert sizes == {"x": 128, "y": 32, "back": VALUE_BYTES, "narrow": 32, "error": 4}
    assert (profile.pace.index, profile.pace.worker) == (1, "cuda")
    assert "Stage 1 (slow, narrow, error) on worker 'cuda' sets the pace" in profile_table(profile)
    assert drawing.read_text().count("slowest") == 1


def test_data_without_labels_is_profiled_for_inference(ray_cluster, in_process, tmp_path):
    (data := tmp_path / "data.csv").write_text("a,b,c,d\n1,2,3,4\n")
    table = run_profile(data)
    assert "training was not measured" in table and "With backward" not in table


def test_replicas_count_for_the_pace():
    stages = [
        StageProfile(0, "many", "cpu", 4, ["a"], 9.0),
        StageProfile(1, "twice", "cpu", 1, ["b"], 2.0),
        StageProfile(2, "once", "cpu", 1, ["c"], 2.5),
        StageProfile(3, "twice", "cpu", 1, ["d"], 1.0),
    ]
    assert profiling._pace(stages).index == 1


def test_a_profile_decides_who_gets_the_gpu(data):
    """By its size the layer seems the slower, but the sleep that follows the other is."""
    layer = {"type": "Linear", "inputs": "x", "device": "auto"}
    spec = SPEC | {"loss": None, "optimizer": None, "outputs": ["large", "slow"]}
    spec["modules"] = [
        {"name": "large", **layer, "args": {"in_features": 4, "out_features": 1000}},
        {"name": "small", **layer, "args": {"in_features": 4, "out_features": 800}},
        {"name": "slow", "type": f"{HERE}:Sleep", "args": {"each_call": 0.05}},
    ]
    profile = measure(spec, data)
    for module in profile.modules:
        module.activation_bytes = 0
    limited = spec | {"max_memory": {"cuda": 21_000}}
    guessed, measured = (hetero.plan(limited, in_process=True, profile=e) for e in (None, profile))
    assert [each.device for each in guessed.choices] == ["cuda", "cpu", "cpu"]
    assert [each.device for each in measured.choices] == ["cpu", "cuda", "cuda"]
    assert " ms a batch" in measured.choices[1].reason


def test_a_profiles_activations_grow_with_the_specs_batch(data):
    layer = SPEC["modules"][0] | {"device": "auto"}
    spec = SPEC | {"modules": [layer], "loss": None, "optimizer": None, "outputs": ["wide"]}
    profile = measure(spec, data)
    choices = [
        hetero.plan(
            spec | {"batching": {"max_size": rows}, "max_memory": {"cuda": "100KiB"}},
            in_process=True,
            profile=profile,
        ).choices[0]
        for rows in (1, 8, 800)
    ]
    assert [(each.bytes - WEIGHT_BYTES) / VALUE_BYTES for each in choices] == [1, 1, 100]
    assert choices[-1].device == "cpu"


def test_modules_are_also_run_on_the_other_kind_of_device(data):
    spec = load_spec(SPEC | {"max_memory": {"cuda": "1GiB"}})
    profile = measure(spec, data, has_gpu=True)
    assert profile.notes == []
    profile.modules[2].seconds = {"cuda": 1.0}
    (_, on_cpu), (_, on_gpu) = profiling._other_placements(spec, profile)
    assert {module.device for module in on_cpu.modules} == {"cpu"}
    assert [module.device for module in on_gpu.modules] == ["auto", "auto", "cpu", "auto", "cpu"]


def test_a_profile_serves_only_its_own_spec(data, tmp_path):
    (saved := tmp_path / "profile.json").write_bytes(measure(SPEC, data).to_json())
    moved = [each | {"device": "auto"} for each in SPEC["modules"]]
    same = SPEC | {"modules": moved, "workers": {"cpu": {"replicas": 2}}, "batching": None}
    assert len(hetero.plan(same, in_process=True, profile=saved).choices) == 5
    slower = [*moved[:2], moved[2] | {"args": {"each_call": 1}}, *moved[3:]]
    for change in ({"name": "other"}, {"modules": slower}, {"optimizer": "SGD"}):
        with pytest.raises(SpecError, match=r"profile\.json: this is the profile of another spec"):
            hetero.plan(SPEC | change, in_process=True, profile=saved)
    fields = json.loads(saved.read_text())
    for content, fault in [
        (fields | {"version": 2}, "its version is 2"),
        (fields | {"modules": [{}]}, "is damaged"),
        ([], "is not a profile"),
        (SPEC, "is not a profile"),
    ]:
        saved.write_bytes(msgspec.json.encode(content))
        with pytest.raises(UnreadableError, match=fault):
            hetero.plan(SPEC, in_process=True, profile=saved)


def test_a_saved_profile_of_version_1_still_opens():
    folder = Path(__file__).parent
    profile = load_profile(folder / "profile-version-1.json", load_spec(SPEC))
    assert profile.modules[0].weight_bytes == WEIGHT_BYTES
