"""Means over some of the targets are those of the whole batch, however it is divided."""

import pytest
import torch
from torch import nn

import hetero
from hetero.errors import SpecError

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


class Subclass(nn.CrossEntropyLoss):
    pass


def spec_of(kind, args):
    modules = [
        {"name": "y", "type": "Linear", "args": {"in_features": 3, "out_features": 3}},
        {"name": "error", "type": kind, "args": args, "inputs": ["y", "t"]},
    ]
    modules[0]["inputs"] = ["x"]
    inputs = {"x": {}, "t": {"dtype": "int64"}}
    return {"inputs": inputs, "modules": modules, "loss": "error", "optimizer": "SGD"}


def parts_of(targets, size):
    pairs = zip(X.split(size), torch.tensor(targets).split(size), strict=True)
    return [{"x": x, "t": t} for x, t in pairs]


FUSED = {"in_features": 3, "num_classes": 3}
SMOOTHED = {"weight": [0, 2, 3.0], "label_smoothing": 0.2}


@pytest.mark.parametrize(
    ("kind", "args", "steps"),
    [
        (f"{__name__}:Subclass", {"ignore_index": 2}, [[0, 1] * 4, [2, 2, 2, 0, 1, 1, 0, 1]]),
        (f"{__name__}:Subclass", {}, [[-100] * 4 + [1, 2, 0, 1]]),
        ("CrossEntropyLoss", SMOOTHED, [[0] * 4 + [1, 2] * 2]),
        ("LinearCrossEntropyLoss", FUSED, [[-100] * 3 + [1, 2, 0, 1, 2]]),
    ],
)
def test_micro_batches(kind, args, steps):
    def last_step(count):
        with hetero.Pipeline(spec_of(kind, args), in_process=True) as pipeline:
            result = [pipeline.train_step(*parts_of(t, 8), count) for t in steps][-1]
        return result["loss"], result["grad_norm"]

    assert last_step(4) == pytest.approx(last_step(1), rel=1e-5)


@pytest.mark.parametrize("args", [{}, {"weight": [1, 1, 20.0]}])
def test_evaluating_a_fused_loss(args):
    targets = [-100] * 3 + [1, 2, 0, 1, 2]
    with hetero.Pipeline(spec_of("LinearCrossEntropyLoss", FUSED | args), in_process=True) as p:
        whole = p.compute(*parts_of(targets, 8), ["error"])["error"].item()
        assert p.evaluate(parts_of(targets, 3))["loss"] == pytest.approx(whole, rel=1e-5)


def test_a_batch_whose_smoothed_targets_weigh_nothing_is_refused():
    with (
        hetero.Pipeline(spec_of("CrossEntropyLoss", SMOOTHED), in_process=True) as pipeline,
        pytest.raises(SpecError, match="use ignore_index for that class"),
    ):
        pipeline.evaluate(parts_of([0] * 4 + [1, 2] * 2, 4))


def test_evaluating_a_loss_to_which_an_input_is_added():
    spec = spec_of("CrossEntropyLoss", {}) | {"loss": "total"}
    spec["inputs"]["k"] = {}
    spec["modules"].append({"name": "total", "type": "Add", "inputs": ["error", "k"]})
    batches = [part | {"k": torch.tensor(2.0)} for part in parts_of([0, 1] * 4, 4)]
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        weights = pipeline.state_dict()
        logits = X @ weights["y.weight"].T + weights["y.bias"]
        error = nn.functional.cross_entropy(logits, torch.tensor([0, 1] * 4)).item()
        assert pipeline.evaluate(batches)["loss"] == pytest.approx(error + 2)
