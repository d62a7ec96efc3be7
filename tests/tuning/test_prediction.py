"""The pure parts of tuning."""

import math

import pytest

from hetero.tuning.prediction import Costs, Seconds, Sizing, WorkerCost, best_batch_size


def worker(busy, cpu, most=8, speedup=1.0, **fields):
    """With all of four cores it is `speedup` times as fast. If that is above 1, they all spin."""
    with_all = Seconds(busy / speedup, 4 * cpu / speedup if speedup > 1 else cpu)
    return WorkerCost(Seconds(busy, cpu), with_all, most, **fields)


def best(workers, caller=0.01, most_actors=99, most_bytes=math.inf):
    costs = Costs(workers, caller, cores=4)
    sizings = costs.best(most_actors, most_bytes)
    return {name: each.replicas for name, each in sizings.items()}, costs.seconds(sizings)


def test_a_waiting_worker_gets_replicas_until_another_sets_the_pace():
    assert best({"waits": worker(6, 0.1), "gpu": worker(1, 0.1, most=1)}) == (
        {"waits": 6, "gpu": 1},
        1,
    )


def test_a_computing_worker_gets_a_replica_for_each_core():
    replicas, seconds = best({"cpu": worker(8, 8, speedup=2)})
    assert replicas == {"cpu": 4} and seconds == pytest.approx(2, rel=0.01)


def test_threads_that_scale_are_not_traded_for_actors():
    assert best({"cpu": worker(8, 8, speedup=4)})[0] == {"cpu": 1}


def test_nothing_helps_a_pipeline_whose_caller_sets_the_pace():
    assert best({"cpu": worker(1, 1)}, caller=2) == ({"cpu": 1}, 2)


def test_replicas_keep_to_the_time_and_the_memory():
    sharded = {"cpu": worker(6, 0.1, actors=2, resident_bytes=10)}
    assert best(sharded, most_actors=7)[0] == {"cpu": 3}
    assert best(sharded, most_bytes=25)[0] == {"cpu": 2}


def test_threads_between_those_measured_follow_amdahls_law():
    half_serial = WorkerCost(Seconds(8, 8), Seconds(5, 8), 1)
    assert Costs({"cpu": half_serial}, 0, 4).seconds({"cpu": Sizing(1, 2)}) == pytest.approx(6)


@pytest.mark.parametrize("peak", [1, 4, 16, 32, 64, 256, 2048])
def test_the_search_finds_the_best_batch_size(peak):
    asked = []

    def rate_at(size):
        asked.append(size)
        return 1 / (1 + abs(math.log2(size / peak)))

    assert best_batch_size(32, rate_at(32), 9999, rate_at) == (peak, 1)
    assert len(asked) == len(set(asked)) <= 8


def test_the_search_passes_over_sizes_that_are_refused_or_no_better():
    assert best_batch_size(32, 32, 9999, lambda size: size if size <= 100 else None) == (64, 64)
    assert best_batch_size(32, 1, 9999, lambda size: 1.01) == (32, 1)
