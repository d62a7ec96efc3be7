"""What only a real GPU can show of the kernel. Its values are tested in tests/kernels."""

import pytest
import torch

from hetero import l1_cost, l1_cost_and_grad
from hetero.kernels import load_kernel

pytestmark = pytest.mark.gpu

SIZE = 1_000_003


@pytest.fixture
def x():
    load_kernel("cuda")
    return torch.ones(SIZE, device="cuda", requires_grad=True)


def test_it_runs_on_the_current_stream(x):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # on any other stream, the kernel would still see ones
        x.detach().fill_(-2)
        cost = l1_cost(x)
        cost.backward()
        assert cost == 2 * SIZE and (x.grad == -1).all()


def test_it_never_waits_for_the_gpu(x):
    torch.cuda.set_sync_debug_mode("error")
    try:
        l1_cost(x).backward()
        cost, signs = l1_cost_and_grad(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cost == SIZE and torch.equal(x.grad, signs)


def test_a_cuda_graph_replays_forward_and_backward(x):
    def step():
        cost = l1_cost(x)
        return cost.detach(), *torch.autograd.grad(cost * 3, x)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # torch asks for a warm-up on a side stream
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        cost, gradient = step()
    for value, slope in [(-2, -3), (4, 3)]:
        x.detach().fill_(value)
        graph.replay()
        assert cost == abs(value) * SIZE and (gradient == slope).all()


def test_it_runs_on_the_gpu_that_holds_its_input():
    for index in range(torch.cuda.device_count()):
        x = torch.ones(SIZE, device=f"cuda:{index}", requires_grad=True)
        cost = l1_cost(x)
        cost.backward()
        assert cost.device == x.device and cost == SIZE and (x.grad == 1).all()
        assert torch.cuda.current_device() == 0


def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    x = torch.ones(2**31 + 2**20, dtype=torch.bfloat16, device="cuda")
    x[-1] = -(2**20)
    cost, signs = l1_cost_and_grad(x)
    assert l1_cost(x) == cost == torch.tensor(2.0**31 + 2**21 - 1)
    assert signs[-2:].tolist() == [1, -1] and signs[:-1].min() == 1
