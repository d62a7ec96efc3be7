"""A state folder whose snapshot has increments, and whose journal has ragged batches."""

import contextlib
import sqlite3

import pytest
import torch
from torch.testing import assert_close

import hetero
from hetero.errors import CheckpointError
from hetero.pipeline.state import snapshots
from hetero.service.state import Record, StateFolder
from hetero.spec import load_spec
from hetero.storage.row_changes import SavedChanges, read_changes

TABLE = {"num_embeddings": 1000, "embedding_dim": 3, "sparse": True}
SPEC = {
    "inputs": {"ids": {"dtype": "int64", "ragged": True}},
    "modules": [
        {"name": "bags", "type": "EmbeddingBag", "args": TABLE},
        {"name": "cost", "type": "L1Cost"},
    ],
    "loss": "cost",
    "optimizer": {"type": "Adagrad", "args": {"lr": 0.1, "initial_accumulator_value": 2}},
}


@contextlib.contextmanager
def started(path):
    with contextlib.closing(StateFolder(path)) as folder:
        (record,) = folder.records() or [Record(load_spec(SPEC))]
        history = folder.begin(record)
        with hetero.Pipeline(record.spec, history=history) as pipeline:
            folder.commit(record)
            yield pipeline, history


def batch(step):
    return {"ids": [[step, step, 7], [], [2 * step]]}


@pytest.mark.slow
def test_training_goes_on_from_increments_as_plain_torch_would(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "JOURNAL_BYTES_BY_ROWS", 150)
    plain = torch.nn.EmbeddingBag(**TABLE)
    optimizer = torch.optim.Adagrad(plain.parameters(), **SPEC["optimizer"]["args"])
    with started(tmp_path) as (pipeline, history):
        plain.load_state_dict({"weight": pipeline.state_dict()["bags.weight"]})
        for step in range(30):
            pipeline.train_step(batch(step))
        before, snapshot = pipeline.state_dict(), history.snapshot()
        assert 0 < len(list(history.entries())) < 15
    with started(tmp_path) as (pipeline, history):
        assert_close(pipeline.state_dict(), before, rtol=0, atol=0)
        assert pipeline.train_step(batch(30))["step"] == 31
        found = pipeline.state_dict()["bags.weight"]
        pipeline.state_manager.settle()
        assert (list(history.entries()), history.snapshot()) == ([], snapshot)
    for step in range(31):
        optimizer.zero_grad()
        plain(
            torch.tensor([step, step, 7, 2 * step]), torch.tensor([0, 3, 3])
        ).abs().sum().backward()
        optimizer.step()
    assert_close(found, plain.weight)

    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite3")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (3,)
    changes = read_changes(snapshot)
    (snapshot / f"{changes.increments[0]}.rows").write_bytes(b"rubbish")
    with pytest.raises(CheckpointError, match=r"\.rows does not match"):
        SavedChanges(snapshot, changes)
