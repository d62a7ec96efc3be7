from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetero.errors import PlacementError
from hetero.scheduler import WorkerRequest, demand, nodes, place
from tests.scheduler.clusters import LAPTOP, cluster, node


def worker(name, device="cpu", **wishes):
    return WorkerRequest(name, device, (), **wishes)


def place_chain(requests, resources, fallback=None):
    """The replicas by address, and the bundles."""
    names = [request.name for request in requests]
    workers, bundles = place(requests, resources, fallback=fallback, neighbours=pairwise(names))
    return {replica.address: replica for each in workers for replica in each.replicas}, bundles


def nodes_of(requests, resources):
    return [replica.node for replica in place_chain(requests, resources)[0].values()]


def gpus_of(requests, resources):
    return [bundle.gpus for bundle in place_chain(requests, resources)[1]]


def test_five_workers_start_on_two_cores():
    replicas, _ = place_chain([worker(f"w{index}") for index in range(5)], LAPTOP)
    assert [(replica.cpus, replica.threads) for replica in replicas.values()] == [(0.05, 1)] * 5


def test_threads_are_the_cpu_share():
    requests = [worker("a", cpus=3), worker("b", cpus=0.5), worker("c", replicas=2)]
    replicas, _ = place_chain(requests, cluster(node("big", cpus=16)))
    threads = {address: replica.threads for address, replica in replicas.items()}
    assert threads == {"a": 3, "b": 1, "c": 4, "c#1": 4}


def test_too_many_cpus_are_refused_with_both_numbers():
    with pytest.raises(PlacementError, match=r"ask for 3 CPUs, and the cluster has 2 of 2 CPUs"):
        place_chain([worker(name, cpus=1) for name in "abc"], LAPTOP)


def test_cuda_with_no_gpu_names_the_fallback():
    with pytest.raises(PlacementError, match=r"worker 'g'.*`fallback: cpu`"):
        place_chain([worker("g", "cuda")], LAPTOP)


def test_the_fallback_keeps_the_worker_apart():
    requests = [worker("c"), worker("g", "cuda:1", gpus=1, accelerator="H100")]
    (_, fallen), bundles = place(requests, LAPTOP, fallback="cpu")
    assert (fallen.declared_device, fallen.device) == ("cuda:1", "cpu")
    assert [bundle.gpus for bundle in bundles] == [0, 0]


def test_the_fallback_is_not_for_busy_gpus():
    with pytest.raises(PlacementError, match="0 of 1 GPUs free"):
        place_chain([worker("g", "cuda")], cluster(node("n", gpus=1, free_gpus=0)), "cpu")


def test_workers_of_one_gpu_share_a_tenth_of_it():
    requests = [worker("a", "cuda"), worker("b", "cuda")]
    replicas, bundles = place_chain(requests, cluster(node("n", gpus=1, free_gpus=0.9)))
    assert [(replica.bundle, replica.gpus) for replica in replicas.values()] == [(0, 0.05)] * 2
    assert [bundle.gpus for bundle in bundles] == [0.1]


def test_different_gpus_are_taken_whole():
    requests = [worker("a", "cuda", gpus=0.2), worker("b", "cuda:1")]
    assert gpus_of(requests, cluster(node("n", gpus=2))) == [1, 1]
    with pytest.raises(PlacementError, match="2 separate GPUs"):
        place_chain(requests, cluster(node("n", gpus=1)))


def test_fractions_are_packed_by_gpu_not_by_sum():
    requests = [worker(f"w{index}", "cuda", gpus=0.4) for index in range(5)]
    two_gpus = cluster(node("n", gpus=2))
    assert gpus_of(requests[:4], two_gpus) == [0.8, 0.8]
    with pytest.raises(PlacementError, match=r"2 GPUs, packed on to 3 separate.*2 of 2 GPUs"):
        place_chain(requests, two_gpus)


def test_fractions_add_up_exactly():
    one_gpu = cluster(node("n", gpus=1))
    assert gpus_of([worker(name, "cuda", gpus=1 / 3) for name in "abc"], one_gpu) == [0.9999]
    assert gpus_of([worker("a", "cuda", gpus=0.57), worker("b", "cuda", gpus=0.43)], one_gpu) == [1]


@pytest.mark.parametrize(("gpus", "bundles"), [(4, [0, 1, 2]), (2, [0, 1, 0]), (1, [0, 0, 0])])
def test_replicas_spread_over_the_free_gpus(gpus, bundles):
    replicas, _ = place_chain([worker("g", "cuda", replicas=3)], cluster(node("n", gpus=gpus)))
    assert [replica.bundle for replica in replicas.values()] == bundles


def test_the_callers_node_comes_first():
    assert nodes_of([worker("a"), worker("b")], cluster(node("z", gpus=1), node("a"))) == ["z"] * 2


def test_cpu_workers_join_their_gpu_neighbour():
    requests = [worker("a"), worker("g", "cuda"), worker("b")]
    assert nodes_of(requests, cluster(node("head"), node("gpu", gpus=1))) == ["gpu"] * 3


def test_a_chain_that_overflows_changes_node_once():
    requests = [worker(f"w{index}", cpus=4) for index in range(4)]
    assert nodes_of(requests, cluster(node("a"), node("b"), node("c"))) == ["a", "a", "b", "b"]


def test_neighbours_part_if_nothing_else_fits():
    requests = [worker("a", cpus=2), worker("b", cpus=2), worker("c", cpus=3), worker("d", cpus=3)]
    chosen = nodes_of(requests, cluster(node("x", cpus=5), node("y", cpus=5)))
    assert chosen == ["x", "y", "x", "y"]


MIXED = cluster(
    node("head"),
    node("t4", gpus=1, accelerator="T4"),
    node("h100", gpus=1, accelerator="H100"),
    node("disk", store="ssd"),
)


def test_accelerator_and_labels_choose_nodes():
    requests = [
        worker("a", labels={"store": "ssd"}),
        worker("any", "cuda"),
        worker("small", "cuda:1", accelerator="T4"),
    ]
    assert nodes_of(requests, MIXED) == ["disk", "h100", "t4"]


@pytest.mark.parametrize(
    ("requests", "pattern"),
    [
        ([worker("g", "cuda", accelerator="H10")], "H100, T4; did you mean 'H100'"),
        ([worker("a", labels={"zone": "x"})], "no label zone"),
        ([worker("g", "cuda", accelerator="T4", labels={"store": "ssd"})], "no one node"),
        (
            [worker("a", "cuda", accelerator="T4"), worker("b", "cuda", accelerator="H100")],
            "'a' and 'b' share the GPU",
        ),
    ],
)
def test_labels_that_cannot_be_met_are_refused(requests, pattern):
    with pytest.raises(PlacementError, match=pattern):
        place_chain(requests, MIXED)


def test_demand_is_what_an_autoscaler_must_add():
    assert demand([worker("a", cpus=2), worker("g", "cuda", gpus=1, accelerator="T4")]) == [
        ({"CPU": 2}, {}),
        ({"CPU": 0.05, "GPU": 1}, {"ray.io/accelerator-type": "T4"}),
    ]


@pytest.mark.parametrize("labelled", [False, True])
def test_the_search_looks_at_few_nodes_for_each_worker(labelled, monkeypatch):
    looks = []
    fits = nodes._Room.fits
    monkeypatch.setattr(nodes._Room, "fits", lambda *pair: looks.append(1) or fits(*pair))
    names = [f"n{index}" for index in range(1000)]
    requests = [worker(name, cpus=8, labels={"id": name} if labelled else {}) for name in names]
    assert nodes_of(requests, cluster(*(node(name, id=name) for name in names))) == names
    assert len(looks) < 5 * len(names)


WISHES = st.tuples(
    st.sampled_from(["cpu", "cuda", "cuda:1"]),
    st.sampled_from([None, 0.3, 1, 2]),
    st.sampled_from([None, 0.25, 0.4, 1]),
    st.integers(1, 3),
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(WISHES, min_size=1, max_size=5),
    st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=4),
)
def test_no_node_or_bundle_is_ever_overfilled(wishes, sizes):
    requests = [
        worker(f"w{index}", device, cpus=cpus, gpus=gpus, replicas=replicas)
        for index, (device, cpus, gpus, replicas) in enumerate(wishes)
    ]
    resources = cluster(*(node(f"n{index}", *size) for index, size in enumerate(sizes)))
    try:
        replicas, bundles = place_chain(requests, resources, "cpu")
    except PlacementError as error:
        assert "the cluster has" in str(error)
        return
    for kind in ("cpus", "gpus"):
        in_bundle, on_node = Counter(), Counter()
        for replica in replicas.values():
            in_bundle[replica.bundle] += getattr(replica, kind)
        for index, bundle in enumerate(bundles):
            amount = getattr(bundle, kind)
            assert in_bundle[index] <= amount + 1e-9 and (amount <= 1 or amount % 1 == 0)
            on_node[bundle.node] += amount
        assert all(on_node[each.id] <= getattr(each, kind) + 1e-9 for each in resources.nodes)


def test_any_number_of_replicas_fit_their_bundle_after_ray_truncates_it():
    for count in range(2, 150):
        requests = [worker("shared", "cuda", replicas=count)]
        replicas, (bundle,) = place_chain(requests, cluster(node("one", gpus=1)))
        for kind in ("cpus", "gpus"):
            asked = sum(round(getattr(each, kind) * 10_000) for each in replicas.values())
            assert int(getattr(bundle, kind) * 10_000) / 10_000 == getattr(bundle, kind)
            assert int(getattr(bundle, kind) * 10_000) >= asked
