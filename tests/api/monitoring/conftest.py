import pytest

from tests.api.monitoring import pipelines
from tests.server import Server


@pytest.fixture(scope="package")
def token():
    return "the-token-of-the-tests"


@pytest.fixture(scope="package")
def server(token):
    flags = ["--allow-import", pipelines.__name__, "--log-format", "json"]
    with Server("examples/digits.yaml", *flags, token=token) as server:
        server.create(pipelines.MARKED_UP)
        yield server


@pytest.fixture
def run_digits(server):
    def run(rows=1, **options):
        body = {"inputs": {"pixels": [[1.0] * 64] * rows}}
        return server.http.post("/v1/pipelines/digits/run", json=body, **options).raise_for_status()

    return run
