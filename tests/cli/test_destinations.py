"""No flag that names a file to write can destroy a file that the command reads."""

import stat

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from hetero.cli.main import app
from hetero.data.writing import write_atomically
from hetero.errors import SpecError

SPEC = """
inputs: {x: {shape: [-1, 1]}}
modules:
  - {name: y, type: Linear, args: {in_features: 1, out_features: 1, bias: false}}
  - {name: cost, type: L1Cost}
loss: cost
optimizer: SGD
weights: w.safetensors
"""


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("plan s.yaml --svg s.yaml", "the spec itself; name another --svg"),
        ("run s.yaml --data d.csv --output w.safetensors", "the weights itself"),
        ("run s.yaml --data d.csv --trace d.csv", "the data itself; name another --trace"),
        ("train s.yaml --data d.csv --trace link.csv", "the data itself"),
        ("profile s.yaml --data d.csv --output d.csv", "the data itself"),
        ("profile s.yaml --data d.csv --output s.yaml", "the spec itself"),
        ("profile s.yaml --data d.csv --output new --svg ./new", "both --output and --svg"),
        ("tune s.yaml --data d.csv --output link.csv", "the data itself"),
        ("tune s.yaml --data d.csv --output s.yaml", "the spec itself"),
        ("run s.yaml --data d.csv --output d.csv", "the data itself"),
        ("run s.yaml --data . --output d.csv", "a file of the data"),
        ("run s.yaml --data . --output new.parquet", "would be read as a file of the data"),
        ("run s.yaml --data . --output parts/", "would be read as a file of the data"),
        ("run s.yaml --data . --output new.json", "would be read as a file of the data"),
        ("run s.yaml --data *.csv --output new.csv", "would be read as a file of the data"),
        ("run s.yaml --data *.jsonl --output n.csv --on-error skip", "n.csv.errors.jsonl: once"),
        ("profile s.yaml --data . --output new.json", "would be read as a file of the data"),
        ("train s.yaml --data **/*.csv --checkpoint c", "c/history.csv: once written"),
        ("train s.yaml --data d.csv --validation . --checkpoint .c --trace t.json", "validation"),
        ("run s.yaml --data *.csv --trace history.csv", "a file of the data"),
        ("run s.yaml --data o.csv.errors.jsonl --output o.csv", "the data itself"),
        ("train s.yaml --data history.csv --checkpoint .", "name another --checkpoint"),
        ("train s.yaml --data . --checkpoint c", "lies in the data folder"),
        ("train s.yaml --data d.csv --checkpoint c --trace c/manifest.json", "both --checkpoint"),
        ("train s.yaml --data d.csv --checkpoint ftp://lake/c", "not a store that hetero knows"),
        ("serve --state-dir ftp://lake/c", "--state-dir is a URL"),
    ],
)
def test_an_input_is_not_overwritten(tmp_path, monkeypatch, command, fault):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "s.yaml").write_text(SPEC)
    for name in ("d.csv", "history.csv", "o.csv.errors.jsonl"):
        (tmp_path / name).write_text("x\n1\n2\n")
    (tmp_path / "link.csv").symlink_to("d.csv")
    save_file({"y.weight": torch.ones(1, 1)}, "w.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SpecError, match=fault):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("data", "output"), [("d", "d/_out/y.csv"), ("d/*.csv", "d/y.jsonl"), ("d/x.csv", "d/y.csv")]
)
def test_an_output_may_lie_beside_data_that_it_will_be_no_part_of(
    tmp_path, monkeypatch, data, output
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "s.yaml").write_text(SPEC + "outputs: [y]")
    (tmp_path / "d" / "_out").mkdir(parents=True)
    (tmp_path / "d" / "x.csv").write_text("x\n1\n2\n")
    save_file({"y.weight": torch.ones(1, 1)}, "w.safetensors")
    command, results = f"run s.yaml --in-process --data {data} --output {output}", []
    for _ in range(2):
        assert CliRunner().invoke(app, command.split(), catch_exceptions=False).exit_code == 0
        results.append((tmp_path / output).read_text())
    assert results[0] == results[1] and "2" in results[0].splitlines()[-1]


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)
