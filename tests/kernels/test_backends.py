"""Every implementation against float64: the CPU path, the kernel, and the kernel simulated."""

from math import inf, nan

import pytest
import torch

from hetero.kernels.compiler import BLOCK_THREADS, TILE_BYTES
from hetero.kernels.types import COST_TYPES

pytestmark = pytest.mark.parametrize("dtype", COST_TYPES, ids=str)


def normal(*shape, dtype, device):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return values.to(dtype).to(device)


def check(backend, x, upstream=-0.3):
    exact = x.cpu().double()
    signs = (exact > 0).double() - (exact < 0).double()
    cost_type = COST_TYPES[x.dtype]
    upstream = torch.tensor(upstream, dtype=cost_type)

    cost = backend.cost(x)
    same_cost, one_pass_gradient = backend.cost_and_gradient(x)
    gradient = backend.gradient(x, upstream.to(x.device))

    def assert_equal(actual, expected, rtol=0):
        torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=0, equal_nan=True)

    assert_equal(cost, exact.abs().sum().to(cost_type), rtol=4 * torch.finfo(cost_type).eps)
    assert_equal(same_cost, cost.cpu())
    assert_equal(one_pass_gradient, signs.to(x.dtype))
    assert_equal(gradient, (signs * upstream).to(x.dtype))
    # torch.compile relies on the layout that the operators promise.
    assert gradient.stride() == one_pass_gradient.stride() == torch.empty_like(x).stride()


def test_sizes_around_every_boundary(backend, dtype):
    pack, tile = 16 // dtype.itemsize, TILE_BYTES // dtype.itemsize
    block = BLOCK_THREADS * pack
    for boundary in (1, pack, 32 * pack, block, tile - block, tile, 2 * tile, 5 * tile):
        for size in (boundary - 1, boundary, boundary + 1):
            check(backend, normal(size, dtype=dtype, device=backend.device))


def test_unaligned_starts(backend, dtype):
    pack, tile = 16 // dtype.itemsize, TILE_BYTES // dtype.itemsize
    for offset in range(1, pack):
        head = pack - offset
        for size in (head - 1, head, head + 1, head + 2 * pack - 1, 3 * tile + head + offset):
            buffer = normal(offset + size, dtype=dtype, device=backend.device)
            buffer[:offset] = nan  # a sanitizer cannot see a read before the slice, but this can
            check(backend, buffer[offset:])


def test_any_strides(backend, dtype):
    x = normal(6, 10, 14, dtype=dtype, device=backend.device)
    views = [x.permute(2, 0, 1), x[:, ::3, 1:], x[::2].mT, x[:1].expand(5, 10, 14), x[2, 3, 4]]
    for view in (*views, x[:0], x[3].T, x.flatten().unfold(0, 5, 2)):
        check(backend, view)


@pytest.mark.parametrize("special", [[0.0, -0.0], [inf], [-inf, inf], [nan], [-nan, inf]], ids=str)
def test_special_values(backend, dtype, special):
    tiny = torch.finfo(dtype).smallest_normal / 4
    check(backend, torch.tensor([*special, tiny, -tiny, 2] * 5, dtype=dtype, device=backend.device))


@pytest.mark.parametrize("upstream", [0.0, 1e5, 1 + 2**-8, 1 + 3 * 2**-8, 3e-6, inf, nan])
def test_the_upstream_gradient_is_rounded_once(backend, dtype, upstream):
    x = torch.tensor([1, -1, 0, nan] * 5, dtype=dtype, device=backend.device)
    check(backend, x, upstream)


def test_the_sum_does_not_overflow_the_input_type(backend, dtype):
    assert backend.cost(torch.full((20_000,), 4.0, dtype=dtype, device=backend.device)) == 80_000
