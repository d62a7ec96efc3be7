"""Were forking to stop working, the other tests would only be slow."""

import os
import signal
import subprocess

import psutil
import pytest
import ray
import torch

from tests import forking
from tests.server import ROOT, is_running, wait_until

pytestmark = pytest.mark.skipif(not forking.is_serving(), reason="nothing is forked here")


def plan(spec, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return forking.start_hetero("plan", spec, env=os.environ | variables, cwd=ROOT, **pipes)


def test_rays_workers_are_twins_with_random_numbers_of_their_own(ray_cluster):
    task = ray.remote(num_cpus=0, max_calls=1)(lambda: (os.getppid(), torch.rand(4).tolist()))
    (parent, first), (_, second) = (ray.get(task.remote()) for _ in range(2))
    assert str(forking.HERE / "server.py") in psutil.Process(parent).cmdline()
    assert first != second


def test_a_command_has_its_stand_ins_folder_streams_and_status():
    good, bad = plan("examples/digits.yaml"), plan("missing.yaml")
    assert "encoded" in good.communicate()[0] and good.returncode == 0
    assert "missing.yaml" in bad.communicate()[1] and bad.returncode == 2


@pytest.mark.parametrize("victim", ["twin", "stand-in"])
def test_neither_outlives_the_other(tmp_path, victim):
    os.mkfifo(tmp_path / "spec.yaml")  # reading it never ends
    command = plan(tmp_path / "spec.yaml")
    twin = psutil.Process(command.pid)
    assert twin.ppid() != os.getpid()
    (command if victim == "twin" else command._stand_in).kill()
    command.communicate()
    assert command.returncode == -signal.SIGKILL
    wait_until(lambda: not is_running(twin))


def test_a_setting_that_torch_reads_on_import_gets_a_fresh_process(tmp_path):
    os.mkfifo(tmp_path / "spec.yaml")
    command = plan(tmp_path / "spec.yaml", OMP_STACKSIZE="9M")
    parent = psutil.Process(command.pid).ppid()
    command.kill()
    command.communicate()
    assert parent == os.getpid()
