"""The commands of examples/README.md, judged by loading their weights into plain PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tests.jobs.support import Training, history_of
from tests.server import ROOT


def trained(layers, folder, command, *more):
    with Training(*command.split(), *more, "--checkpoint", folder) as run:
        assert run.summary()["finished"]
    model = nn.ModuleDict(layers).requires_grad_(False)
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    return model


def columns_of(path):
    table = np.genfromtxt(path, delimiter=",", names=True, dtype=np.float32)
    return {name: torch.tensor(table[name].copy()) for name in table.dtype.names}


@pytest.mark.long
def test_the_digits_autoencoder_learns_a_sparse_code(tmp_path):
    model = trained(
        {"encoded": nn.Linear(64, 256), "decoded": nn.Linear(256, 64)},
        tmp_path,
        "examples/digits.yaml --data examples/digits.csv --epochs 40 --batch-size 128",
    )
    columns = columns_of(ROOT / "examples/digits.csv")
    scaled = torch.stack([columns[f"p{number}"] for number in range(64)], dim=1) / 16
    code = model.encoded(scaled).relu()
    assert mse_loss(model.decoded(code), scaled) < 0.003
    assert (code == 0).float().mean() > 0.7
    assert len(history_of(tmp_path)) == 40 * 15


@pytest.mark.slow
def test_the_recommender_predicts_ratings_that_it_has_not_seen(tmp_path):
    seen, more = tmp_path / "seen.csv", tmp_path / "more.csv"
    script = [sys.executable, ROOT / "examples/make_ratings.py"]
    subprocess.run([*script, seen], check=True)
    subprocess.run([*script, more, "--rows", "22000"], check=True)
    layers = {
        "user_table": nn.Embedding(1_000_000, 16),
        "item_table": nn.Embedding(100_000, 16),
        "hidden": nn.Linear(32, 64),
        "score": nn.Linear(64, 1),
    }
    command = "examples/recommender.yaml --epochs 5 --batch-size 256"
    model = trained(layers, tmp_path / "checkpoint", command, "--data", seen)
    user, item, rating = (column[20_000:] for column in columns_of(more).values())
    pair = torch.cat([model.user_table(user.long()), model.item_table(item.long())], dim=1)
    predicted = model.score(model.hidden(pair).relu()).flatten()
    assert mse_loss(predicted, rating) < rating.var() / 3
