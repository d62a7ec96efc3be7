import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forking
from tests.actors.support import DIGITS, own_environment, run, running
from tests.server import PATIENCE, ROOT, free_port, is_running, wait_until

SPEC = """
inputs: {x: {shape: [-1, 1], columns: [x]}}
modules:
  - {name: doubled, type: "layers:Double"}
  - {name: y, type: Linear, args: {in_features: 1, out_features: 1}, worker: far}
  - {name: cost, type: L1Cost}
workers: {cpu: {labels: {node: worker-1}}, far: {labels: {node: worker-2}}}
loss: {cost: 1}
optimizer: {type: SGD, args: {lr: 0.01}}
"""
LAYERS = """
import torch

class Double(torch.nn.Module):
    def forward(self, x):
        return 2 * x
"""


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")  # another Ray on the machine, which the job must not join
def test_the_printed_lines_lead_to_the_cluster_a_first_job_works_and_a_signal_ends_it(tmp_path):
    home, project, checkpoint = (tmp_path / name for name in ("home", "project", "checkpoint"))
    home.mkdir()
    project.mkdir()
    for name, text in [("model.yaml", SPEC), ("layers.py", LAYERS), ("data.csv", "x\n1\n2\n")]:
        (project / name).write_text(text)
    environment = own_environment(HOME=home, **forking.COMMANDS)
    with running(
        *(sys.executable, ROOT / "deploy/local_cluster.py", "--workers=2", "--gpus=1"),
        f"--dashboard-port={free_port()}",
        env=environment,
        stdout=subprocess.PIPE,
    ) as script:
        exports = "".join(script.stdout.readline() for _ in range(3))
        train = f"hetero train model.yaml --data data.csv --checkpoint {checkpoint}"
        commands = f"ray job submit --working-dir . -- {train} >&2 && hetero plan {DIGITS} --json"
        result = run("sh", "-c", exports + commands, env=environment, cwd=project)
        assert result.returncode == 0, result.stderr
        assert (checkpoint / "weights.safetensors").exists()
        devices = [worker["device"] for worker in json.loads(result.stdout)["workers"]]
        assert devices == ["cpu", "cuda"]
        family = forking.descendants(script.pid)
        script.terminate()
        assert script.wait(PATIENCE) == 0
    wait_until(lambda: not any(map(is_running, family)), 60)
    assert not Path(exports.split("$(cat ")[1].strip(")\n")).parent.exists()
    assert list(home.iterdir()) == []
