import jsonschema
import pytest
import tritonclient.http
import yaml

from tests.api.v2 import pipelines
from tests.server import ROOT, Server


@pytest.fixture(scope="package")
def server():
    with Server("--allow-import", pipelines.__name__) as server:
        server.create(pipelines.ECHO)
        server.create(pipelines.LINEAR)
        yield server


@pytest.fixture
def triton(server):
    address = f"127.0.0.1:{server.port}"
    with tritonclient.http.InferenceServerClient(address, concurrency=16) as client:
        yield client


@pytest.fixture(scope="package")
def validate():
    """Checks a document against one of the schemas that the protocol's authors publish."""
    path = ROOT.parent / "shared/data/open_inference_rest.yaml"
    if not path.exists():
        pytest.skip("the protocol's OpenAPI file is not here")
    components = yaml.safe_load(path.read_text())["components"]

    def validate(document, schema):
        reference = {"$ref": f"#/components/schemas/{schema}", "components": components}
        jsonschema.validate(document, reference)

    return validate
