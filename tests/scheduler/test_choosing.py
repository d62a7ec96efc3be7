"""The chooser, against brute force and on the cases that it exists for."""

import math
from itertools import pairwise

import pytest

from hetero.errors import PlacementError
from hetero.scheduler.choosing import choose
from hetero.scheduler.costs import Edge, Problem, Unit, cost
from tests.scheduler.random_problems import best_cost, random_problem


def devices_of(problem):
    pinned = {unit.name: unit.pinned for unit in problem.units}
    return pinned | {choice.module: choice.device for choice in choose(problem)}


def check_allowed(problem, devices):
    assert all(devices[one] == devices[other] for one, other in problem.ties)
    assert all(unit.pinned in (None, devices[unit.name]) for unit in problem.units)
    for device, capacity in problem.capacities.items():
        here = [unit for unit in problem.units if devices[unit.name] == device]
        assert all(unit.pinned for unit in here) or sum(unit.bytes for unit in here) <= capacity


def chain(units, capacities, crossing=0.01):
    edges = [Edge(one.name, other.name, crossing) for one, other in pairwise(units)]
    return Problem(units, edges, capacities)


def layers(count):
    return [Unit(f"layer{number}", 10, 1.0, 0.1) for number in range(count)]


@pytest.mark.parametrize(("size", "most_gpus", "seeds"), [(3, 3, 60), (7, 3, 60), (12, 2, 12)])
def test_it_is_within_five_percent_of_brute_force(size, most_gpus, seeds):
    for seed in range(seeds):
        problem = random_problem(seed, size, most_gpus)
        if (best := best_cost(problem)) == math.inf:
            with pytest.raises(PlacementError, match="fits nowhere"):
                choose(problem)
            continue
        devices = devices_of(problem)
        check_allowed(problem, devices)
        assert best - 1e-9 <= cost(problem, devices) <= 1.05 * best, seed


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_large_choice_keeps_every_rule_and_beats_the_cpu(seed):
    problem = random_problem(seed, 400, 4)
    devices = devices_of(problem)
    check_allowed(problem, devices)
    on_cpu = {unit.name: unit.pinned or "cpu" for unit in problem.units}
    assert cost(problem, devices) < cost(problem, on_cpu)


def test_a_table_leaves_before_a_dense_layer():
    units = [Unit("table", 80, 0.1, 0.01), Unit("dense", 70, 5, 0.1)]
    table, dense = choose(chain(units, {"cuda": 100}))
    assert (table.device, dense.device) == ("cpu", "cuda")
    assert "gain more there" in table.reason
    assert "70 B of 100 B" in dense.reason


@pytest.mark.parametrize("count", [8, 1000])
def test_gpus_get_even_stretches(count):
    gpus = ["cuda", "cuda:1", "cuda:2", "cuda:3"]
    devices = list(devices_of(chain(layers(count), dict.fromkeys(gpus, math.inf))).values())
    assert devices == [gpu for gpu in gpus for _ in range(count // 4)]


def test_what_overflows_stays_in_one_stretch():
    devices = list(devices_of(chain(layers(300), {"cuda": 1000})).values())
    assert devices.count("cuda") == 100
    assert sum(one != other for one, other in pairwise(devices)) == 1


def test_a_second_gpu_is_not_worth_a_dear_crossing():
    problem = chain(layers(4), {"cuda": 100, "cuda:1": 100}, crossing=5)
    assert set(devices_of(problem).values()) == {"cuda"}


def test_a_declared_module_takes_room_but_may_exceed_it():
    units = [Unit("big", 500, 1, 0.1, "cuda"), Unit("other", 1, 1, 0.1, "cuda:7"), *layers(1)]
    assert devices_of(chain(units, {"cuda": 100}))["layer0"] == "cpu"


def test_what_fits_nowhere_is_named_with_its_size():
    problem = chain([*layers(2), Unit("table", 3 << 30, 1, 1)], {"cuda": 1 << 30, "cpu": 2 << 30})
    with pytest.raises(PlacementError, match=r"'table' fits nowhere.*3\.0 GiB.*cuda has 1\.0 GiB"):
        choose(problem)


def test_a_tie_across_two_declared_devices_is_refused():
    units = [Unit("a", 1, 1, 1, "cpu"), Unit("b", 1, 1, 1), Unit("c", 1, 1, 1, "cuda")]
    with pytest.raises(PlacementError, match="'a' on cpu and 'c' on cuda are tied"):
        choose(Problem(units, [], {"cuda": 9}, [("a", "b"), ("b", "c")]))
