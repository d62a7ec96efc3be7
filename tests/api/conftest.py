import pytest

import hetero
from tests.api.support import ALLOWED, GateControl
from tests.server import Server


@pytest.fixture(scope="package")
def allowed_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="package")
def rest_server(allowed_folder):
    """One real server for the package, which serves the digits example."""
    flags = ["--allow-import", ALLOWED, "--allow-folder", allowed_folder, "--max-queue", 8]
    with Server("examples/digits.yaml", *flags) as server:
        yield server


@pytest.fixture
def http(rest_server):
    return rest_server.http


@pytest.fixture
def client(rest_server):
    with hetero.Client(rest_server.url, trust_env=False) as client:
        yield client


@pytest.fixture(scope="package")
def gate(rest_server, tmp_path_factory):
    """The pipeline `gated`, which batches. `y` keeps rows; `cost` and `mean` reduce them."""
    # A fixed cost far above the noise, so that by any measurement it pays to merge.
    control = GateControl(tmp_path_factory.mktemp("gate"), seconds=0.2)
    rest_server.create(
        {
            "name": "gated",
            "inputs": {"x": {"dtype": "float32", "shape": [-1, -1]}},
            "modules": [
                control.module,
                {"name": "cost", "type": "L1Cost"},
                {"name": "halves", "type": "Chunk", "args": {"chunks": 2, "dim": 1}, "inputs": "y"},
                {"name": "mean", "type": "tests.api.allowed:Mean", "inputs": "y"},
            ],
            "outputs": ["y", "cost", "halves", "mean"],
            "batching": {"max_size": 16, "max_wait_ms": 60_000},
        }
    )
    return control
