"""The OpenAPI document: its examples work, and no request that it allows or forbids gives 500."""

from unittest import SkipTest

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from hetero.api.v1.openapi import EXAMPLE_SPEC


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


def test_every_route_refuses_a_query_key_that_it_does_not_declare(http, document):
    before = http.get("/v1/pipelines/example").json()
    assert {"/readyz", "/metrics", "/v1/plan", "/v2"} < document["paths"].keys()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            address = path.format(name="example", version=1, model="example") + "?temperature=2"
            bodies = operation.get("requestBody", {}).get("content", {})
            body = examples(operation)[0] if "application/json" in bodies else None
            response = http.request(method, address, json=body)
            is_standard = operation["tags"] == ["standard"]
            assert response.status_code == (400 if is_standard else 422), (method, path)
            error = response.json()["error"]
            assert "unknown key 'temperature'" in (error["message"] if is_standard else error)
    assert http.get("/v1/pipelines/example").json() == before


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_pages_take_whatever_query_a_link_adds(http, path):
    assert http.get(f"{path}?from=elsewhere").status_code == 200


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=lambda mode: mode.value)
def test_schemathesis_finds_no_fault_on_any_route(rest_server, document, mode):
    schema = schemathesis.openapi.from_dict(document)
    schema.config.update(base_url=rest_server.url)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == sum(map(len, document["paths"].values()))
    for operation in operations:
        try:
            try_cases(operation, mode)
        except (Unsatisfiable, SkipTest):
            assert mode.value == "negative"  # some routes take nothing that could be wrong
            assert "requestBody" not in operation.definition.raw


def try_cases(operation, mode):
    """Half the cases go to the example pipeline, unless they would replace or delete it."""
    keeps_pipeline = operation.method == "get" or operation.path != "/v1/pipelines/{name}"

    @settings(
        max_examples=12,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode), st.booleans())
    def try_case(case, at_random):
        if "name" in case.path_parameters and keeps_pipeline and not at_random:
            case.path_parameters["name"] = EXAMPLE_SPEC["name"]
        checks = [not_a_server_error, content_type_conformance, response_schema_conformance]
        case.call_and_validate(checks=checks, timeout=120)

    try_case()
