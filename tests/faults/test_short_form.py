"""benchmarks/faults.py in small. What depends on the machine's speed is left to the full run."""

import pytest

from benchmarks.faulting.inference import kill_workers_under_load
from benchmarks.faulting.rig import serving
from benchmarks.faulting.soak import soak_at_twice_capacity
from benchmarks.faulting.training import kill_during_training

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def found(findings):
    """The values by name, once every count has met its target."""
    missed = [each for each in findings if each.target in ("0", "some") and not each.met]
    assert not missed, findings
    return {finding.what: finding.value for finding in findings}


def test_no_request_suffers_from_kills_of_workers(server):
    values = found(kill_workers_under_load(server, kills=2, seed=0))
    assert (values["workers killed"], values["wrong answers"]) == (2, 0)


def test_training_keeps_its_bits_through_kills_of_a_worker_and_the_server(server):
    values = found(kill_during_training(server, kills=2, seed=0))
    assert (values["servers killed"], values["workers killed"]) == (1, 1)
    assert values["of those, with other bits"] == 0


def test_under_overload_each_request_is_refused_or_answered_rightly(server):
    values = found(soak_at_twice_capacity(server, seconds=5, seed=0))
    assert (values["failed requests"], values["wrong answers"]) == (0, 0)
    assert values["worker b: shared buffers"] != "0 → 0"
