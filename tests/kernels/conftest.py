import os
from types import SimpleNamespace

import pytest
import torch

from hetero.kernels import cpu, gpu

ON_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
IS_SIMULATED = "HETERO_TEST_SIMULATED_GPU" in os.environ  # set by test_simulated_gpu.py


@pytest.fixture(params=["cpu", ON_CUDA])
def device(request):
    return request.param


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Lets CPU tensors take the GPU path, down to the stand-in driver."""
    monkeypatch.setattr(gpu, "architecture_of", lambda _: "sm_90")
    monkeypatch.setattr(gpu, "compile_kernel", lambda _: b"\x7fELF")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))


@pytest.fixture(params=["simulated"] if IS_SIMULATED else ["cpu", ON_CUDA])
def backend(request, monkeypatch):
    """One implementation of the three operators, scaled so that small inputs reach every loop."""
    monkeypatch.setattr(gpu, "MOST_BLOCKS", 2)
    monkeypatch.setattr(cpu, "ROW_LENGTH", 256)
    if request.param == "simulated":
        request.getfixturevalue("simulated_gpu")
    path = cpu if request.param == "cpu" else gpu
    return SimpleNamespace(
        cost=path.cost,
        gradient=path.gradient,
        cost_and_gradient=path.cost_and_gradient,
        device="cuda" if request.param == "cuda" else "cpu",
    )
