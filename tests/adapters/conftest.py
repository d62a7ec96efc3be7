import os

import pytest
import torch

HAS_STAND_IN = "HETERO_TEST_STAND_IN" in os.environ  # set by test_stand_in.py
ACCELERATOR = "stand-in" if HAS_STAND_IN else pytest.param("cuda:0", marks=pytest.mark.gpu)

if HAS_STAND_IN:
    from tests.adapters import stand_in  # before any backward pass, which counts the devices once


def as_device(name):
    return stand_in.DEVICE if name == "stand-in" else torch.device(name)


@pytest.fixture(params=[ACCELERATOR])
def accelerator(request):
    """A device other than the CPU."""
    return as_device(request.param)


@pytest.fixture(params=["cpu", ACCELERATOR])
def device(request):
    return as_device(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
