"""The launch path against the stand-in driver. test_simulated_gpu.py runs this file."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from hetero.errors import KernelError
from hetero.kernels import gpu
from hetero.kernels.compiler import BLOCK_THREADS, TILE_BYTES
from hetero.kernels.driver import LoadedKernels

pytestmark = pytest.mark.usefixtures("simulated_gpu")


@pytest.fixture
def driver():
    return ctypes.CDLL("libcuda.so.1")


@contextmanager
def driver_setting(driver, name, value):
    setting = ctypes.c_int.in_dll(driver, name)
    before, setting.value = setting.value, value
    try:
        yield
    finally:
        setting.value = before


@pytest.mark.parametrize("handle", [0, 0x7F12_3456_789A])
def test_launches_go_to_the_current_stream(driver, monkeypatch, handle):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=handle))
    gpu.cost(torch.ones(3))
    assert ctypes.c_uint64.in_dll(driver, "last_stream").value == handle


def test_a_new_thread_gets_the_context_and_is_left_as_it_was(driver):
    def work():
        return gpu.cost(torch.ones(3)).item(), driver.context_depth()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == (3, 0)


@pytest.mark.parametrize(("size", "launches"), [(TILE_BYTES // 4, 1), (TILE_BYTES // 4 + 1, 2)])
def test_one_block_needs_no_second_launch(driver, size, launches):
    count = ctypes.c_int.in_dll(driver, "launch_count")
    count.value = 0
    assert gpu.cost(torch.ones(size)) == size
    assert count.value == launches


def test_a_failed_launch_is_an_error_and_restores_the_context(driver):
    with (
        driver_setting(driver, "launch_status", 719),
        pytest.raises(KernelError, match=r"launched .*CUDA_ERROR_LAUNCH_FAILED"),
    ):
        gpu.cost(torch.ones(3))
    assert driver.context_depth() == 0


def test_code_that_the_driver_refuses_is_an_error(driver):
    with pytest.raises(KernelError, match=r"loaded on cuda:0 \(CUDA_ERROR_INVALID_IMAGE\)"):
        LoadedKernels(0, b"no machine code", [])
    assert driver.context_depth() == 0


def test_more_partial_sums_than_threads():
    size = (BLOCK_THREADS + 3) * TILE_BYTES // 8
    assert gpu.cost(torch.ones(size, dtype=torch.float64)) == size


def test_indices_beyond_32_bits(driver):
    def zeros():  # pages take no memory until they are written
        return torch.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), dtype=torch.bfloat16)

    size = 2**32 + TILE_BYTES // 2 + 11
    x, signs = zeros(), zeros()
    # The whole grid would take a minute here. These places all fall to its first two blocks.
    places = [0, 2**31, 2**32, size - 4, size - 1]
    x[places] = torch.tensor([1, -2, 4, -8, 16]).bfloat16()
    partials = torch.zeros(gpu.MOST_BLOCKS, dtype=torch.float64)
    with driver_setting(driver, "most_blocks_to_run", 2):
        arguments = x, size, partials, torch.empty(()), signs
        gpu._launch("cost_and_gradient", x, gpu._block_count(x), *arguments)
    assert partials.sum() == 31 and signs[places].tolist() == [1, -1, 1, -1, 1]
