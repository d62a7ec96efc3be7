"""Triton's own server with a text model in its Python back end.

Usage: python -m peers.triton_text MODEL COPIES MAX_BATCH PORT

The server comes in NVIDIA's nvidia-pytriton wheel, which the first use installs into build/triton.
Its back end needs NumPy 1, so that is an environment of its own, which borrows all else from this.
This file is also the back end's model.py.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).resolve().parents[1]
ENVIRONMENT = BENCHMARKS.parent / "build/triton"
REQUIREMENTS = "nvidia-pytriton==0.7.0", "numpy==1.26.4"
CONFIG = """
backend: "python"
max_batch_size: %(max_batch)s
input [{name: "text", data_type: TYPE_STRING, dims: [1]}]
output [{name: "output", data_type: TYPE_FP32, dims: [-1]}]
instance_group [{count: %(copies)s, kind: KIND_CPU}]
dynamic_batching {}
"""


class TritonPythonModel:
    def initialize(self, _: Any) -> None:
        from peers.text_models import Plain

        self._plain = Plain(os.environ["TEXT_MODEL"])

    def execute(self, requests: list[Any]) -> list[Any]:
        import triton_python_backend_utils as triton

        texts = [each.inputs()[0].as_numpy()[0, 0].decode() for each in requests]
        rows = self._plain(texts).numpy()[:, None]
        return [triton.InferenceResponse([triton.Tensor("output", row)]) for row in rows]


def install() -> Path:
    """The environment's folder of packages."""
    packages = Path(sysconfig.get_path("purelib", vars={"base": ENVIRONMENT}))
    if not (packages / "borrowed.pth").exists():
        venv.create(ENVIRONMENT, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", ENVIRONMENT / "bin/python", "install"]
        subprocess.run([*pip, "--quiet", "--no-deps", *REQUIREMENTS], check=True)
        home = packages / "pytriton/tritonserver"
        stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
        shutil.copy(stubs / "triton_python_backend_stub", home / "backends/python")
        (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{BENCHMARKS}\n")
    return packages


def main(model: str, copies: str, max_batch: str, port: str) -> None:
    packages, version = install(), Path("models/model/1")
    home = packages / "pytriton/tritonserver"
    version.mkdir(parents=True)
    shutil.copy(__file__, version / "model.py")
    (version.parent / "config.pbtxt").write_text(
        CONFIG % {"max_batch": max_batch, "copies": copies}
    )
    environment = {
        "TEXT_MODEL": model,
        "PATH": f"{ENVIRONMENT}/bin:{os.environ['PATH']}",  # by which the back end finds it
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages}/nvidia_pytriton.libs",
    }
    command = [home / "bin/tritonserver", "--model-repository=models", f"--http-port={port}"]
    command += ["--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false"]
    command += [f"--backend-directory={home}/backends"]
    subprocess.run(command, env=os.environ | environment, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
