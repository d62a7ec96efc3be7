"""Evaluation's sums, and the rows that a trial takes of a ragged input. No worker is needed."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from hetero.modules import Blueprint
from hetero.pipeline.rows.micro_batches import BatchSplitter
from hetero.pipeline.rows.samples import possible_traits, traits_shown
from hetero.pipeline.running.evaluation import Evaluation
from hetero.spec import load_spec


def test_each_term_is_that_of_all_rows_as_one_batch():
    weight = [1.0, 2.0, 3.0]
    spec = load_spec(
        {
            "inputs": {"x": {}, "y": {"dtype": "int64"}},
            "modules": [
                {"name": "masked", "type": "torch.nn:Identity", "inputs": "y"},
                {"name": "error", "type": "CrossEntropyLoss", "args": {"weight": weight}}
                | {"inputs": ["x", "masked"]},
                {"name": "size", "type": "L1Cost", "inputs": "x"},
            ],
            "loss": {"error": 1, "size": 0.5},
            "metrics": {
                "right": {"type": "Accuracy", "inputs": {"target": "y", "preds": "x"}}
                | {"args": {"task": "multiclass", "num_classes": 3}}
            },
        }
    )
    x, y = torch.randn(7, 3, generator=torch.Generator().manual_seed(0)), torch.arange(7) % 3

    def outputs(x, y):
        masked = y.where(y > 0, -100)
        error = cross_entropy(x, masked, torch.tensor(weight))
        return {"x": x, "y": y, "masked": masked, "error": error, "size": x.abs().sum()}

    evaluation = Evaluation(spec, BatchSplitter(spec, Blueprint(spec)))
    for part in zip(x.split([1, 4, 2]), y.split([1, 4, 2]), strict=True):
        own = outputs(*part)
        evaluation.add(dict(zip("xy", part, strict=True)), {k: own[k] for k in evaluation.wanted})
    whole, right = outputs(x, y), (x.argmax(1) == y).float().mean().item()
    loss = (whole["error"] + whole["size"] / 2).item()
    assert evaluation.results() == pytest.approx({"loss": loss, "right": right})


def test_ragged_rows_differ_by_their_items_and_by_their_lengths():
    def count_shown(rows):
        return len(traits_shown({"x": rows}, possible_traits({"x": rows}, (), ())))

    assert [count_shown([["a"], other]) for other in (["a"], ["b"], ["a", "a"])] == [0, 1, 2]
