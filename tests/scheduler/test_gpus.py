from dataclasses import replace

import pytest

from hetero.errors import PlacementError
from hetero.scheduler.gpus import shares_to_block
from hetero.scheduler.plan import Bundle
from tests.scheduler.clusters import cluster, node
from tests.scheduler.test_placement import nodes_of, worker


def in_use(name, gpus, *usage, unexplained=0.0):
    free = gpus - sum(usage) - unexplained
    return replace(node(name, gpus=gpus, free_gpus=free), gpu_usage=usage)


@pytest.mark.parametrize("asked", [0.6, 1])
def test_the_free_parts_of_two_gpus_are_not_one_gpu(asked):
    halves = cluster(in_use("halves", 2, 0.5, 0.5))
    assert nodes_of([worker("g", "cuda", gpus=0.5)], halves) == ["halves"]
    with pytest.raises(PlacementError, match="no node has room for worker 'g'"):
        nodes_of([worker("g", "cuda", gpus=asked)], halves)


def test_a_fraction_goes_to_the_node_with_the_emptiest_gpu_and_else_to_the_callers():
    requests = [worker("c"), worker("g", "cuda")]
    assert nodes_of(requests, cluster(in_use("a", 1, 0.1), in_use("b", 1))) == ["b", "b"]
    assert nodes_of(requests, cluster(in_use("a", 2, 0.1), in_use("b", 1))) == ["a", "a"]


@pytest.mark.parametrize(
    ("gpus", "asked", "blocked"),
    [
        (in_use("n", 2), [0.1], []),
        (in_use("n", 3, 0.1, 0.3), [0.1], [0.9, 0.7]),
        (in_use("n", 3, 0.2, 0.1, 0.95), [0.1], [0.8]),
        (in_use("n", 2, unexplained=0.1), [0.1], [0.9]),
        (in_use("n", 3, 0.1), [1, 1], []),
    ],
)
def test_fuller_gpus_are_blocked_so_that_ray_takes_the_emptiest(gpus, asked, blocked):
    assert shares_to_block(gpus, [Bundle("n", 0.05, each) for each in asked]) == blocked


@pytest.mark.parametrize("label", ["GB200", "HGX-GB200"])
@pytest.mark.parametrize("asked", ["GB200", "HGX-GB200", "NVIDIA GB200", "gb200"])
def test_an_accelerator_matches_however_the_driver_names_it(label, asked):
    nodes = cluster(node("b", gpus=1, accelerator="B200"), node("gb", gpus=1, accelerator=label))
    assert nodes_of([worker("g", "cuda", accelerator=asked)], nodes) == ["gb"]
