"""Each way of multiplying, against float64."""

import pytest
import torch
from torch.testing import assert_close

from hetero.modules.experts.products import product
from hetero.modules.int8.products import linear
from hetero.modules.int8.weights import dequantize, quantize, quantize_as_tables

EXPERTS, INPUTS, OUTPUTS = 5, 48, 512


def exact(rows, stack, experts):
    return torch.einsum("ri,rio->ro", rows.double(), stack.double()[experts])


@pytest.fixture
def many_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("is_contiguous", [True, False])
@pytest.mark.parametrize("count", [0, 1, 2, 7, 60])
def test_results_and_gradients_are_rounded_once(dtype, is_contiguous, count, many_threads):
    torch.manual_seed(count)
    stack = torch.randn(EXPERTS, INPUTS, OUTPUTS).to(dtype)
    stack = (stack if is_contiguous else stack.mT.contiguous().mT).requires_grad_()
    rows = torch.randn(count, INPUTS).to(dtype).requires_grad_()
    experts, weighing = torch.randint(EXPERTS, (count,)).sort()[0], torch.randn(count, OUTPUTS)
    results = []
    for multiply in (product, exact):
        result = multiply(rows, stack, experts)
        gradients = torch.autograd.grad(result, (rows, stack), weighing.to(dtype).to(result.dtype))
        results.append([result.to(dtype), *gradients])
    assert_close(*results, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4)
    with torch.no_grad(), torch.autocast("cpu"):
        assert torch.equal(product(rows, stack, experts), results[0][0])
    assert torch.backends.mkldnn.enabled


def test_gradients_of_gradients():
    rows = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    stack = torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(product, (rows, stack, torch.tensor([0, 0, 2, 2])))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [0, 1, 7, 100, 600])
def test_in_8_bits(dtype, count, many_threads):
    torch.manual_seed(count)
    values, scale = quantize(stack := torch.randn(EXPERTS, OUTPUTS + 3, INPUTS).to(dtype))
    assert torch.equal(dequantize(*quantize_as_tables(stack)), dequantize(values, scale))
    rows = torch.randn(count, INPUTS).to(dtype).requires_grad_()
    experts = torch.randint(EXPERTS, (count,)).sort()[0]
    found = linear(rows, *quantize_as_tables(stack), None, experts)
    expected = exact(rows, dequantize(values, scale.double()).mT, experts).to(dtype)
    weighing = torch.randn(found.shape).to(dtype)
    gradients = [torch.autograd.grad(result, rows, weighing) for result in (found, expected)]
    near = max(torch.finfo(dtype).eps, 1e-5)
    assert_close(found, expected, rtol=near, atol=near * 20)
    assert_close(*gradients, rtol=near, atol=near * 20)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("count", [1, 100, 600])
def test_in_8_bits_a_sum_that_float16_holds_does_not_overflow(count, autocast):
    weight = torch.full((8, 512), 2.0**-10, dtype=torch.float32 if autocast else torch.float16)
    rows = torch.full((count, 512), 4.0, dtype=weight.dtype)
    with torch.autocast("cpu", torch.float16, autocast):
        found = linear(rows, *quantize(weight), None)
    assert_close(found, torch.full((count, 8), 2.0, dtype=torch.float16), rtol=1e-2, atol=0)
