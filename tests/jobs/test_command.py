"""`hetero train` in this process, on the version 1 checkpoint."""

import json
import signal
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from hetero.cli.main import main
from hetero.jobs.epochs import Epochs, Position
from hetero.storage.folder_lock import locked_folder
from tests.jobs.support import history_of


@pytest.fixture
def train(saved, monkeypatch, capsys):
    """Later flags win over these."""
    command = "hetero train spec.yaml --data data.csv --epochs 2 --batch-size 2"
    monkeypatch.chdir(saved.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(flags=""):
        monkeypatch.setattr(sys, "argv", f"{command} --checkpoint checkpoint {flags}".split())
        with pytest.raises(SystemExit) as ending:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=ending.value.code, stdout=stdout, stderr=stderr)

    return call


@pytest.fixture
def no_actor(monkeypatch):
    def fail(*_, **__):
        pytest.fail("a pipeline was started")

    monkeypatch.setattr("hetero.pipeline.pipeline.Pipeline.__init__", fail)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def assert_refused(result, words):
    assert (result.status, result.stdout) == (2, "")
    assert result.stderr.count("\n") == 1
    assert words in result.stderr


@pytest.mark.parametrize("flags", ["", "--epochs 1", "--micro-batches 2"])
def test_a_finished_run_does_nothing_and_says_so(train, no_actor, saved, flags):
    before = contents(saved)
    result = train(flags)
    summary = json.loads(result.stdout)
    assert result.status == 0
    assert "nothing to do" in result.stderr
    assert (summary["finished"], summary["step"], summary["new_steps"]) == (True, 6, 0)
    last_epoch = history_of(saved)[3:]
    mean = sum(float(row["loss"]) * int(row["rows"]) for row in last_epoch) / 5
    assert summary["loss"] == pytest.approx(mean)
    assert contents(saved) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--epochs 3 --batch-size 3", "with --batch-size 2, not 3"),
        ("--epochs 3 --drop-last", "without --drop-last"),
        ("--batch-size 6 --drop-last", "leaves no batch of 6"),
        ("--data missing.csv", "missing.csv"),
        ("--checkpoint data.csv", "it is a file"),
        ("--trace nowhere/trace.json", "no folder nowhere"),
    ],
)
def test_wrong_flags(train, no_actor, flags, words):
    assert_refused(train(flags), words)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("data.csv", "2,1,3\n", "", "data of 5 rows, not 4"),
        ("data.csv", "2,1,3", "2,1,4", "other data"),
        ("data.csv", "2,1,3", "2,,3", "data.csv"),
        ("spec.yaml", "name: line", "name: line\nseed: 7", "seed 0, not 7"),
        ("spec.yaml", "optimizer:", "# optimizer:", "optimizer"),
        ("spec.yaml", "out_features: 1", "out_features: 1, bias: false", "'fit.bias'"),
        ("checkpoint/manifest.json", '"step": 6', '"step": 5', "damaged: manifest.json"),
        ("checkpoint/history.csv", "step,", "what,", "history.csv"),
    ],
)
def test_changed_files_are_refused_and_left_alone(train, no_actor, saved, name, old, new, words):
    edit(saved.parent / name, old, new)
    before = contents(saved)
    assert_refused(train(), words)
    assert contents(saved) == before


def test_inputs_with_different_row_counts(train, no_actor, saved):
    (saved.parent / "data.json").write_text('{"x": [[1, 2], [3, 4]], "y": [[1]]}')
    assert_refused(train("--data data.json"), "'y' has 1 rows but 'x' has 2")


def test_two_runs_cannot_share_a_folder(train, no_actor, saved):
    with locked_folder(saved, "training run"):
        assert_refused(train("--epochs 3"), "in use by another training run")
    assert train().status == 0


def test_more_epochs_continue_a_version_1_checkpoint_as_pytorch_would(train, ray_cluster, saved):
    model = torch.nn.ModuleDict({"fit": torch.nn.Linear(2, 1)})
    model.load_state_dict(safetensors.torch.load_file(saved / "weights.safetensors"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    state = safetensors.torch.load((saved / "optimizer.safetensors").read_bytes())
    for name, parameter in model.named_parameters():
        entries = ("step", "exp_avg", "exp_avg_sq")
        optimizer.state[parameter] = {entry: state[f"{name}/{entry}"] for entry in entries}
    table = torch.tensor([[1.0, 0, 2], [0, 1, -1], [1, 1, 1], [2, 1, 3], [-1, 2, -4]])
    epochs = Epochs({"x": table[:, :2], "y": table[:, 2:]}, 2, False, seed=0)
    for batch, _ in epochs.batches(Position(epochs.order, epoch=2), 4):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model["fit"](batch["x"]), batch["y"]).backward()
        optimizer.step()

    result = train("--epochs 4 --weights long-gone.safetensors")

    assert result.status == 0, result.stderr
    assert json.loads(result.stdout)["new_steps"] == 6
    assert [int(row["step"]) for row in history_of(saved)] == list(range(1, 13))
    weights = safetensors.torch.load_file(saved / "weights.safetensors")
    torch.testing.assert_close(weights, dict(model.state_dict()))


def test_a_step_that_fails_is_placed_and_keeps_the_checkpoint(train, ray_cluster, saved):
    edit(saved.parent / "spec.yaml", "lr: 0.1", "lr: 1.0e30")
    before = (saved / "weights.safetensors").read_bytes()
    result = train("--epochs 3")
    assert result.status == 2
    assert "epoch 3, batch 2: the loss is not finite" in result.stderr
    assert (saved / "weights.safetensors").read_bytes() == before
