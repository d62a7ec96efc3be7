"""A loss that counts for nothing gives zeros, as in torch, and an optimizer acts on those."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hetero
from tests.pipeline.oracle import Oracle

IDS = {"dtype": "int64", "shape": [-1]}
TABLE = {"num_embeddings": 4, "embedding_dim": 3}


def assert_trains_as_torch(spec, batches, micro_batches):
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        plain = Oracle(spec, pipeline.state_dict())
        optimizer = plain.optimizer()
        for batch in batches:
            assert "note" not in pipeline.train_step(batch, micro_batches)
            optimizer.zero_grad()
            plain.loss(batch).backward()
            optimizer.step()
            assert_close(pipeline.state_dict(), plain.state_dict())


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("args", "ignored"),
    [({}, -100), ({"label_smoothing": 0.1}, -100), ({"weight": [1.0, 0, 2]}, 1)],
)
def test_a_micro_batch_with_no_targets(args, ignored, replicas):
    rows = {"name": "rows", "type": "Embedding", "args": TABLE | {"sparse": True}}
    error = {"name": "error", "type": "CrossEntropyLoss", "args": args, "inputs": ["rows", "y"]}
    spec = {
        "inputs": {"ids": IDS, "y": IDS},
        "modules": [rows | {"inputs": ["ids"]}, error],
        "loss": {"error": 1},
        "optimizer": {"type": "SparseAdam", "args": {"lr": 0.1}},
        "workers": {"cpu": {"replicas": replicas}},
    }
    targets = torch.tensor([[0, 2, 2, 0], [ignored, ignored, 2, 0]])
    assert_trains_as_torch(spec, [{"ids": torch.arange(4), "y": y} for y in targets], 2)


def test_a_term_whose_factor_is_zero():
    modules = [
        module
        for name in "ab"
        for module in (
            {"name": name, "type": "Embedding", "args": TABLE, "inputs": ["ids"]},
            {"name": f"{name}_cost", "type": "L1Cost", "inputs": [name]},
        )
    ]
    spec = {"inputs": {"ids": IDS}, "modules": modules, "loss": {"a_cost": 1, "b_cost": 0}}
    spec["optimizer"] = {"type": "AdamW", "args": {"lr": 0.1}}
    assert_trains_as_torch(spec, [{"ids": torch.arange(4)}] * 2, 1)


def test_a_penalty_reaches_the_rows_of_a_micro_batch_with_no_targets():
    modules = [
        {"name": "rows", "type": "Embedding", "args": TABLE},
        {"name": "sparse", "type": "L1Penalty", "args": {"weight": 0.5}},
        {"name": "error", "type": "CrossEntropyLoss", "inputs": ["sparse", "y"]},
    ]
    modules[0]["inputs"] = ["ids"]
    spec = {"inputs": {"ids": IDS, "y": IDS}, "modules": modules, "loss": "error"}
    spec["optimizer"] = {"type": "SGD", "args": {"lr": 1.0}}
    y = torch.tensor([-100, -100, 2, 0])
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        rows = pipeline.state_dict()["rows.weight"].clone().requires_grad_()
        (nn.functional.cross_entropy(rows, y) + 0.5 * rows.abs().sum()).backward()
        assert "note" not in pipeline.train_step({"ids": torch.arange(4), "y": y}, 2)
        assert_close(pipeline.state_dict()["rows.weight"], rows - rows.grad)
