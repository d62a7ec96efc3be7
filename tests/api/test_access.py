import re

import pytest

from hetero.api.access import HEALTH_CHECKS, check_exposure
from hetero.errors import SpecError
from hetero.service.settings import Settings
from tests.api.support import assert_error, without_cluster

BEARER = {"Authorization": "Bearer secret"}


def test_every_route_but_the_health_checks_needs_the_token():
    http = without_cluster(token="secret")
    paths = http.get("/openapi.json", headers=BEARER).json()["paths"]
    routes = [(method, re.sub(r"\{.*?}", "1", path)) for path in paths for method in paths[path]]
    routes += [("get", path) for path in ("/openapi.json", "/metrics", "/status", "/nothing")]
    assert len(routes) > 20
    for method, path in routes:
        response = http.request(method, path)
        if path in HEALTH_CHECKS or path in ("/", "/docs"):
            assert response.status_code == 200, path
        else:
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
            assert http.request(method, path, headers=BEARER).status_code != 401


@pytest.mark.parametrize("value", [b"Bearer secre", b"Bearer", b"secret", b"Basic secret", b"\xff"])
def test_a_wrong_token(value):
    response = without_cluster(token="secret").get(
        "/v1/pipelines", headers={b"Authorization": value}
    )
    assert_error(response, 401, "HETERO_TOKEN")


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Host": "localhost:9000"}, 200),
        ({}, {"Host": "[::1]:8000"}, 200),
        ({}, {"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({}, {"Host": "other.example:8000"}, 403),
        ({}, {"Host": "localhost.other.example"}, 403),
        ({}, {"Host": "[broken"}, 403),
        ({}, {"Host": "192.0.2.1"}, 403),
        ({}, {"Origin": "http://other.example"}, 403),
        ({}, {"Origin": "http://127.0.0.1:3000"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Sec-Fetch-Site": "cross-site"}, 403),
        ({"allow_host": ["Hetero"]}, {"Host": "hetero:8000"}, 200),
        ({"host": "0.0.0.0"}, {"Host": "192.0.2.1:8000"}, 200),
        ({"host": "0.0.0.0"}, {"Host": "other.example"}, 403),
        ({"token": "secret"}, {"Host": "any.example", **BEARER}, 200),
    ],
)
def test_with_no_token_a_foreign_page_is_refused(settings, headers, status):
    assert without_cluster(**settings).get("/v1/pipelines", headers=headers).status_code == status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "server.example"])
def test_listening_beyond_loopback_needs_a_token_or_the_flag(host):
    with pytest.raises(SpecError, match=r"HETERO_TOKEN.*--allow-no-token"):
        check_exposure(Settings(host=host))
    check_exposure(Settings(host=host, token="secret"))
    check_exposure(Settings(host=host, allow_no_token=True))
