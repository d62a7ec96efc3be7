"""A wheel, and an install from a git URL, each run the example from another folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forking

ROOT = Path(__file__).parents[2]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Two folders, with hetero from a wheel and from git. The rest comes from this environment."""
    if not (ROOT / ".git").exists() or shutil.which("git") is None:
        pytest.skip("needs a git clone")
    folder = tmp_path_factory.mktemp("installed")
    offline = ["--no-deps", "--no-build-isolation"]
    pip("wheel", *offline, "--wheel-dir", folder, ROOT)
    for name, source in [("wheel", *folder.glob("*.whl")), ("git", f"git+{ROOT.as_uri()}")]:
        pip("install", *offline, "--no-compile", "--target", folder / name, source)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_example_runs_from_another_folder(installed, origin, tmp_path):
    def run(*command):
        paths = filter(None, [str(installed / origin), os.environ.get("PYTHONPATH")])
        start = forking.FRESH if origin == "wheel" else forking.COMMANDS
        environment = os.environ | start | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    package = installed / origin / "hetero"
    assert str(package) in run(sys.executable, "-c", "import hetero; print(hetero.__file__)")
    assert (package / "kernels/l1.cu").exists()
    assert (package / "api/monitoring/templates/status.html").exists()
    spec, data = (
        shutil.copy(ROOT / f"examples/digits.{kind}", tmp_path) for kind in ("yaml", "csv")
    )
    answer = json.loads(run(installed / origin / "bin/hetero", "run", spec, "--data", data))
    assert answer["outputs"].keys() == {"error", "sparsity"}
