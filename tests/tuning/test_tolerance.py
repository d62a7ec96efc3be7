"""`hetero tune --tolerance`, with real answers and made-up rates."""

import contextlib
import json
import math
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from typer.testing import CliRunner

import hetero
from hetero.cli.main import app
from hetero.data import TableOptions
from hetero.errors import ModuleError
from hetero.runtime.resources import find_resources
from hetero.tuning import tuner
from hetero.tuning.answers import relative_error
from hetero.tuning.drafts import Draft
from hetero.tuning.sample import Sample
from hetero.tuning.workload import Workload

IN_PROCESS = partial(hetero.Pipeline, in_process=True)
FIELDS = ("dtype", "autocast", "quantize", "compile")


@pytest.fixture(autouse=True)
def made_up_rates(monkeypatch):
    """Each field that the pipeline's name has doubles its rate, and any other halves it."""

    def measure_rate(self, pipeline, *_):
        (module,), likes = pipeline.spec.modules, pipeline.spec.name.split("_")
        used = [field for field in FIELDS if getattr(module, field) not in (None, False, "float32")]
        return 1e3 * math.prod(2 if field in likes else 0.5 for field in used)

    monkeypatch.setattr(Workload, "measure_rate", measure_rate)
    monkeypatch.setattr(tuner, "_MOST_SECONDS", 0.02)
    monkeypatch.setattr(tuner, "_LEAST_COMPILING_SECONDS", math.inf)
    monkeypatch.setattr(tuner.Tuner, "_try_sizings", lambda self: None)
    monkeypatch.setattr("hetero.cli.tune.exit_on_stop_signals", lambda: None)


def spec_of(*likes, own=None, **fields):
    module = {"name": "a", "type": "tests.tuning.modules:Dense"} | (own or {})
    inputs = {"x": {"shape": [-1, 4], "columns": "a:d"}}
    return {"name": "_".join(["likes", *likes]), "inputs": inputs, "modules": [module], **fields}


def tune(fields, data, tolerance, start=IN_PROCESS):
    """The module's fields of arithmetic, the outcome, and what was told."""
    draft, lines = Draft(fields, data.parent, {}), []
    sample = Sample(draft.spec, draft.spec.outputs, data, TableOptions())
    resources = find_resources(None, in_process=True, with_memory=False)
    options = {"deadline": time.monotonic() + 600, "tolerance": tolerance, "tell": lines.append}
    outcome = tuner.Tuner(draft, sample, start, resources, **options).run()
    (written,) = outcome.draft.fields["modules"]
    return {key: written[key] for key in FIELDS if key in written}, outcome, "\n".join(lines)


def command(data, fields, *flags):
    spec, output = data.with_name("spec.yaml"), data.with_name("tuned.yaml")
    spec.write_text(yaml.safe_dump(fields))
    words = ["tune", str(spec), "--data", str(data), "--output", str(output), *flags]
    return CliRunner().invoke(app, words), output


@pytest.mark.parametrize(
    ("fields", "tolerance", "chosen"),
    [
        (spec_of(), 0.05, {}),
        (spec_of("autocast"), 0.05, {"autocast": "bfloat16"}),
        (spec_of("dtype", "quantize"), 0.05, {"dtype": "bfloat16", "quantize": "int8"}),
        (spec_of(own={"dtype": "bfloat16"}), 0.05, {"dtype": "float32"}),
        (spec_of(own={"autocast": "bfloat16"}), 0.05, {"dtype": "float32"}),
        (spec_of("dtype", "quantize"), 1e-4, {}),
        (spec_of("dtype", "quantize"), None, {}),
        (spec_of("dtype", "quantize", own={"args": {"gives_integers": True}}), 0.05, {}),
        (spec_of("dtype", "quantize", optimizer="SGD"), 0.05, {}),
    ],
)
def test_it_keeps_what_is_faster_and_near_enough(data, fields, tolerance, chosen):
    found, outcome, told = tune(fields, data, tolerance)
    assert found == chosen, told
    assert 0 < outcome.error <= tolerance if chosen else outcome.error == 0
    assert "`compile: true` for 'a': not tried, for want of time" in told


def test_a_failure_to_compile_is_told(data, monkeypatch):
    def start(spec):
        if spec.modules[0].compile:
            raise ModuleError("there is no compiler")
        return IN_PROCESS(spec)

    monkeypatch.setattr(tuner, "_LEAST_COMPILING_SECONDS", 0)
    found, _, told = tune(spec_of("compile"), data, None, start)
    assert not found and "`compile: true` for 'a': failed: there is no compiler" in told


@pytest.mark.long
def test_compiling_needs_no_tolerance(data, monkeypatch):
    monkeypatch.setattr(tuner, "_LEAST_COMPILING_SECONDS", 0)
    found, _, told = tune(spec_of("compile", "quantize"), data, None)
    assert found == {"compile": True}, told


def test_the_command_prints_the_error_of_what_it_writes(data, monkeypatch):
    here = SimpleNamespace(resources=partial(find_resources, None, True, with_memory=False))
    monkeypatch.setattr("hetero.actors.cluster.connect", lambda _: contextlib.nullcontext(here))
    monkeypatch.setattr("hetero.pipeline.pipeline.Pipeline", IN_PROCESS)
    data.write_text("a,b,c,d\n1,2,3,4\n")
    result, output = command(data, spec_of("quantize"), "--tolerance", "0.02")
    assert result.exit_code == 0, result.exception
    assert yaml.safe_load(output.read_text()) == spec_of("quantize", own={"quantize": "int8"})
    with IN_PROCESS(output) as tuned, IN_PROCESS(spec_of()) as original:
        found, expected = (p(torch.tensor([[1.0, 2, 3, 4]]))["a"] for p in (tuned, original))
    error = ((found - expected).norm() / expected.norm()).item()
    assert json.loads(result.stdout)["error"] == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize("bad", ["-0.1", "nan", "inf"])
def test_a_bad_tolerance_is_refused(data, bad):
    result, output = command(data, spec_of(), "--tolerance", bad)
    assert f"--tolerance is {bad}; give" in str(result.exception) and not output.exists()


def test_the_error_is_the_worst_rows():
    expected = torch.tensor([[300.0, 400.0], [0.3, 0.4], [0, 0], [1, -math.inf]])
    found = expected + torch.tensor([[5.0, 0], [0, 0.05], [0, 0], [0, 0]])
    assert relative_error({"a": [found]}, {"a": [expected]}) == pytest.approx(0.1)
    jagged = [
        torch.nested.nested_tensor([x[0], x[1, 1:]], layout=torch.jagged) for x in (found, expected)
    ]
    assert relative_error(*jagged) == pytest.approx(0.125)
    assert relative_error([("yes", 0.99)], [("yes", 1.0)]) == pytest.approx(0.01)
    for other in (expected + 1e-9, expected * math.nan, expected[:2], expected.long(), None):
        assert relative_error(other, expected) == math.inf
    assert relative_error(["yes"], ["no"]) == math.inf
