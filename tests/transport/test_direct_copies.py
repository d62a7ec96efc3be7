import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hetero.errors import SpecError
from hetero.runtime.worker_group import GroupOptions


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has them on the real GPU")
def test_on_a_simulated_gpu_whose_work_ends_late():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [*command, Path(__file__).with_name("direct_copy_checks.py")],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_they_are_off_unless_switched_on(monkeypatch):
    monkeypatch.delenv("HETERO_DIRECT_COPIES", raising=False)
    assert not GroupOptions().copies_directly
    monkeypatch.setenv("HETERO_DIRECT_COPIES", "1")
    assert GroupOptions().copies_directly
    monkeypatch.setenv("HETERO_DIRECT_COPIES", "maybe")
    with pytest.raises(SpecError, match="HETERO_DIRECT_COPIES is 'maybe'; set it to 1 or 0"):
        GroupOptions()
