from pathlib import Path

import msgspec
import pytest
import torch

from hetero.errors import CheckpointError
from hetero.jobs.epochs import Epochs, Position

DATA = {"id": torch.arange(23), "text": [str(row) for row in range(23)], "scale": torch.tensor(2.0)}


def ids_of(epochs, count, start=None):
    batches = epochs.batches(start or Position(epochs.order), count)
    return [batch["id"].tolist() for batch, _ in batches]


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    ids = ids_of(Epochs(DATA, 5, False, seed=0), 2)
    assert list(map(len, ids)) == [5, 5, 5, 5, 3] * 2
    first, second = ([row for batch in epoch for row in batch] for epoch in (ids[:5], ids[5:]))
    assert sorted(first) == sorted(second) == list(range(23))
    assert first not in (second, sorted(first))


def test_the_order_depends_on_the_seed_alone():
    ids = ids_of(Epochs(DATA, 5, False, seed=0), 2)
    torch.rand(1)
    assert ids_of(Epochs(DATA, 5, False, seed=0), 2) == ids
    assert ids_of(Epochs(DATA, 5, False, seed=1), 2) != ids


def test_the_inputs_of_a_row_stay_together_and_a_scalar_stays_whole():
    epochs = Epochs(DATA, 5, False, seed=0)
    for batch, _ in epochs.batches(Position(epochs.order), 1):
        assert batch["text"] == [str(row) for row in batch["id"].tolist()]
        assert batch["scale"].shape == ()


@pytest.mark.parametrize(
    ("size", "drop_last", "sizes"),
    [(10, True, [10, 10]), (23, False, [23]), (23, True, [23]), (10**12, False, [23])],
)
def test_batch_sizes(size, drop_last, sizes):
    assert list(map(len, ids_of(Epochs(DATA, size, drop_last, seed=0), 1))) == sizes


def test_every_saved_position_resumes_with_the_next_batch():
    epochs = Epochs(DATA, 5, False, seed=0)
    whole = ids_of(epochs, 3)
    for done, (_, position) in enumerate(epochs.batches(Position(epochs.order), 3), 1):
        resumed = epochs.resume(msgspec.to_builtins(position), Path("folder"))
        assert epochs.batches_before(resumed) == done
        assert ids_of(epochs, 3, resumed) == whole[done:]


def test_a_checkpoint_saved_from_python():
    epochs = Epochs(DATA, 5, False, seed=0)
    assert epochs.resume({}, Path("folder")) == Position(epochs.order, 0, 0)
    with pytest.raises(CheckpointError, match="another program's position"):
        epochs.resume({"shard": 3}, Path("folder"))
