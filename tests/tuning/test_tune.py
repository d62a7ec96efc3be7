"""`hetero tune`, on modules that sleep, so that what is faster does not depend on the machine."""

import json
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.data import TableOptions
from hetero.errors import DeadlineError
from hetero.runtime.resources import find_resources
from hetero.spec import load_spec
from hetero.tuning import tuner, worker_costs
from hetero.tuning.drafts import Draft
from hetero.tuning.prediction import Sizing
from hetero.tuning.sample import Sample
from tests.scheduler.clusters import LAPTOP

HERE = "tests.tuning.modules"
IN_PROCESS = partial(hetero.Pipeline, in_process=True)
INPUTS = {"x": {"shape": [-1, 4], "columns": "a:d"}}


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(tuner, "_MOST_SECONDS", 0.1)
    monkeypatch.setattr("hetero.cli.tune.exit_on_stop_signals", lambda: None)


def sleep(name, kind="Sleep", device=None, **args):
    return {"name": name, "type": f"{HERE}:{kind}", "args": args} | (
        {"device": device} if device else {}
    )


def spec_of(*modules, **fields):
    return {"fallback": "cpu", "inputs": INPUTS, "modules": list(modules), **fields}


def tune(fields, data, seconds=600, start=IN_PROCESS):
    draft, lines = Draft(fields, data.parent, {}), []
    sample = Sample(draft.spec, draft.spec.outputs, data, TableOptions())
    resources = find_resources(None, in_process=True, with_memory=False)
    deadline = time.monotonic() + seconds
    run = tuner.Tuner(draft, sample, start, resources, deadline=deadline, tell=lines.append).run
    return run(), "\n".join(lines)


@pytest.mark.slow
def test_the_command_adds_replicas_where_they_help_and_may_be(ray_cluster, data, monkeypatch):
    most = worker_costs._most_replicas
    monkeypatch.setattr(worker_costs, "_most_replicas", lambda *args: min(most(*args), 2))
    monkeypatch.setattr(tuner, "_MOST_SECONDS", 0.3)
    modules = sleep("fetch", each_row=0.05), sleep("model", device="cuda", each_row=0.02)
    fields = spec_of(*modules, inputs={"x": {"shape": [1, 4], "columns": "a:d"}})
    spec, output = data.with_name("spec.yaml"), data.with_name("tuned.yaml")
    spec.write_text(yaml.safe_dump(fields))
    result = CliRunner().invoke(
        app, ["tune", str(spec), "--data", str(data), "--output", str(output)]
    )
    assert result.exit_code == 0, result.exception
    rates, tuned = json.loads(result.stdout), yaml.safe_load(output.read_text())
    assert list(rates) == ["before", "predicted", "measured"]
    assert rates["before"] < rates["measured"] and rates["before"] < rates["predicted"]
    workers = tuned.pop("workers")
    assert tuned == fields
    assert workers["cpu"]["replicas"] == 2 and "replicas" not in workers.get("cuda", {})


def test_a_cost_for_each_call_makes_batches_larger_and_auto_plain(data):
    fields = spec_of(sleep("a", device="auto", each_call=0.03), max_memory={"cuda": "1GiB"})
    outcome, _ = tune(fields | {"batching": {"max_size": 64, "max_wait_ms": 5}}, data)
    written = outcome.draft.fields
    assert written["batching"]["max_size"] > 512 and written["batching"]["max_wait_ms"] == 5
    assert written["modules"] == [fields["modules"][0] | {"device": "cuda"}]
    assert "workers" not in written and outcome.measured > outcome.before


@pytest.mark.parametrize(
    ("modules", "why"),
    [
        ([sleep("a", "Centre", "cuda", each_call=0.002)], "the answers differ"),
        ([sleep("a", "Noise", each_call=0.002)], "differ from run to run"),
        (
            [sleep("a", device="cuda", each_call=0.002), {"name": "b", "type": "L1Cost"}],
            "size stays",
        ),
    ],
)
def test_nothing_is_written_that_could_change_the_answers(data, modules, why, monkeypatch):
    monkeypatch.setattr(tuner.Tuner, "_try_sizings", lambda _: None)  # threads may win by chance
    fields = spec_of(*modules, batching={"max_size": 32})
    outcome, told = tune(fields, data)
    assert why in told
    assert outcome.draft.fields == fields and outcome.measured == outcome.before


def test_it_does_not_claim_that_a_users_class_keeps_its_rows_apart(data):
    outcome, told = tune(spec_of(sleep("a", device="cuda", each_call=0.002)), data)
    assert "only you can say" in told and "batching" not in outcome.draft.fields


def test_a_function_is_written_back_as_it_was(data):
    module = {"name": "a", "function": "torch:sigmoid", "device": "auto"}
    outcome, _ = tune(spec_of(module), data)
    (written,) = outcome.draft.fields["modules"]
    assert written["device"] != "auto" and written | {"device": "auto"} == module
    assert "batching" not in outcome.draft.fields


def test_a_sample_that_every_batch_repeats_still_shows_that_rows_mix(data, monkeypatch):
    monkeypatch.setattr(tuner.Tuner, "_try_sizings", lambda _: None)
    data.write_text("\n".join(data.read_text().splitlines()[:5]))
    fields = spec_of(sleep("a", "Centre", "cuda", each_call=0.002), batching={"max_size": 32})
    outcome, told = tune(fields, data)
    assert "the answers differ with the batch" in told and outcome.draft.fields == fields


def test_batches_grow_only_while_the_chosen_device_has_room(data):
    wide = {"name": "b", "type": "Linear", "args": {"in_features": 4, "out_features": 256}}
    fields = spec_of(
        sleep("a", device="cuda", each_call=0.03),
        wide | {"device": "auto", "inputs": "x"},
        {"name": "cost", "type": "L1Cost"},
        outputs=["a", "b"],
        loss="cost",
        optimizer="SGD",
        batching={"max_size": 32},
        max_memory={"cuda": "200KiB"},  # and a row's activations take 1 KiB
    )
    outcome, told = tune(fields, data)
    assert outcome.draft.batch_size == 128 and "256: not tried, as the chosen devices" in told
    assert outcome.draft.spec.modules[1].device == "cuda"


def test_settings_of_a_worker_that_auto_leaves_unused_are_dropped(data):
    fields = spec_of(sleep("a", device="auto"), workers={"cuda": {"gpus": 0.5}})
    outcome, _ = tune(fields, data, seconds=0)
    assert outcome.draft.spec.modules[0].device == "cpu" and "workers" not in outcome.draft.fields


@pytest.mark.parametrize("other", [sleep("a", each_row=0.04), sleep("a", "Centre")])
def test_a_trial_that_is_slower_or_differs_is_not_taken(data, other):
    fields = spec_of(sleep("a", each_row=0.01), inputs={"x": {"shape": [1, 4], "columns": "a:d"}})

    def start(spec):
        changed = fields | {"modules": [other]}
        return hetero.Pipeline(changed if spec.workers else spec, in_process=True)

    outcome, told = tune(fields, data, start=start)
    assert "'cpu' ×" in told
    assert outcome.draft.fields == fields and outcome.measured == outcome.before


def test_with_no_time_the_original_is_measured_and_kept(data):
    fields = spec_of(sleep("a", each_call=0.01))
    outcome, told = tune(fields, data, seconds=0)
    assert outcome.draft.fields == fields and outcome.measured > 0 and "time is up" in told


def test_a_pipeline_too_slow_to_measure_is_given_up(data, monkeypatch):
    monkeypatch.setattr(tuner, "_OVERTIME_SECONDS", 0.01)
    with pytest.raises(DeadlineError, match="raise --max-seconds"):
        tune(spec_of(sleep("a", each_call=0.2)), data, seconds=0)


def test_a_written_spec_means_the_same_from_another_folder(tmp_path):
    (tmp_path / "out").mkdir()
    save_file({"a": torch.ones(1)}, tmp_path / "weights.safetensors")
    inputs = {"x": {"columns": ["1e3", "010", "no", "é"]}}
    module = {"name": 7, "type": "Scale", "args": {"factor": 1e-7}}
    fields = spec_of(module, inputs=inputs, weights="weights.safetensors")
    draft = Draft(fields, tmp_path, {}).with_sizings({"cpu": Sizing(3, 1)}, 3, LAPTOP)
    assert draft.fields["workers"] == {"cpu": {"cpus": 0.05, "replicas": 3}}
    for path in (tmp_path / "out/tuned.yaml", tmp_path / "tuned.json"):
        path.write_bytes(draft.encode(path))
        loaded = load_spec(path)
        assert Path(loaded.weights).samefile(tmp_path / "weights.safetensors")
        assert loaded.model_dump(exclude={"weights"}) == draft.spec.model_dump(exclude={"weights"})


def test_only_modules_that_nothing_places_are_opened_to_a_gpu(tmp_path):
    modules = sleep("a"), sleep("b"), sleep("c", device="cpu"), sleep("d")
    opened = Draft(spec_of(*modules), tmp_path, {}).with_open_devices()
    assert [module.device for module in opened.spec.modules] == ["auto", "auto", "cpu", "cpu"]


def test_a_sample_has_the_same_rows_in_batches_of_any_size(tmp_path):
    (data := tmp_path / "texts.csv").write_text("text\nb b\na\nc c c\n")
    spec = load_spec(
        spec_of({"name": "a", "type": "Identity"}, inputs={"text": {"dtype": "string"}})
    )
    sample = Sample(spec, spec.outputs, data, TableOptions())
    assert sample.batches(4, 5) == [{"text": ["c c c", "b b", "b b", "a"]}, {"text": ["a"]}]
    assert sample.batches(5, 5) == [{"text": ["c c c", "b b", "b b", "a", "a"]}]
