"""A real `ray start` head that offers no CPU, and a worker node with a folder of its own."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import torch
import yaml
from safetensors.torch import load_file

from hetero.actors.embedded import quiet_environment, session_folder
from tests import forking
from tests.actors.support import DIGITS, DIGITS_DATA, own_environment, run, running, unsharing
from tests.server import Server, free_port, wait_until

USERS_MODULE = """
from torch import nn

class Rectifier(nn.ReLU):
    def __init__(self):
        super().__init__()
        print("a rectifier was built")
"""


@dataclass
class Head:
    address: str
    jobs_url: str
    environment: dict

    def submit(self, project, *arguments):
        """How `ray job submit` ended, and what the cluster recorded of the job."""
        result = run(
            *("ray", "job", "submit", "--address", self.jobs_url, "--working-dir", project),
            *("--", "hetero", *arguments),
            env=self.environment,
        )
        job = max(self.get("/api/jobs/").json(), key=lambda job: job["start_time"])
        return result, job, self.get(f"/api/jobs/{job['submission_id']}/logs").json()["logs"]

    def get(self, path):
        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        return httpx.get(self.jobs_url + path, headers=token, timeout=60, trust_env=False)

    def plan(self, *prefix, **variables):
        command = [*prefix, "hetero", "plan", DIGITS, "--address", self.address]
        return run(*command, env=self.environment | variables)


@pytest.fixture(scope="module")
def head():
    port, jobs_port = free_port(), free_port()
    with session_folder() as folder, session_folder() as workers_folder:
        environment = own_environment(**quiet_environment(folder), RAY_TMPDIR=folder)
        environment |= forking.COMMANDS
        head = Head(f"127.0.0.1:{port}", f"http://127.0.0.1:{jobs_port}", environment)
        log = folder / "head.log"
        with (
            log.open("w") as output,
            running(
                *("ray", "start", "--head", "--block", "--num-cpus=0", f"--temp-dir={folder}"),
                *(f"--port={port}", f"--dashboard-port={jobs_port}", "--min-worker-port=0"),
                *("--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"),
                f"--ray-client-server-port={free_port()}",
                f"--object-store-memory={1 << 28}",
                env=environment,
                stdout=output,
                stderr=output,
            ) as process,
        ):
            wait_until(lambda: "runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            script = Path(__file__).with_name("worker_node.py")
            with running(
                *(sys.executable, script, head.address, workers_folder),
                env=environment,
                cwd=workers_folder,
                stdout=subprocess.PIPE,
            ) as node:
                assert node.stdout.readline() == "up\n"
                # Commands get only what a user would give them.
                head.environment = own_environment(
                    HOME=folder, RAY_AUTH_TOKEN=environment["RAY_AUTH_TOKEN"], **forking.COMMANDS
                )
                yield head


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The digits spec, in a subfolder, with a module of the user's beside it."""
    project = tmp_path_factory.mktemp("project")
    (project / "model").mkdir()
    spec = yaml.safe_load(DIGITS.read_text())
    next(m for m in spec["modules"] if m["name"] == "code")["type"] = "my_layers:Rectifier"
    (project / "model/digits.yaml").write_text(yaml.safe_dump(spec))
    (project / "model/my_layers.py").write_text(USERS_MODULE)
    shutil.copy(DIGITS_DATA, project)
    return project


def summary_in(log):
    (line,) = (line for line in log.splitlines() if line.startswith("{"))
    return json.loads(line)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_job_trains_the_users_module_resumes_and_runs(head, project, tmp_path):
    source = ("model/digits.yaml", "--data", "digits.csv")
    train = ("train", *source, "--batch-size", 128, "--checkpoint", tmp_path)
    result, job, log = head.submit(project, *train, "--epochs", 1)
    assert (result.returncode, job["status"]) == (0, "SUCCEEDED"), result.stdout
    assert "epoch 1/1" in log
    assert not any(noise in log for noise in ("\x1b", "\r", "Traceback", "(raylet)"))
    assert summary_in(log)["step"] == 15

    result, _, log = head.submit(project, *train, "--epochs", 2)
    assert result.returncode == 0, result.stdout
    assert "resuming from step 15" in log
    assert summary_in(log)["step"] == 30

    result, _, log = head.submit(
        project, "run", *source, "--weights", tmp_path / "weights.safetensors"
    )
    assert result.returncode == 0, result.stdout
    weights = load_file(tmp_path / "weights.safetensors")
    rows = [line.split(",") for line in DIGITS_DATA.read_text().splitlines()]
    first = rows[0].index("p0")
    pixels = torch.tensor([list(map(float, row[first : first + 64])) for row in rows[1:]]) / 16
    code = (pixels @ weights["encoded.weight"].T + weights["encoded.bias"]).relu()
    assert summary_in(log)["outputs"]["sparsity"] == pytest.approx(code.sum().item(), rel=1e-5)


@pytest.mark.slow
def test_a_checkpoint_that_would_be_thrown_away_fails_the_job(head, project):
    result, job, log = head.submit(
        project, "train", "model/digits.yaml", "--data", "digits.csv", "--checkpoint", "saved"
    )
    assert result.returncode != 0
    assert (job["status"], job["driver_exit_code"]) == ("FAILED", 2)
    assert "give --checkpoint an absolute path" in log.splitlines()[-1]


@pytest.mark.slow
def test_a_server_attaches_and_leaves_the_cluster_running(head):
    token = {"RAY_AUTH_TOKEN": head.environment["RAY_AUTH_TOKEN"]}
    with Server(DIGITS, "--address", head.address, env=token) as server:
        answer = server.http.post(
            "/v1/pipelines/digits/run", json={"inputs": {"pixels": [[8] * 64]}}
        )
        assert answer.json()["outputs"]["sparsity"] > 0
        plan = server.http.get("/v1/pipelines/digits").json()["plan"]
        assert {crossing["link"] for crossing in plan["crossings"]} == {"ray", "shared-memory"}
        assert server.descendants() == []
        assert server.stop() == 0
    assert head.get("/api/version").is_success


@pytest.mark.parametrize(("token", "words"), [("wrong", "refused the token"), ("", "no token")])
def test_a_bad_token_is_one_sentence(head, token, words):
    result = head.plan(RAY_AUTH_TOKEN=token)
    (sentence,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert words in sentence
    assert "RAY_AUTH_TOKEN" in sentence


@pytest.mark.slow
def test_a_caller_that_is_on_no_node_is_told_what_to_do(head):
    # Ray finds a machine's node among its processes, and in this namespace there are none.
    result = head.plan(*unsharing("--pid", "--fork", "--mount-proc"))
    (sentence,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert "is not a node" in sentence
    assert "ray job submit" in sentence
