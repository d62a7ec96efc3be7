import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forking
from tests.actors.support import DIGITS, own_environment, run, running
from tests.server import PATIENCE, ROOT, free_port, is_running, wait_until


@pytest.mark.slow
def test_the_printed_lines_lead_to_the_cluster_and_a_signal_ends_it(tmp_path):
    environment = own_environment(HOME=tmp_path, **forking.COMMANDS)
    with running(
        *(sys.executable, ROOT / "deploy/local_cluster.py", "--workers=1", "--gpus=1"),
        f"--dashboard-port={free_port()}",
        env=environment,
        stdout=subprocess.PIPE,
    ) as script:
        exports = "".join(script.stdout.readline() for _ in range(3))
        commands = f"{exports}ray job list >&2 && hetero plan {DIGITS} --json"
        result = run("sh", "-c", commands, env=environment)
        assert result.returncode == 0, result.stderr
        assert [worker["device"] for worker in json.loads(result.stdout)["workers"]] == [
            "cpu",
            "cuda",
        ]
        family = forking.descendants(script.pid)
        script.terminate()
        assert script.wait(PATIENCE) == 0
    wait_until(lambda: not any(map(is_running, family)), 60)
    assert not Path(exports.split("$(cat ")[1].strip(")\n")).parent.exists()
    assert list(tmp_path.iterdir()) == []
