import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from hetero.cli.main import main
from hetero.errors import ClusterError
from hetero.pipeline import pipeline
from tests import forking
from tests.spec.test_fields import DIGITS

DATA = DIGITS.with_suffix(".csv")
COMMAND = [sys.executable, "-m", "hetero"]


@pytest.fixture
def hetero(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, where no pipeline may start."""

    def no_pipeline(*arguments, **keywords):
        raise ClusterError("a pipeline was started")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hetero", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    monkeypatch.setattr(pipeline, "Pipeline", no_pipeline)
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return call


def test_plan_prints_a_table(hetero):
    status, out, _ = hetero("plan", DIGITS)
    assert status == 0 and "float64 → float32" in out
    assert ("runs on the CPU" in out) is not torch.cuda.is_available()


def test_plan_gives_json_and_a_drawing(hetero, tmp_path):
    status, out, _ = hetero("plan", DIGITS, "--json", "--svg", "plan.svg")
    assert status == 0 and [each["name"] for each in json.loads(out)["workers"]] == ["cpu", "cuda"]
    assert "stage 1: cuda" in (tmp_path / "plan.svg").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_fallback_flag_overrides_the_spec(hetero, tmp_path):
    (tmp_path / "spec.yaml").write_text(DIGITS.read_text().replace("fallback: cpu", ""))
    status, _, err = hetero("plan", "spec.yaml")
    assert status == 2 and "fallback: cpu" in err
    assert hetero("plan", "spec.yaml", "--fallback", "cpu")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["plan", "absent.yaml"], 2, "absent.yaml: cannot be read"),
        (["plan", DIGITS, "--fallback", "gpu"], 2, "fallback: expected 'cpu'"),
        (["plan", DIGITS, "--svg", "absent/plan.svg"], 2, "cannot be written"),
        (["run", DIGITS, "--data", "absent.csv"], 2, "absent.csv: cannot be read"),
        (["run", DIGITS, "--data", DATA, "--output", "out.xlsx"], 2, ".npz"),
        (["run", DIGITS, "--data", DATA, "--output", "absent/out.json"], 2, "no folder"),
        (["run", DIGITS, "--data", DATA, "--output", "a" * 300 + ".json"], 2, "name too long"),
        (["run", DIGITS, "--data", DATA, "--output", "/proc/out.json"], 2, "cannot be written"),
        (["run", DIGITS, "--data", DATA, "--trace", "absent/trace.json"], 2, "no folder"),
        (["run", DIGITS, "--data", DATA, "--trace", "."], 2, "is a folder"),
        (["train", DIGITS, "--data", DATA, "--trace", "."], 2, "is a folder"),
        (["run", DIGITS, "--data", DATA, "--trace", "a.json", "--output", "a.json"], 2, "both"),
        (["run", DIGITS, "--data", DATA, "--output", "out.npz"], 1, "a pipeline was started"),
        (["run", DIGITS, "--data", DATA], 1, "a pipeline was started"),
    ],
)
def test_an_error_is_one_line_and_a_status(hetero, arguments, status, words):
    code, out, err = hetero(*arguments)
    assert (code, out, err.count("\n")) == (status, "", 1) and words in err


@pytest.mark.parametrize(
    ("dtype", "output", "status", "words"),
    [
        ("string", "out.npz", 2, "output 'm' is text"),
        ("string", "out.safetensors", 2, "output 'm' is text"),
        ("complex128", "out.safetensors", 2, "safetensors cannot hold"),
        ("string", "out.json", 1, "a pipeline was started"),
    ],
)
def test_an_output_that_its_file_cannot_hold_is_refused_before_the_work(
    hetero, tmp_path, dtype, output, status, words
):
    inputs = {"x": {"dtype": dtype, "shape": [-1]}}
    spec = {"inputs": inputs, "modules": [{"name": "m", "type": "Identity"}]}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    (tmp_path / "data.csv").write_text("x\n1\n")
    code, _, err = hetero("run", "spec.json", "--data", "data.csv", "--output", output)
    assert code == status and words in err
    assert {path.name for path in tmp_path.iterdir()} == {"spec.json", "data.csv"}


@pytest.mark.parametrize("command", ["run", "train"])
@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("0,1\n2,3\n", "--no-header"),
        ("c0,c1\n2,3\n,\n4,5\n", "--header --skip-blank-rows"),
        ("Title\n2 3\n", "--skip-lines 1 --no-header --delimiter space"),
        ('c0;c1;note\n1,250;3;"a\n', "--decimal , --no-quotes"),
        ("c0,c1\n2,3\nc0,c1\n,\n4,5\n", "--skip-repeated-header --skip-blank-rows"),
    ],
)
def test_both_commands_take_the_table_flags(hetero, tmp_path, command, content, flags):
    spec = {
        "inputs": {"x": {"shape": [-1, 2], "columns": "c0:c1"}},
        "modules": [
            {"name": "m", "type": "Linear", "args": {"in_features": 2, "out_features": 2}},
            {"name": "error", "type": "MSELoss", "inputs": ["m", "x"]},
        ],
        "loss": {"error": 1.0},
        "optimizer": {"type": "SGD"},
    }
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    (tmp_path / "data.csv").write_text(content)
    arguments = command, "spec.json", "--data", "data.csv"
    assert hetero(*arguments)[0] == 2
    assert "a pipeline was started" in hetero(*arguments, *flags.split())[2]


def test_help_imports_neither_torch_nor_ray():
    script = "import sys, hetero.cli.main; print(sorted({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_run_gives_plain_pytorchs_values_for_digits(tmp_path):
    model = torch.nn.ModuleDict(
        {"encoded": torch.nn.Linear(64, 256), "decoded": torch.nn.Linear(256, 64)}
    )
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights.safetensors")
    pixels = torch.from_numpy(np.loadtxt(DATA, delimiter=",", skiprows=1)[:, :64] / 16).float()
    code = model.encoded(pixels).relu()
    error = torch.nn.functional.mse_loss(model.decoded(code), pixels)

    arguments = ["run", DIGITS, "--data", DATA, "--weights", "weights.safetensors"]
    done = subprocess.run(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        env=os.environ | forking.COMMANDS,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = {"error": error.item(), "sparsity": code.double().abs().sum().item()}
    assert json.loads(done.stdout) == {"outputs": pytest.approx(expected, rel=1e-5)}
    assert ("runs on the CPU" in done.stderr) is not torch.cuda.is_available()


WAITS = """
import pathlib, time, torch

class Waits(torch.nn.Module):
    def forward(self, x):
        print("noise")
        pathlib.Path(__file__).with_name("started").touch()
        time.sleep(600)
"""


@pytest.mark.slow
def test_sigterm_ends_a_run_of_the_users_own_module_and_leaves_no_process(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "own.py").write_text(WAITS)
    (folder / "spec.yaml").write_text("{inputs: {x: }, modules: [{name: m, type: 'own:Waits'}]}")
    (tmp_path / "data.json").write_text("[1]")
    arguments = ["run", "project/spec.yaml", "--data", "data.json"]
    options = {"cwd": tmp_path, "env": os.environ | forking.FRESH, "stdout": subprocess.PIPE}
    with psutil.Popen([*COMMAND, *arguments], **options) as command:
        try:
            while not (folder / "started").exists():
                assert command.poll() is None
                time.sleep(0.1)
            children = command.children(recursive=True)
        finally:
            command.terminate()
        assert command.communicate(timeout=120)[0] == b"" and command.returncode != 0
    _, left = psutil.wait_procs(children, timeout=10)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
