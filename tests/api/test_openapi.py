"""The OpenAPI document: its examples work, and no request that it allows or forbids gives 500."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from hetero.api.openapi import EXAMPLE_SPEC


@pytest.fixture(scope="module")
def document(rest_server):
    """It also creates the example pipeline, from the document's own example."""
    document = rest_server.http.get("/openapi.json").json()
    (spec,) = examples(document["paths"]["/v1/pipelines"]["post"])
    rest_server.create(spec)
    yield document
    for description in rest_server.http.get("/v1/pipelines").json():
        if description["name"] not in ("digits", "gated"):
            rest_server.http.delete(f"/v1/pipelines/{description['name']}")


def examples(operation):
    content = operation["requestBody"]["content"]["application/json"]
    return [example["value"] for example in content["examples"].values()]


@pytest.mark.parametrize(
    "path", ["/v1/plan", "/v1/pipelines/{name}/run", "/v1/pipelines/{name}/train"]
)
def test_the_examples_work(http, document, path):
    operation = document["paths"][path]["post"]
    names = {each["name"]: each["example"] for each in operation["parameters"] if "example" in each}
    for body in examples(operation):
        response = http.post(path.format(**names), json=body)
        assert response.status_code == 200, response.text


@pytest.fixture(scope="module")
def live_schema(rest_server, document):
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=rest_server.url)
    return schema


schema = schemathesis.pytest.from_fixture("live_schema")


@schema.parametrize()
@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
def test_schemathesis_finds_no_fault(case):
    """Requests that would replace or delete the example go to a name that does not exist."""
    changes_pipeline = case.path == "/v1/pipelines/{name}" and case.method.upper() != "GET"
    if changes_pipeline and case.path_parameters.get("name") == EXAMPLE_SPEC["name"]:
        case.path_parameters["name"] = "absent"
    checks = [not_a_server_error, content_type_conformance, response_schema_conformance]
    case.call_and_validate(checks=checks, timeout=120)
