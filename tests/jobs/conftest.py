import json
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from hetero.cli.main import main
from tests.jobs.support import FIXTURE


@pytest.fixture
def saved(tmp_path):
    """A copy of the version 1 checkpoint, with its spec and data beside it."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    return tmp_path / "checkpoint"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """`hetero` in this process and in `tmp_path`. Each call imports the user's files anew."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(line):
        monkeypatch.setattr(sys, "argv", f"hetero {line} --in-process".split())
        with pytest.raises(SystemExit) as ending:
            main()
        for path in tmp_path.glob("*.py"):
            sys.modules.pop(path.stem, None)
        stdout, stderr = capsys.readouterr()
        result = json.loads(stdout) if stdout else None
        return SimpleNamespace(status=ending.value.code, result=result, stderr=stderr)

    return call
