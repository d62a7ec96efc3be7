import pytest
import torch
from torch.backends import cuda, cudnn

from hetero.worker.torch_settings import TorchSettings, current_settings

CHANGES = {
    "older tf32": lambda: setattr(cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "no cudnn tf32": lambda: setattr(cudnn, "allow_tf32", False),
    "newer tf32": lambda: setattr(cuda.matmul, "fp32_precision", "tf32"),
    "ieee for all": lambda: setattr(torch.backends, "fp32_precision", "ieee"),
    "benchmark": lambda: setattr(cudnn, "benchmark", True),
    "deterministic": lambda: torch.set_deterministic_debug_mode("warn"),
    "attention": lambda: cuda.enable_flash_sdp(False),
}


@pytest.fixture
def defaults():
    defaults = current_settings()
    yield defaults
    TorchSettings().follow(defaults)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_there_and_back(defaults, change):
    CHANGES[change]()
    changed, worker = current_settings(), TorchSettings()
    assert changed != defaults
    for wanted in (defaults, changed):
        worker.follow(wanted)
        assert current_settings() == wanted


def test_what_a_module_sets_itself_stays_while_the_caller_changes_nothing(defaults):
    worker = TorchSettings()
    cudnn.benchmark = True
    worker.follow(defaults)
    assert cudnn.benchmark
