"""The embedded Ray keeps to itself: its sockets, its files, its processes and its words."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from hetero.actors.embedded import session_folder
from tests import forking
from tests.actors.support import own_environment, run, running, unsharing
from tests.server import ROOT, is_running, wait_until

OWNER = (sys.executable, "-m", "tests.actors.embedded_owner")

# An outward address and a default route, for Ray to take if it would. Both ends are in here.
DEAD_END_NETWORK = """
ip link set lo up && ip link add out type veth peer name sink && ip link set sink up &&
ip address add 192.0.2.1/24 dev out && ip link set out up && ip route add default dev out &&
exec "$@"
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    if not (shutil.which("strace") and shutil.which("ip")):
        pytest.skip("needs strace and ip")
    home, trace = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("trace") / "calls"
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        result = run(
            *(*unsharing("--net"), "sh", "-c", DEAD_END_NETWORK, "sh"),
            *("strace", "-f", "--seccomp-bpf", "-s0", "-e", "connect,sendto,sendmsg", "-o", trace),
            *(*OWNER, "start_twice"),
            env=own_environment(HOME=home, TMPDIR=temporary, **forking.FRESH),
        )
        assert result.returncode == 0, result.stderr
        left = [path.name for path in Path(temporary).iterdir()]
    return SimpleNamespace(result=result, home=home, calls=trace.read_text(), left=left)


def report_of(session):
    return json.loads(session.result.stdout.splitlines()[-1])


def test_it_listens_on_loopback_only(session):
    assert {host.removeprefix("::ffff:") for host in report_of(session)["hosts"]} == {"127.0.0.1"}


def test_it_contacts_no_other_host(session):
    hosts = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', session.calls)
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}


def test_it_leaves_no_file_and_no_process(session):
    assert list(session.home.iterdir()) == []
    assert [name for name in session.left if name.startswith(("ray", "hetero"))] == []
    processes = report_of(session)["processes"]
    assert processes
    assert not any(map(psutil.pid_exists, processes))


def test_neither_a_dead_worker_nor_a_module_reaches_stdout(session):
    assert len(session.result.stdout.splitlines()) == 1
    assert report_of(session)["answer"] == [2.0]
    assert "a module speaks" in session.result.stderr
    assert "raylet" not in session.result.stderr


def test_sigterm_is_left_to_the_program(session):
    assert "SIGTERM" not in session.result.stderr


@pytest.mark.slow
def test_it_dies_with_its_owner_and_the_next_start_clears_its_folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        monkeypatch.setenv("RAY_TMPDIR", temporary)
        environment = own_environment(RAY_TMPDIR=temporary, TMPDIR=temporary, **forking.FRESH)
        with running(
            *OWNER, "wait_to_be_killed", env=environment, cwd=ROOT, stdout=subprocess.PIPE
        ) as owner:
            family = [psutil.Process(pid) for pid in json.loads(owner.stdout.readline())]
            (folder,) = Path(temporary).glob("hetero-ray-*")
            with session_folder():
                assert folder.exists()
            owner.kill()
            owner.wait()
        wait_until(lambda: not any(map(is_running, family)), 45)  # left alone, agents take 60 s
        with session_folder():
            assert not folder.exists()


def test_closing_does_not_wait_for_a_dead_ray():
    result = run(*OWNER, "close_after_rays_death", env=own_environment(), cwd=ROOT)
    assert (result.returncode, result.stdout) == (0, "closed\n")  # or Ray would end the process


@pytest.mark.slow
@pytest.mark.long
def test_six_replicas_start_on_one_gpu():
    assert run(*OWNER, "share_one_gpu", env=own_environment(), cwd=ROOT).stdout == "1 6\n"
