import subprocess
import sys
import time

import pytest
import torch

import hetero
from hetero.worker.threads import cores
from hetero.worker.threads.choosing import Threads, fair_share
from hetero.worker.threads.cores import ThreadPlan, count_cores
from hetero.worker.threads.load_table import Load, LoadTable


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/pod/one", {"cpu.max": "350000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        (
            "2:cpu:/a\n1:memory:/",
            {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_cores_are_counted_by_affinity_and_quota(tmp_path, monkeypatch, own, files, expected):
    monkeypatch.setattr(cores, "allowed_cores", lambda: set(range(16)))
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert count_cores(tmp_path / "own", tmp_path) == expected


def test_a_plan_for_more_cpus_than_there_are_is_cut_down():
    assert ThreadPlan(2, 3, is_declared=False).fixed(cores=2) == 1
    assert ThreadPlan(4, 2, is_declared=False).fixed(cores=16) == 4
    assert ThreadPlan(4, 3, is_declared=True).fixed(cores=2) == 2


def test_cores_go_by_load_after_those_of_fixed_workers():
    assert fair_share(16, 0.9, [Load(0.1, 0, 0)]) == pytest.approx(14.4)
    assert fair_share(16, 1.0, [Load(1.0, 0, 0), Load(0.5, 8, 0)]) == 6
    assert fair_share(16, 0.25, [Load(0.75, 0, 0, team=7), Load(1.0, 0, 0)], team=7) == 8


def test_workers_see_each_others_load_until_it_expires_or_they_die():
    program = (
        "from hetero.worker.threads.load_table import *; table = LoadTable(); "
        "table.publish(Load(0.125, 3, 1e12)); print(flush=True); input()"
    )
    table, load, now = LoadTable(), Load(0.125, 3, 1e12), 1e11  # no real worker's lasts so long
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        other.stdout.readline()
        assert table.others(now) == [load]
        assert table.others(now + 0.1) == [load]
        other.kill()
    assert table.others(now + 1) == []


class Table:
    def __init__(self, *loads):
        self.loads = loads

    def publish(self, load):
        self.published = load

    def others(self, now):
        return self.loads


@pytest.fixture
def chosen(monkeypatch):
    """The threads of a busy worker on 8 cores, which the plan gave 4, after each phase."""
    counts = [4]
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])

    def after(table, phases, is_declared=False, is_on_gpu=False):
        threads = Threads(ThreadPlan(4, 2, is_declared), 8, table, is_on_gpu)
        for is_inference, table.loads in phases:
            for _ in range(3):
                started, cpu = time.monotonic(), time.thread_time()
                threads.choose(is_inference)
                while time.thread_time() < cpu + 0.025:
                    pass
                threads.note_task(started, time.monotonic())
            yield counts[-1]

    return lambda *args, **kwargs: list(after(*args, **kwargs))


def test_only_inference_follows_the_load(chosen):
    idle, training = [Load(1e-4, 0, 0)], [Load(1, 6, 0)]
    phases = [(True, idle), (False, idle), (True, training), (False, training), (True, [])]
    assert chosen(Table(), phases) == [8, 4, 2, 4, 8]


@pytest.mark.parametrize(("option", "counts_as"), [("is_declared", 4), ("is_on_gpu", 1)])
def test_a_worker_with_cpus_or_a_gpu_keeps_its_threads(chosen, option, counts_as):
    table = Table()
    assert chosen(table, [(True, [])], **{option: True}) == [4]
    assert table.published.threads == counts_as


class Busy(torch.nn.Module):
    def forward(self, x):
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            pass
        return x * torch.get_num_threads()


@pytest.mark.skipif(count_cores() < 2, reason="needs two cores")
def test_a_nearly_idle_worker_leaves_the_cores_to_a_busy_one(ray_cluster):
    spec = {
        "name": "uneven",
        "fallback": "cpu",
        "inputs": {"x": {}},
        "modules": [
            {"name": "light", "type": "Identity", "inputs": ["x"]},
            {"name": "heavy", "type": f"{__name__}:Busy", "device": "cuda"},
        ],
    }
    with hetero.Pipeline(spec) as pipeline:
        pipeline.eval()
        planned = min(pipeline.plan.workers[1].replicas[0].threads, count_cores() // 2)
        give_up = time.monotonic() + 120  # the workers of other tests take their share too
        with torch.no_grad():
            while pipeline(torch.ones(1))["heavy"] <= planned:
                assert time.monotonic() < give_up
        assert pipeline(torch.ones(1, requires_grad=True))["heavy"] == planned
