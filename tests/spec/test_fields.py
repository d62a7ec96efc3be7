import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hetero.errors import SpecError
from hetero.spec import PipelineSpec, load_spec

DIGITS = Path(__file__).parents[2] / "examples" / "digits.yaml"


def spec_of(*modules, **fields):
    return {"inputs": {"x": {}}, "modules": [{"type": "ReLU", **m} for m in modules], **fields}


def test_digits_has_every_default_filled_in():
    spec = load_spec(DIGITS)
    assert [(m.name, m.inputs, m.worker, m.casts_out) for m in spec.modules] == [
        ("scaled", ["pixels"], "cpu", True),
        ("encoded", ["scaled"], "cuda", False),
        ("code", ["encoded"], "cuda", False),
        ("decoded", ["code"], "cuda", False),
        ("error", ["decoded", "scaled"], "cuda", False),
        ("sparsity", ["code"], "cuda", False),
    ]
    assert spec.loss == {"error": 1.0, "sparsity": 3e-6}
    assert spec.needed(["sparsity"]) == {"pixels", "scaled", "encoded", "code", "sparsity"}


def test_a_resolved_spec_survives_json_unchanged():
    spec = load_spec(
        spec_of(
            {"name": "late", "inputs": {"input": "early.0"}},
            {"name": "early", "inputs": "x", "device": "GPU:1", "args": {"limit": math.inf}},
            {"name": "constant", "inputs": []},
            workers={"gpu:1": {"gpus": 0.5, "labels": {"spot": True, "rack": 7}}},
            optimizer="torch.optim.SGD",
            batching={},
        )
    )
    assert [module.name for module in spec.modules] == ["early", "late", "constant"]
    assert spec.workers["cuda:1"].labels == {"spot": "true", "rack": "7"}
    assert spec.optimizer.type == "SGD"
    assert load_spec(json.loads(json.dumps(spec.model_dump(mode="json")))) == spec
    assert PipelineSpec(**dict(spec)) == spec


def test_the_default_output_is_the_module_written_last():
    spec = load_spec(spec_of({"name": "b", "inputs": "a"}, {"name": "a", "inputs": "x"}))
    assert spec.outputs == ["a"]


@pytest.mark.parametrize(
    ("written", "device"),
    [("CUDA", "cuda"), ("gpu", "cuda"), ("cuda:0", "cuda"), ("Cuda:2", "cuda:2"), ("CPU", "cpu")],
)
def test_spellings_of_a_device(written, device):
    (module,) = load_spec(spec_of({"name": "a", "device": written})).modules
    assert (module.device, module.worker) == (device, device)


def test_torch_objects_stand_for_their_names():
    written = {"name": "a", "device": torch.device("cuda", 1), "dtype": torch.half}
    (module,) = load_spec(spec_of(written)).modules
    assert (module.device, module.dtype) == ("cuda:1", "float16")


def test_workers_and_devices_follow_the_first_input():
    spec = load_spec(
        spec_of(
            {"name": "a", "device": "cuda", "worker": "left"},
            {"name": "b"},
            {"name": "c", "worker": "right"},
            {"name": "d", "inputs": ["x", "c"]},
            {"name": "e", "worker": "far"},
            {"name": "f", "worker": "far", "device": "cuda:1"},
            {"name": "g", "device": "cuda"},
        )
    )
    assert [(module.worker, module.device) for module in spec.modules] == [
        ("left", "cuda"),
        ("left", "cuda"),
        ("right", "cuda"),
        ("cpu", "cpu"),
        ("far", "cuda:1"),
        ("far", "cuda:1"),
        ("cuda", "cuda"),
    ]


@pytest.mark.parametrize(
    ("fields", "casts_out"),
    [
        ({}, False),
        ({"dtype": "double"}, True),
        ({"dtype": "float64", "cast_in": False}, False),
        ({"dtype": "float64", "cast_out": False}, False),
        ({"cast_in": False, "cast_out": True}, True),
    ],
)
def test_cast_out_follows_cast_in(fields, casts_out):
    assert load_spec(spec_of({"name": "a", **fields})).modules[0].casts_out is casts_out


def test_overrides_replace_fields_and_leave_the_source_alone():
    spec = load_spec(spec_of({"name": "a"}))
    changed = load_spec(spec, fallback="CPU", weights="w.safetensors", seed=None)
    assert (changed.fallback, changed.weights) == ("cpu", str(Path.cwd() / "w.safetensors"))
    assert (spec.fallback, spec.weights) == (None, None)


A = {"name": "a"}
FAULTS = [
    (spec_of(A, ouputs=["a"]), "ouputs", "did you mean 'outputs'?"),
    (spec_of({**A, "devise": "cpu"}), "modules.a.devise", "did you mean 'device'?"),
    (spec_of({**A, "device": "cdua"}), "modules.a.device", "did you mean 'cuda'?"),
    (spec_of({**A, "device": "tpu:1"}), "modules.a.device", "not a device"),
    (spec_of({**A, "dtype": "flaot64"}), "modules.a.dtype", "did you mean 'float64'?"),
    (spec_of({**A, "dtype": "int64"}), "modules.a.dtype", "not a floating type"),
    (spec_of({**A, "args": [1]}), "modules.a.args", "expected a map"),
    (spec_of({}), "modules.0.name", "required"),
    (spec_of({"name": "a.b"}), "modules.0.name", "not a name"),
    (spec_of({"name": False}), "modules.0.name", "in quotes"),
    (spec_of(A, name="../up"), "name", "not a name"),
    (spec_of(), "modules", "empty"),
    (spec_of(A, A), "modules.a.name", "repeated"),
    (spec_of({"name": "x"}), "modules.x.name", "an input has it"),
    (spec_of({"name": "code"}, {**A, "inputs": "cod"}), "modules.a.inputs", "mean 'code'?"),
    (spec_of({**A, "inputs": "x.0"}), "modules.a.inputs", "picks from an input"),
    (spec_of({**A, "inputs": ["x", "x."]}), "modules.a.inputs.1", "not a reference"),
    (spec_of({**A, "inputs": "a"}), "modules.a.inputs", "cycle, a → a"),
    (
        spec_of({**A, "inputs": "c"}, {"name": "b"}, {"name": "c"}, {"name": "d"}),
        "modules.a.inputs",
        "cycle, a → b → c → a",
    ),
    (spec_of(A, inputs={"x": {}, "y": {}}), "modules.a.inputs", "which of x, y"),
    (spec_of(A, inputs={"x": {"shape": [-2]}}), "inputs.x.shape.0", "-1"),
    (spec_of(A, inputs={"x": {"shape": [True]}}), "inputs.x.shape.0", "expected a number"),
    (spec_of(A, inputs={"x": {"dtype": "string", "shape": [-1, 2]}}), "inputs.x", "one text"),
    (spec_of(A, seed=2**64), "seed", "less than"),
    (spec_of(A, fallback="gpu"), "fallback", "'cpu'"),
    (spec_of(A, outputs=["a", "a"]), "outputs", "repeated"),
    (spec_of(A, outputs=["b"]), "outputs", "'b'"),
    (spec_of(A, loss={"x": 1}), "loss", "is an input"),
    (spec_of(A, loss={"a": math.nan}), "loss.a", "finite"),
    (spec_of(A, workers={"cpus": {}}), "workers.cpus", "did you mean 'cpu'?"),
    (spec_of(A, workers={"cpu": {"cpus": 1.5}}), "workers.cpu.cpus", "whole number"),
    (spec_of(A, workers={"cpu": {"gpus": 1}}), "workers.cpu.gpus", "device: cuda"),
    (spec_of(A, workers={"cpu": {"replicas": 0}}), "workers.cpu.replicas", "equal to 1"),
    (
        spec_of({**A, "device": "cuda"}, workers={"cuda": {"gpus": 0}}),
        "workers.cuda.gpus",
        "more than 0",
    ),
    (spec_of({**A, "device": "cpu", "worker": "cuda"}), "modules.a.device", "another worker"),
    (
        spec_of(A, optimizer={"type": "SGD", "clip_norm": 1, "update_during_backward": True}),
        "optimizer",
        "drop one",
    ),
    (
        spec_of(
            A,
            optimizer={"type": "SGD", "update_during_backward": True},
            workers={"cpu": {"replicas": 2}},
        ),
        "optimizer.update_during_backward",
        "replicas of worker 'cpu'",
    ),
]


@pytest.mark.parametrize(("spec", "field", "words"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_fault_is_one_line_that_names_its_field(spec, field, words):
    with pytest.raises(SpecError) as caught:
        load_spec(spec)
    message = str(caught.value)
    assert caught.value.field == field
    assert message.startswith(f"{field}: ") and words in message and "\n" not in message


def test_a_long_chain_written_backwards_needs_no_recursion():
    chain = [{"name": f"m{i}", "inputs": f"m{i - 1}" if i else "x"} for i in range(3000)]
    assert load_spec(spec_of(*reversed(chain))).modules[-1].name == "m2999"


def test_planning_imports_neither_torch_nor_ray():
    script = "import sys, hetero.scheduler; print(sorted({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
