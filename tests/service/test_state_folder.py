import contextlib
import resource
import shutil
import sqlite3
from pathlib import Path

import pytest
import torch

from hetero.errors import CheckpointError, ConflictError, StorageError
from hetero.service.state import Record, StateFolder
from hetero.spec import load_spec
from hetero.storage.history import Entry, Receipt

SAMPLE = Path(__file__).parent / "state-version-1"


def spec_of(factor=2, **fields):
    module = {"name": "y", "type": "Scale", "args": {"factor": factor}}
    return load_spec({"name": "one", "inputs": {"x": {}}, "modules": [module], **fields})


def opened(path):
    return contextlib.closing(StateFolder(path))


def start(folder, record, *, steps=0):
    """What a server does with a record, without the pipeline."""
    history = folder.begin(record)
    if history.snapshot() is None:
        history.replace_snapshot(lambda path: (path / "weights").write_text(record.id))
    folder.commit(record)
    for step in range(1, steps + 1):
        history.append(Entry(step, {"x": torch.ones(2)}, 1))
    return history


def first_run(path, spec, *, steps=0):
    with opened(path) as folder:
        start(folder, record := Record(spec), steps=steps)
    return record


def test_a_batch_and_its_receipt_come_back_as_they_were(tmp_path):
    shared = torch.arange(6).reshape(2, 3)
    tensors = {
        "a": shared,
        "b": shared.T,
        "c": torch.empty(0, 4),
        "d": torch.tensor(1.5).bfloat16(),
    }
    receipt = Receipt("key", "digest", {"loss": 0.1, "step": 1, "grad_norm": None})
    with opened(tmp_path) as folder:
        history = start(folder, Record(spec_of()))
        history.append(Entry(1, tensors | {"texts": ["é", "\ud800"]}, 3, receipt))
    with opened(tmp_path) as folder:
        history = start(folder, *folder.records())
        (entry,) = history.entries()
        assert (entry.step, entry.micro_batches, entry.batch.pop("texts")) == (
            1,
            3,
            ["é", "\ud800"],
        )
        torch.testing.assert_close(entry.batch, tensors, rtol=0, atol=0)

        history.replace_snapshot(lambda path: None)
        assert list(history.entries()) == []
        assert list((tmp_path / "snapshots").iterdir()) == [history.snapshot()]
        assert (history.receipt("key"), history.receipt("other")) == (receipt, None)


@pytest.mark.parametrize("failure", [StorageError("full"), KeyboardInterrupt()], ids=repr)
def test_a_start_or_a_snapshot_that_is_cut_short_leaves_what_was_there(tmp_path, failure):
    def fail(path):
        (path / "half").touch()
        raise failure

    old = first_run(tmp_path, spec_of(), steps=2)
    with opened(tmp_path) as folder:
        with pytest.raises(type(failure)):
            start(folder, old).replace_snapshot(fail)
        folder.begin(Record(spec_of(3))).replace_snapshot(lambda path: None)
    with opened(tmp_path) as folder:
        assert folder.records() == [old]
        assert len(list(start(folder, old).entries())) == 2
    assert [path.read_text() for path in tmp_path.glob("snapshots/*/*")] == [old.id]


def test_a_deleted_pipeline_may_finish_its_steps_and_then_leaves_nothing(tmp_path):
    with opened(tmp_path) as folder:
        history = start(folder, Record(spec_of()))
        folder.delete("one")
        history.append(Entry(1, {}, 1))
        assert folder.records() == []
        folder.purge("one")
        assert list(history.entries()) == list((tmp_path / "snapshots").iterdir()) == []


def test_two_servers_cannot_share_a_folder(tmp_path):
    with opened(tmp_path), pytest.raises(ConflictError, match="another server"):
        StateFolder(tmp_path)


def run_sql(statement):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    return damage


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (Path.unlink, "missing"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(b"rubbish" * 1000), "not a database"),
        (run_sql("PRAGMA user_version = 4"), "version 4"),
        (run_sql("UPDATE journal SET tensors = zeroblob(80)"), "step 2 of the journal"),
    ],
)
def test_damage_is_named_and_never_taken_for_a_fresh_start(tmp_path, damage, words):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    snapshots = list(tmp_path.glob("snapshots/*/*"))
    damage(tmp_path / "state.sqlite3")
    with pytest.raises(CheckpointError, match=words), opened(tmp_path) as folder:
        list(start(folder, *folder.records()).entries())
    assert list(tmp_path.glob("snapshots/*/*")) == snapshots != []


def test_a_folder_of_other_things_is_not_swept(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/notes").touch()
    with pytest.raises(CheckpointError, match="an empty one"):
        StateFolder(tmp_path)
    assert (tmp_path / "scratch/notes").exists()


def test_a_write_that_finds_no_room_changes_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(tmp_path) as folder:
        history = start(folder, Record(spec_of()), steps=1)
        entry = Entry(2, {"x": torch.ones(2**23)}, 1, Receipt("key", "digest", {}))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
        try:
            with pytest.raises(StorageError, match="nothing was changed"):
                history.append(entry)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (len(list(history.entries())), history.receipt("key")) == (1, None)
        history.append(entry)
        assert len(list(history.entries())) == 2


def test_a_batch_of_files_comes_back_as_bytes(tmp_path):
    batch = {"file": [b"\xff\0", b""], "text": ["$bytes", ""]}
    with opened(tmp_path) as folder:
        history = start(folder, Record(spec_of()))
        history.append(Entry(1, batch, 1))
        assert [entry.batch for entry in history.entries()] == [batch]
