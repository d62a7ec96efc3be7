"""Data that is streamed through a shuffle window, and the drawing of a run."""

import math
from functools import partial
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
import torch

from hetero.data import TableOptions, to_jsonable
from hetero.errors import CheckpointError, InputError
from hetero.jobs import training_data
from hetero.jobs.curves import Smoothed, draw_curves
from hetero.jobs.epochs import Epochs, Position, StreamedEpochs, open_epochs
from hetero.jobs.training_data import TrainingData
from hetero.spec import load_spec

ROWS = 103
TABLE = {"num_embeddings": ROWS, "embedding_dim": 2}
SPEC = load_spec(
    {
        "inputs": {
            "id": {"dtype": "int64", "shape": [-1]},
            "same": {"dtype": "int64", "ragged": True},
        },
        "modules": [
            {"name": "one", "type": "Embedding", "args": TABLE, "inputs": "id"},
            {"name": "two", "type": "EmbeddingBag", "args": TABLE, "inputs": "same"},
        ],
    }
)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(training_data, "_PIECE", training_data.Limits(7, 1 << 20))
    lines = [f"{row},{'|'.join([str(row)] * (row % 3))}\n" for row in range(ROWS)]
    (tmp_path / "rows.csv").write_text("".join(["id,same\n", *lines]))
    return tmp_path / "rows.csv"


def epochs_of(path, most_bytes, saved=None, drop_last=False):
    read = partial(TrainingData, SPEC, ["one", "two"], path, TableOptions())
    return open_epochs(read, most_bytes, saved or {}, 5, drop_last, 0, path.parent)


def rows_of(epochs, count, start=None):
    return [to_jsonable(b) for b, _ in epochs.batches(start or Position(epochs.order), count)]


def test_data_that_fits_is_shuffled_whole(path):
    held = Epochs({"id": torch.arange(ROWS)}, 5, False, 0)
    epochs = epochs_of(path, 1 << 20)
    assert [each["id"] for each in rows_of(epochs, 2)] == [each["id"] for each in rows_of(held, 2)]
    assert "window" not in msgspec.to_builtins(epochs.order)


@pytest.mark.parametrize("drop_last", [False, True])
def test_streamed_epochs_have_each_row_once_and_resume_anywhere(path, tmp_path, drop_last):
    epochs = epochs_of(path, 1500, drop_last=drop_last)
    assert isinstance(epochs, StreamedEpochs) and 5 < epochs.order.window < ROWS / 2
    whole, count = rows_of(epochs, 2), epochs.batches_per_epoch
    first, second = (
        [id for b in part for id in b["id"]] for part in (whole[:count], whole[count:])
    )
    assert len(set(first)) == len(first) == (100 if drop_last else ROWS)
    assert first not in (second, sorted(first))
    assert all(each["same"] == [[id] * (id % 3) for id in each["id"]] for each in whole)
    positions = [position for _, position in epochs.batches(Position(epochs.order), 2)]
    for done in range(1, len(whole) + 1, 3):
        saved = msgspec.to_builtins(positions[done - 1])
        resumed = epochs_of(path, 1 << 20, saved, drop_last)  # a position keeps its own window
        assert rows_of(resumed, 2, resumed.resume(saved, tmp_path)) == whole[done:]


def test_every_window_of_sorted_data_has_its_share_of_each_part(tmp_path):
    np.savez(tmp_path / "d.npz", id=np.arange(20_000) // 5000)
    read = partial(TrainingData, SPEC, ["one"], tmp_path / "d.npz", TableOptions())
    epochs = open_epochs(read, 64_000, {}, 2000, False, 0, tmp_path)
    assert epochs.order.window == 2000
    for batch in rows_of(epochs, 2):
        assert np.bincount(batch["id"]).tolist() == pytest.approx([500] * 4, abs=70)


def test_a_position_in_held_data_is_never_streamed(path, tmp_path):
    saved = msgspec.to_builtins(Position(epochs_of(path, 1 << 20).order, 0, 3))
    assert epochs_of(path, 1500, saved).resume(saved, tmp_path).batch == 3


def test_changed_data_is_refused(path, tmp_path):
    epochs = epochs_of(path, 1500)
    saved = msgspec.to_builtins(Position(epochs.order))
    path.write_text(path.read_text().replace("\n4,4\n", "\n4,4|4\n"))
    with pytest.raises(CheckpointError, match="other data"):
        epochs_of(path, 1500, saved).resume(saved, tmp_path)
    path.write_text(path.read_text() + "1,1\n")
    with pytest.raises(InputError, match="changed while"):
        rows_of(epochs, 1)


def test_an_id_out_of_range_is_named_by_its_row_in_the_file(path):
    path.write_text(path.read_text().replace("\n50,50|50\n", "\n50,50|103\n"))
    with pytest.raises(InputError, match=r"rows\.csv, row 52: id 103 .* input 'same'.* 0 to 102"):
        epochs_of(path, 1500)


@pytest.mark.parametrize("steps", [1, 5000])
def test_the_curves_are_valid_svg_of_a_bounded_size(steps):
    losses = Smoothed()
    for step in range(1, steps + 1):
        losses.add(step, 2.0)
    assert {value for _, value in losses.points()} == {2.0} and len(losses.points()) <= 400
    drawing = draw_curves("a<b", losses.points(), {"loss": [(1, math.nan)], "x&y": [(steps, 0.5)]})
    assert {"loss", "x&y", "Training of a<b"} <= set(ElementTree.fromstring(drawing).itertext())
