"""L1Cost and L1Penalty as users call them."""

import copy
import pickle
from functools import partial
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.profiler import profile
from torch.testing import assert_close

from hetero import HeteroError, L1Cost, L1Penalty, l1_cost, l1_cost_and_grad
from hetero.kernels import operators
from hetero.kernels.cpu import ROW_LENGTH
from hetero.kernels.types import COST_TYPES

# The CPU leaves small inputs to plain torch, so both sides of that limit must agree.
both_sizes = pytest.mark.parametrize("size", [400, ROW_LENGTH + 400])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("offset", [0, 3])
def test_the_makers_case(device, offset):
    for size in torch.randint(300, 501, (5,)).tolist():
        buffer = torch.randn(size + 20, dtype=torch.float64)
        expected = buffer[offset : offset + size]
        x = buffer.float().to(device)[offset : offset + size].requires_grad_()
        cost = L1Cost()(x)
        cost.backward()
        assert cost.item() == pytest.approx(expected.abs().sum().item(), abs=1e-4)
        assert_close(x.grad.cpu().double(), expected.sign(), atol=1e-4, rtol=0)


@both_sizes
@pytest.mark.parametrize("dtype", COST_TYPES, ids=str)
def test_types_and_special_values(device, dtype, size):
    def tiled(*values):
        return torch.tensor(values, dtype=dtype, device=device).repeat(size // len(values))

    x = tiled(2, -3, 0, -0.0, nan, inf, -inf, 0).requires_grad_()
    cost, signs = l1_cost_and_grad(x)
    assert cost.dtype == COST_TYPES[dtype] and cost.isnan() and not signs.requires_grad
    assert_close(signs, tiled(1, -1, 0, 0, 0, 1, -1, 0))
    # 1e5 is infinite in float16, and must not turn the zeros into NaN.
    for upstream in (-2.5, 1e5):
        for result in (l1_cost(x), cost):
            (gradient,) = torch.autograd.grad(result * upstream, x, retain_graph=True)
            assert_close(gradient, (signs.double() * upstream).to(dtype))


def test_an_empty_tensor_costs_nothing(device):
    x = torch.empty(0, 4, device=device, requires_grad=True)
    cost = l1_cost(x)
    cost.backward()
    assert cost == 0 and x.grad.shape == (0, 4)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_long_sum_is_accurate_and_repeatable(device, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    x = torch.randn(2**22 + 5, device=device)
    assert l1_cost(x).item() == pytest.approx(x.double().abs().sum().item(), rel=2e-7)
    assert l1_cost(x) == l1_cost(x) == l1_cost_and_grad(x)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_makes_no_large_temporary(dtype):
    x = torch.ones(2048, 2048, dtype=dtype).T
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        l1_cost(x)
    assert 0 < max(event.self_cpu_memory_usage for event in trace.events()) <= x.nbytes / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_opcheck(device, dtype):
    x = torch.randn(6, 10, device=device, dtype=dtype).T[::2].requires_grad_()
    upstream = torch.tensor(0.5, device=device, requires_grad=True)
    for operator, arguments in [
        (operators.cost, (x,)),
        (operators.cost_and_gradient, (x,)),
        (operators.gradient, (x, upstream)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "function", [l1_cost, operators.cost, lambda x: operators.cost_and_gradient(x)[0]]
)
def test_gradcheck(device, function):
    x = torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(function, x) and gradgradcheck(function, x)


def test_torch_compile_takes_it_whole(device):
    def loss(x):
        cost, signs = l1_cost_and_grad(x.T)
        return l1_cost(penalty(x) * 2) + cost + signs.sum()

    penalty = L1Penalty(0.25)
    # On the CPU, inductor would only add the time of a C++ compiler.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for rows in (4, 9):
        x = torch.randn(rows, 5, device=device, requires_grad=True)
        result = compiled(x)
        result.backward()
        assert_close(result, 3 * x.abs().sum() + x.sign().sum())
        assert_close(x.grad, 3.25 * x.sign())


@both_sizes
def test_function_transforms_and_forward_mode(device, size):
    x = torch.randn(2, size, device=device)
    assert_close(torch.func.grad(l1_cost)(x), x.sign())
    assert_close(torch.vmap(l1_cost)(x), x.abs().sum(1))
    with forward_ad.dual_level():
        cost = l1_cost(forward_ad.make_dual(x, x))
        assert_close(forward_ad.unpack_dual(cost).tangent, x.abs().sum())


@both_sizes
def test_autocast_and_inference_mode(device, size):
    x = torch.full((size,), 1.001, device=device)
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        assert_close(l1_cost(x), x.sum())


@pytest.mark.parametrize(("size_average", "slope"), [(False, 0.5), (True, 0.125)])
def test_the_penalty_passes_values_and_adds_to_the_gradient(device, size_average, slope):
    x = torch.tensor([[2.0, -3.0], [0.0, nan]], device=device, requires_grad=True)
    upstream = torch.randn_like(x)
    output = L1Penalty(0.5, size_average)(x)
    output.backward(upstream)
    assert_close(output, x, equal_nan=True)
    assert_close(x.grad, upstream + slope * torch.tensor([[1, -1], [0, 0]], device=device))


def test_the_penalty_allows_an_in_place_module_after_it(device):
    x = torch.tensor([2.0, -3.0], device=device, requires_grad=True)
    nn.Sequential(L1Penalty(0.5), nn.ReLU(inplace=True))(x).sum().backward()
    assert x.tolist() == [2, -3] and x.grad.tolist() == [1.5, -0.5]


def test_the_penalty_copies_nothing_in_inference():
    x = torch.ones(2)
    assert L1Penalty(0.5)(x) is x


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), nn.Module.half]
)
def test_the_modules_survive_copies_casts_and_two_forwards(device, duplicate):
    model = duplicate(nn.Sequential(L1Penalty(0.5), L1Cost())).to(device)
    model.load_state_dict(model.state_dict())
    first, second = (torch.tensor([v], device=device, requires_grad=True) for v in (2.0, -3.0))
    (model(first) + 2 * model(second)).backward()
    assert (first.grad.item(), second.grad.item()) == (1.5, -2.5)


@pytest.mark.parametrize("function", [l1_cost, l1_cost_and_grad, L1Cost(), L1Penalty(1)])
@pytest.mark.parametrize(
    ("value", "named"),
    [
        (torch.arange(3), "torch.int64"),
        (torch.ones(3, dtype=torch.bool), "torch.bool"),
        (torch.ones(3, dtype=torch.complex64), "torch.complex64"),
        (torch.eye(2).to_sparse(), "sparse_coo"),
        ([1.0], "'list'"),
    ],
)
def test_bad_input_is_named(function, value, named):
    with pytest.raises(HeteroError, match=named):
        function(value)


@pytest.mark.parametrize("weight", ["0.1", None, True, nan])
def test_a_bad_weight_is_named(weight):
    with pytest.raises(HeteroError, match="'weight' must be a finite number"):
        L1Penalty(weight)
