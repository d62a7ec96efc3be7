"""Random DAGs, placements and types give one-process PyTorch's outputs and gradients."""

import pytest
import torch
from torch.testing import assert_close

import hetero
from tests.pipeline.oracle import Oracle
from tests.pipeline.random_dags import WIDTH, random_graph, spec_of

EXACT = [random_graph(seed, [None]) for seed in range(15)]
MIXED = [random_graph(seed, [None, None, "float32"]) for seed in range(15, 40)]
COARSE = [random_graph(seed, [None, "float32", "bfloat16", "float16"]) for seed in range(40, 60)]
GRAPHS = EXACT + MIXED + COARSE
SPEC = spec_of(GRAPHS)


@pytest.fixture(scope="module", params=["auto", "ray"])
def pipeline(request, ray_cluster):
    with hetero.Pipeline(SPEC, link=request.param) as pipeline:
        yield pipeline
        kinds = {link.kind for link in pipeline.statistics().links.values()}
        assert kinds == {"ray" if request.param == "ray" else "shared-memory"}


def compare(pipeline, names, outputs, rows, seed):
    oracle = Oracle(SPEC, pipeline.state_dict())
    generator = torch.Generator().manual_seed(seed)
    data = {name: torch.randn(rows, WIDTH, generator=generator).double() for name in names}
    ours, theirs = ({k: v.clone().requires_grad_() for k, v in data.items()} for _ in range(2))
    got, expected = pipeline.compute(ours, outputs), oracle(theirs, outputs)
    assert_close(got, expected, rtol=0, atol=0)
    assert_close(ours, data, rtol=0, atol=0)

    pipeline.zero_grad()
    upstream = [torch.randn(rows, WIDTH, generator=generator).double() for _ in outputs]
    torch.autograd.backward(list(got.values()), upstream)
    torch.autograd.backward(list(expected.values()), upstream)
    gradients = pipeline.gradients() | {name: each.grad for name, each in ours.items()}
    for name, tensor in [*oracle.named_parameters(), *theirs.items()]:
        if tensor.grad is None:
            assert gradients[name] is None, name
        else:
            # Sums run in float64 on both sides, but perhaps in another order.
            assert_close(
                gradients[name], tensor.grad, msg=lambda text, name=name: f"{name}: {text}"
            )


@pytest.mark.parametrize("number", range(len(GRAPHS)))
def test_each_graph(pipeline, number):
    names, _, outputs = GRAPHS[number]
    compare(pipeline, names, outputs, rows=1 + number % 5, seed=number)


@pytest.mark.parametrize("rows", [3, 40_000])
def test_many_graphs_at_once_with_small_and_large_frames(pipeline, rows):
    names = [name for inputs, _, _ in EXACT for name in inputs]
    compare(pipeline, names, [name for _, _, outputs in EXACT for name in outputs], rows, seed=0)


def test_the_graphs_cross_workers_many_times(pipeline):
    assert len({worker["pid"] for worker in pipeline.workers()}) == 3
    assert max(stage.depth for stage in pipeline.plan.stages) >= 4
    assert any(crossing.link is None for crossing in pipeline.plan.crossings)
