"""NVRTC builds the kernel for every supported GPU, and the machine code is as intended."""

import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from hetero.errors import KernelError
from hetero.kernels import load_kernel
from hetero.kernels.compiler import PACKS_PER_THREAD, compile_kernel
from hetero.kernels.driver import LoadedKernels

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def program_from_wheel(name):
    files = metadata.files(f"nvidia-cuda-{name}")
    return next(file.locate() for file in files if file.name == name)


def by_kernel(option, cubin):
    result = subprocess.run(
        [program_from_wheel("cuobjdump"), option, cubin],
        env={"NVDISASM_PATH": program_from_wheel("nvdisasm").parent},
        capture_output=True,
        text=True,
        check=True,
    )
    _, *parts = re.split(r"Function (?:: )?(\w+)", result.stdout)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_machine_code_has_wide_accesses_and_no_spill_or_atomic(architecture, tmp_path):
    cubin = tmp_path / "l1.cubin"
    cubin.write_bytes(compile_kernel(architecture))
    reports, listings = by_kernel("-res-usage", cubin), by_kernel("-sass", cubin)

    assert len(reports) == len(listings) == 16
    for name, listing in listings.items():
        assert re.search(r"STACK:0 .*LOCAL:0", reports[name]), name
        assert not re.search(r"\b(LDL|STL|ATOM[GS]?|REDG?)\b", listing), name
        if name.startswith("total"):
            continue
        # The loop over whole tiles and the one over the last; with a gradient, two copies of both.
        accesses, copies = PACKS_PER_THREAD + 1, 2 if "gradient" in name else 1
        assert len(re.findall(r"LDG\S*\.128", listing)) >= copies * accesses, name
        if "gradient" in name:
            assert len(re.findall(r"STG\S*\.128", listing)) >= accesses, name


def test_an_unsupported_gpu_is_named():
    with pytest.raises(KernelError, match=r"compiled for sm_35 .*sm_75 or later"):
        compile_kernel("sm_35")


def test_missing_packages_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(KernelError, match="pip install cuda-bindings"):
        compile_kernel("sm_87")
    with pytest.raises(KernelError, match="pip install cuda-bindings"):
        LoadedKernels(0, b"", [])


@pytest.mark.parametrize("pinned_by_torch", ["12.9.4", "13.0.3"])
def test_the_extra_installs_beside_a_torch_for_cuda_12_or_13(pinned_by_torch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (bindings,) = map(Requirement, project["optional-dependencies"]["cuda"])
    assert bindings.name == "cuda-bindings" and pinned_by_torch in bindings.specifier


@pytest.mark.parametrize("device", ["cpu", f"cuda:{torch.cuda.device_count()}"])
def test_loading_on_something_that_is_no_gpu_is_an_error(device):
    with pytest.raises(KernelError, match=f"cannot be loaded on {device}"):
        load_kernel(device)
