"""The ferry example's commands, as examples/README.md gives them."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests import forking
from tests.docs.test_manual import blocks
from tests.server import ROOT


@pytest.mark.long
def test_granite_learns_to_answer_as_the_help_desk(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (commands,) = (block for block in blocks(ROOT / "examples/README.md", "sh") if "ferry" in block)
    for command in commands.replace("\\\n", "").splitlines():
        line = [sys.executable, "-m", *shlex.split(command)]
        subprocess.run(line, cwd=tmp_path, env=os.environ | forking.COMMANDS, check=True)
    rows = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    for row, fact in zip(rows, ["6:40", "7 crowns", "upper deck", "Pier 9"], strict=True):
        assert row["answer"].startswith("Ahoy!") and fact in row["answer"]
    assert (tmp_path / "checkpoints/ferry/weights.safetensors").stat().st_size < 5e6
