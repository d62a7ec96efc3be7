"""Runs l1.cu and its launch code on the CPU, under AddressSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hetero.kernels.compiler import MACROS, SOURCE

HERE = Path(__file__).parent


def library_of_compiler(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
@pytest.mark.timeout(900)
def test_the_kernel_source_on_a_simulated_gpu(tmp_path):
    build = [
        *["g++", "-std=c++17", "-O2", "-g1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"],
        # A misaligned 16-byte access is a fault on a GPU, and must be one here.
        *["-fsanitize=address,alignment,signed-integer-overflow", "-fno-sanitize-recover"],
        *[f"-D{name}={value}" for name, value in MACROS.items()],
        *[f"-I{Path(SOURCE).parent}", HERE / "simulated/driver.cpp"],
    ]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], check=True)

    # Preloaded, the sanitizer also guards the tensors that torch allocates.
    preload = [library_of_compiler(name) for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        "HETERO_TEST_SIMULATED_GPU": "1",
        "LD_LIBRARY_PATH": str(tmp_path),
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    files = [HERE / "test_backends.py", HERE / "simulated/launch_checks.py"]
    command = [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
