"""The journal of a pipeline that has no state folder."""

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.adapters import ragged
from hetero.errors import StorageError
from hetero.storage.history import Entry, History


def test_a_batch_comes_back_as_it_was_stored():
    table = torch.randn(300, 200)
    tensors = {
        "large": table,
        "view": table.T[3:5],
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(1.5).bfloat16(),
        "conjugate": torch.tensor([1j]).conj(),
        "sparse": torch.eye(3).to_sparse(),
    }
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    lists = {"texts": ["é", "\ud800"], "tags": [["a"], []], "files": [b"\xff"]}
    ids = ragged.jagged(torch.arange(3), torch.tensor([0, 1, 3]))
    history = History()
    for step, batch in enumerate([tensors, lists, {"ids": ids}], 1):
        history.append(Entry(step, history.store(batch), 1))
    table.zero_()
    first, second, third = (entry.batch for entry in history.entries())
    assert_close(first, expected, rtol=0, atol=0)
    assert second == lists
    assert_close(ragged.parts_of(third["ids"]), ragged.parts_of(ids))
    assert [entry.step for entry in history.entries(after=2)] == [3]


def test_a_batch_that_cannot_be_stored_changes_nothing(monkeypatch):
    def no_room(*_):
        raise StorageError("no room")

    spec = {
        "inputs": {"x": {}},
        "modules": [
            {"name": "norm", "type": "BatchNorm1d", "args": {"num_features": 2}},
            {"name": "cost", "type": "L1Cost"},
        ],
        "loss": "cost",
        "optimizer": {"type": "SGD", "args": {"lr": 0.1}},
    }
    with hetero.Pipeline(spec, in_process=True) as pipeline:
        pipeline.train_step({"x": torch.randn(4, 2)})
        before = pipeline.state_dict()
        monkeypatch.setattr(History, "store", no_room)
        with pytest.raises(StorageError):
            pipeline.train_step({"x": torch.randn(4, 2)})
        assert_close(pipeline.state_dict(), before, rtol=0, atol=0)
        assert pipeline.step == 1
