"""`function` in place of a type, and NumPy results."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from hetero.errors import SpecError
from hetero.pipeline.identity import identity_of_spec
from hetero.spec import load_spec
from tests.jobs.rows import run_job
from tests.pipeline import steps

STEPS = steps.__name__
X = torch.tensor([[1.0, 2.0], [3.0, 0.0]])
SIZES = {"in_features": 2, "out_features": 2}


def spec_of(module, dtype="float32", **fields):
    return {"inputs": {"x": {"dtype": dtype}}, "modules": [{"name": "y", **module}], **fields}


def answer(module, x=X):
    with hetero.Pipeline(spec_of(module), in_process=True) as pipeline:
        return pipeline(x=x)["y"]


def test_gradients_and_training_pass_through_functions_on_each_device(ray_cluster):
    blend = {"function": f"{STEPS}:blend", "args": {"share": 0.25}}
    spec = {
        "fallback": "cpu",
        "inputs": {"x": {"shape": [-1, 2]}},
        "modules": [
            {"name": "dense", "type": "Linear", "args": SIZES},
            {"name": "near", **blend, "inputs": ["dense", "x"]},
            {"name": "far", **blend, "inputs": {"b": "near", "a": "x"}, "device": "cuda"},
            {"name": "cost", "function": "torch:sum"},
        ],
        "loss": "cost",
        "optimizer": {"type": "SGD", "args": {"lr": 0.1}},
    }
    plain = nn.ModuleDict({"dense": nn.Linear(2, 2)})
    ours, theirs = (X.clone().requires_grad_() for _ in range(2))
    with hetero.Pipeline(spec) as pipeline:
        assert "dense, near" in str(pipeline.plan) and "far, cost" in str(pipeline.plan)
        plain.load_state_dict(pipeline.state_dict())
        expected = steps.blend(theirs, steps.blend(plain.dense(theirs), theirs, 0.25), 0.25).sum()
        expected.backward()
        found = pipeline(x=ours)["cost"]
        found.backward()
        assert_close((found, ours.grad), (expected, theirs.grad))
        pipeline.zero_grad()
        pipeline.train_step({"x": X})
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        assert_close(dict(pipeline.state_dict()), dict(plain.state_dict()))


def test_any_callable_will_do_and_its_args_may_have_any_name():
    assert_close(answer({"function": f"{STEPS}:tripled"}), X * 3)
    assert_close(answer({"function": "torch:Tensor.sum", "args": {"dim": 1}}), X.sum(1))
    assert_close(answer({"function": f"{STEPS}:blend", "args": {"b": 4}}), steps.blend(X, 4))


@pytest.mark.parametrize(
    ("module", "pattern"),
    [
        ({}, "type: this field is required"),
        ({"function": "blend"}, "function: .*package.module:name"),
        ({"function": f"{STEPS}:lower", "type": "ReLU"}, "function: .*drop one"),
        ({"function": f"{STEPS}:blent"}, "function: .*did you mean 'blend'"),
        ({"function": f"{STEPS}:Doubles"}, "function: .*class as `type`"),
        ({"function": f"{STEPS}:a_module"}, "function: .*class as `type`"),
        ({"function": "math:pi"}, "function: .*not a function"),
        ({"function": f"{STEPS}:blend"}, "args: blend needs b; add to its inputs or args"),
        ({"function": f"{STEPS}:blend", "args": {"b": 1, "shar": 1}}, "args.shar: .*'share'"),
        ({"function": f"{STEPS}:blend", "args": {"a": 1, "b": 1}}, "args.a: its inputs give"),
        ({"function": f"{STEPS}:blend", "inputs": {"c": "x"}}, r"inputs: .*takes \(a, b, share\)"),
        ({"function": f"{STEPS}:lower", "inputs": ["x", "x"]}, "inputs: .*too many"),
        ({"function": f"{STEPS}:lower", "inputs": []}, "inputs: .*missing .*'texts'"),
        ({"type": f"{STEPS}:blend"}, "args: .*nn.Module.*`function`"),
        ({"type": f"{STEPS}:optional"}, "type: .*nn.Module.*`function`"),
    ],
)
def test_planning_names_a_mistake(module, pattern):
    with pytest.raises(SpecError, match=rf"^modules\.y\.{pattern}"):
        hetero.plan(spec_of(module))


def test_a_compiled_function_as_a_type_gets_the_advice_when_it_is_built():
    with pytest.raises(SpecError, match=r"nn\.Module.*`function`"):
        answer({"type": "torch:sigmoid"})


def test_a_spec_comes_back_from_its_dump_and_differs_from_the_type_of_that_name():
    spec, as_type = (load_spec(spec_of({key: f"{STEPS}:optional"})) for key in ("function", "type"))
    assert load_spec(json.loads(spec.model_dump_json())) == spec
    assert identity_of_spec(spec)["module:y"] != identity_of_spec(as_type)["module:y"]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        *[("float64", torch.float64), (">i4", torch.int32), ("longlong", torch.int64)],
        *[("bool", torch.bool), ("longdouble", torch.float64), ("complex64", torch.complex64)],
    ],
)
def test_an_array_of_any_layout_becomes_a_tensor(dtype, expected):
    found = answer({"function": f"{STEPS}:array_of", "args": {"dtype": dtype}})
    assert_close(found, X.flip(1).to(expected))


def test_a_list_of_arrays_stays_a_list_of_rows():
    found = answer({"function": f"{STEPS}:uneven"}, [1, 2])
    assert [each.tolist() for each in found] == [[0], [0, 1]]
    assert not any(map(torch.is_tensor, found))


def test_a_class_may_fill_its_array_again():
    spec = spec_of({"type": f"{STEPS}:Doubles"}, outputs=["y", "z"])
    spec["modules"].append({"name": "z", "type": f"{STEPS}:Doubles"})
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        assert_close(pipeline(x=X), {"y": X * 2, "z": X * 4})


def test_arrays_feed_the_next_module_and_are_a_jobs_rows(tmp_path):
    texts = ["good", "bad", "so so", "fine", "o"]
    (tmp_path / "rows.csv").write_text("\n".join(["x", *texts]))
    outputs = ["dense", "y.more.0", "y.more.1"]
    spec = spec_of({"function": f"{STEPS}:measure"}, "string", outputs=outputs)
    spec["modules"].append({"name": "dense", "type": "Linear", "args": SIZES, "inputs": "y.sizes"})
    plain = nn.ModuleDict({"dense": nn.Linear(2, 2)})
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain.load_state_dict(pipeline.state_dict())
        run_job(pipeline, tmp_path / "rows.csv", tmp_path / "out.jsonl")
        assert pipeline.plan.notes == ()  # so the rows did run together
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    sizes = torch.from_numpy(steps.measure(texts)["sizes"]).float()
    assert_close(torch.tensor([row["dense"] for row in rows]), plain.dense(sizes))
    assert [(row["y.more.0"], row["y.more.1"]) for row in rows] == [(e.upper(), e) for e in texts]


@pytest.mark.parametrize("in_process", [True, False])
def test_half_of_a_character_is_named_and_the_pipeline_goes_on(in_process, ray_cluster):
    spec = spec_of({"function": f"{STEPS}:lower"}, "string", outputs=["y", "z"])
    spec["modules"].append({"name": "z", "function": f"{STEPS}:halved"})
    with hetero.Pipeline(spec, in_process=in_process) as pipeline:
        for text, output in [("Cut\ud83d", "y"), ("Cut", "z")]:
            with pytest.raises(hetero.HeteroError, match=r"lone surrogate.*\w\\ud83d"):
                pipeline.compute({"x": ["Whole", text]}, outputs=[output])
        assert pipeline.compute({"x": ["Whole 🙂"]}, outputs=["y"]) == {"y": ["whole 🙂"]}
