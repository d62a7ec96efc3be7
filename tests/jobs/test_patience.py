"""`hetero train --patience`."""

import json

import pytest
from typer.testing import CliRunner

from hetero.cli.main import app
from hetero.errors import SpecError

SPEC = {
    "inputs": {"x": {"columns": ["x"]}, "y": {"columns": ["y"]}},
    "modules": [
        {"name": "fit", "type": "Linear", "args": {"in_features": 1, "out_features": 1}},
        {"name": "error", "type": "MSELoss", "inputs": ["fit", "y"]},
    ],
    "loss": "error",
    "optimizer": {"type": "SGD", "args": {"lr": 0.05}},
}
SPEC["modules"][0]["inputs"] = "x"


def test_training_stops_once_validation_has_not_improved_for_so_long(tmp_path, monkeypatch):
    """On its way to 10, the fit passes the validation's 4."""
    monkeypatch.chdir(tmp_path)
    files = {"spec.json": json.dumps(SPEC), "data.csv": "x,y\n0,10\n", "held.csv": "x,y\n0,4\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def train(*flags):
        line = ["train", "spec.json", "--data=data.csv", "--epochs=30", "--in-process", *flags]
        return json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)

    first = train("--validation=held.csv", "--patience=2")
    assert first["finished"] and first["stopped_early"]
    assert 1 < first["best"]["epoch"] == first["epochs"] - 2
    assert train("--validation=held.csv", "--patience=2") == first | {"new_steps": 0}
    assert train("--validation=held.csv", "--patience=5")["new_steps"] == 3
    last = train("--validation=held.csv", "--patience=99")
    assert last["epochs"] == 30 and not last["stopped_early"] and last["best"] == first["best"]
    with pytest.raises(SpecError, match="add --validation"):
        train("--patience=2")


def test_epochs_whose_steps_all_overflow_are_told_and_cost_no_patience(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.json").write_text(json.dumps(SPEC | {"autocast": "float16"}))
    (tmp_path / "data.csv").write_text("x,y\n0,500\n")

    def train(epochs):
        line = "train spec.json --data=data.csv --validation=data.csv --patience=2 --in-process"
        done = CliRunner().invoke(app, f"{line} --epochs={epochs}", catch_exceptions=False)
        assert "overflowed and were skipped" in done.stderr
        return json.loads(done.stdout)

    assert train(5)["skipped_steps"] == 5
    last = train(14)  # a gradient of 1,000 fits float16 at a scale of 2^6, down from 2^16
    assert (last["skipped_steps"], last["best"]["epoch"]) == (10, 14)
