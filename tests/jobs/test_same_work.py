"""Commands that go on from earlier work tell whether it is the same, and batch only if asked."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import hetero

UNFINISHED = Path(__file__).parent / "unfinished_version_1"
MINE = """import os, torch
from pathlib import Path
class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("shift", torch.tensor(float(Path("shift").read_text())), False)
    def forward(self, x):
        from helping import factor
        if x.max() >= 10 and os.path.exists("broken"):
            raise ValueError("a bug")
        if os.path.exists("meanwhile"):
            exec(Path("meanwhile").read_text())
        return super().forward(x) * factor() + self.shift
class Guess(torch.nn.Module):
    def forward(self, x):
        return x / 255 if x.max() > 18 else x
def guess(x):
    if x.max() >= 10 and os.path.exists("broken"):
        raise ValueError("a bug")
    return x.numpy() / 255 if x.max() > 18 else x.numpy()
class Sizes(torch.nn.Module):
    def forward(self, files):
        return torch.tensor([len(each) for each in files])
"""
SPEC = """
inputs: {x: {shape: [-1, 1], columns: [x]}}
modules:
  - {name: y, type: "mine:Model"}
  - {name: f, type: Tanh}
  - {name: cost, type: L1Cost}
outputs: [y]
loss: cost
optimizer: SGD
"""
RUN = "run s.yaml --data d.csv --output o.jsonl"
TRAIN = "train s.yaml --data d.csv --checkpoint c"


@pytest.fixture(autouse=True)
def _files(command):
    files = {"mine.py": MINE, "helping.py": "def factor(): return 2", "shift": "0", "s.yaml": SPEC}
    for name, text in (files | {"d.csv": "x\n" + "\n".join(map(str, range(20)))}).items():
        Path(name).write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def column(name, key="y"):
    return torch.tensor([json.loads(line)[key] for line in Path(name).read_text().splitlines()])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("mine.py", "+ self.shift", "- self.shift"), "the code of module 'y'"),
        (("helping.py", "2", "3"), "the code of module 'y'"),
        (("shift", "0", "5"), "buffers or attributes"),
        (("s.yaml", "loss:", "autocast: bfloat16\nloss:"), "autocast or quantize of module 'y'"),
        (("s.yaml", "loss:", "seed: 1\nloss:"), "the weights"),
        (("mine.py", "import os", "# a comment\nimport os"), None),
        (("s.yaml", '"mine:Model"', '"mine:Model", worker: other'), None),
        (("s.yaml", "Tanh", "ReLU"), None),  # which no output needs
    ],
)
def test_a_job_goes_on_only_with_the_same_computation(command, change, words):
    Path("broken").touch()
    assert "a bug" in command(RUN).stderr
    os.remove("broken")
    edit(*change)
    again = command(RUN)
    if words is None:
        assert again.result == {"rows": 20, "skipped": 0, "resumed_from": 10}
    else:
        assert again.status == 2 and words in again.stderr
        assert command(f"{RUN} --restart").result["resumed_from"] == 0


def test_no_row_is_kept_from_data_that_was_overwritten_meanwhile(command):
    os.mkdir("data")
    for name in "ab":
        Path(f"data/{name}.csv").write_text("x\n" + "1\n" * 100)
    Path("meanwhile").write_text("Path('data/b.csv').write_text('x\\n' + '7\\n' * 100)")
    run = RUN.replace("d.csv", "data")
    assert "changed while it was in use" in command(run).stderr
    os.remove("meanwhile")
    shutil.copy("data/a.csv", "data/b.csv")
    assert command(run).result["rows"] == 200
    assert len(column("o.jsonl").unique()) == 1


def test_a_job_that_2cb0a42_left_unfinished_goes_on(command, tmp_path):
    shutil.copytree(UNFINISHED, tmp_path, dirs_exist_ok=True)
    run = "run spec.yaml --data data.csv --output out.jsonl --keep id"
    edit("spec.yaml", "[a, b]", "[b, a]")
    assert "the spec changed" in command(run).stderr
    edit("spec.yaml", "[b, a]", "[a, b]")
    assert command(run).result == {"rows": 20, "skipped": 0, "resumed_from": 8}
    with hetero.Pipeline("spec.yaml", in_process=True) as pipeline, torch.no_grad():
        expected = pipeline(x=[[row / 4, -row] for row in range(20)])["y"]
    torch.testing.assert_close(column("out.jsonl"), expected)


def test_a_users_class_gets_joined_rows_only_if_asked(command):
    edit("s.yaml", "mine:Model", "mine:Guess")
    alone = torch.tensor([[row / 255 if row > 18 else row] for row in range(20)])
    assert "pass --batch-size" in command(RUN).stderr
    torch.testing.assert_close(column("o.jsonl"), alone)
    evaluated = command("evaluate s.yaml --data d.csv")
    assert evaluated.result["loss"] == pytest.approx(alone.tanh().sum().item())
    assert "pass --batch-size" not in command(f"{RUN} --batch-size 4").stderr


def test_a_function_gets_single_rows_and_an_edit_of_it_is_noticed(command):
    edit("s.yaml", 'type: "mine:Model"', 'function: "mine:guess"')
    Path("broken").touch()
    assert "a bug" in command(RUN).stderr
    os.remove("broken")
    edit("mine.py", "x.numpy() / 255", "x.numpy() / 19")
    assert "the code of module 'y'" in command(RUN).stderr
    assert "pass --batch-size" in command(f"{RUN} --restart").stderr
    assert column("o.jsonl").flatten().tolist() == [*range(19), 1]


def test_training_refuses_another_model_and_tells_of_edited_code(command):
    assert command(TRAIN).result["new_steps"] == 1
    edit("s.yaml", "Tanh", "ReLU")
    for flags in ("", "--epochs 2"):
        assert "another model's" in command(f"{TRAIN} {flags}").stderr
    edit("s.yaml", "ReLU", "Tanh")
    edit("helping.py", "2", "3")
    assert "results are those of the old code" in command(TRAIN).stderr
    resumed = command(f"{TRAIN} --epochs 2")
    assert resumed.result["step"] == 2 and "note: the code of module 'y' changed" in resumed.stderr
    assert command(f"{TRAIN} --epochs 2").result["new_steps"] == 0


def test_training_goes_on_under_autocast_and_a_jobs_file_keeps_its_types(command):
    assert command(TRAIN).status == 0
    edit("s.yaml", "loss:", "autocast: float16\nloss:")
    linear = "{name: g, type: Linear, args: {in_features: 1, out_features: 1}, inputs: x}"
    resumed = command(f"{TRAIN} --epochs 3")
    assert resumed.result["step"] == 3 and "note: the autocast or quantize" in resumed.stderr
    edit("s.yaml", "outputs: [y]", f"  - {linear}\noutputs: [g]")
    assert command(RUN.replace("jsonl", "safetensors")).status == 0
    assert load_file("o.safetensors")["g"].dtype is torch.float32


def test_training_refuses_other_initial_weights_but_does_not_need_its_own(command):
    for value in (1.0, 2.0):
        save_file({"y.weight": torch.full((1, 1), value), "y.bias": torch.zeros(1)}, f"w{value}")
    assert command(f"{TRAIN} --weights w1.0").status == 0
    saved = load_file("c/weights.safetensors")
    assert "the initial weights changed" in command(f"{TRAIN} --weights w2.0 --epochs 2").stderr
    torch.testing.assert_close(load_file("c/weights.safetensors"), saved)
    assert command(f"{TRAIN} --weights w1.0 --epochs 2").result["step"] == 2
    os.remove("w1.0")
    assert command(f"{TRAIN} --weights w1.0 --epochs 3").result["step"] == 3
    assert command(f"{TRAIN} --weights c/weights.safetensors --epochs 4").result["step"] == 4


def test_a_sharded_job_that_an_earlier_release_left_unfinished_goes_on(command):
    shutil.copytree(UNFINISHED.with_name("sharded_version_1"), ".", dirs_exist_ok=True)
    run = "run spec.yaml --data data.csv --on-error skip --output"
    assert command(f"{run} out.jsonl").result["resumed_from"] >= 8
    assert command(f"{run} anew.jsonl").status == 0
    assert len(column("out.jsonl")) == 12
    torch.testing.assert_close(column("out.jsonl"), column("anew.jsonl"))


def test_a_streamed_run_that_an_earlier_release_left_unfinished_goes_on(command):
    shutil.copytree(UNFINISHED.with_name("streamed_version_1"), ".", dirs_exist_ok=True)
    Path("rows.csv").write_text("x\n" + "".join(f"{row % 7}\n" for row in range(150_000)))
    done = command("train spec.yaml --data rows.csv --batch-size 10000 --checkpoint checkpoint")
    assert "streamed" in done.stderr
    assert (done.result["step"], done.result["new_steps"]) == (15, 9)


@pytest.mark.parametrize("file", ["c/best.safetensors", "typo.safetensors"])
def test_weights_that_a_resumed_run_would_not_use_are_refused(command, file):
    assert command(f"{TRAIN} --validation d.csv --batch-size 20").status == 0
    refused = command(f"{TRAIN} --batch-size 20 --epochs 2 --weights {file}")
    assert refused.status == 2 and "the initial weights changed" in refused.stderr
    assert (
        command(f"{TRAIN} --batch-size 20 --epochs 2 --weights c/weights.safetensors").status == 0
    )
