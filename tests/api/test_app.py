"""What happens around every route."""

import pytest

from hetero.service.service import Service
from tests.api.support import assert_error, without_cluster


def test_a_bug_gets_500_with_the_requests_id_and_its_traceback_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(Service, "get", lambda *_: 1 / 0)
    response = without_cluster().get("/v1/pipelines/any", headers={"X-Request-Id": "mine"})
    assert_error(response, 500, "ZeroDivisionError", "log")
    assert response.headers["X-Request-Id"] == "mine"
    assert "Traceback" in caplog.text


def test_a_wrong_method_is_told_the_right_ones():
    response = without_cluster().post("/v1/pipelines/any")
    assert_error(response, 405, "POST")
    assert set(response.headers["Allow"].split(", ")) == {"GET", "PUT", "DELETE"}


@pytest.mark.parametrize("name", ["icon.svg", "swagger-ui-bundle.js"])
def test_a_static_file_can_be_cached(name):
    http, path = without_cluster(token="secret"), f"/static/{name}"
    tag = http.get(path).raise_for_status().headers["ETag"]
    assert http.head(path).headers["ETag"] == tag
    assert http.get(path, headers={"If-None-Match": tag}).status_code == 304


@pytest.mark.parametrize("name", ["", "nothing", "%2e%2e/pages.py", "%2f%2e%2e%2fpages.py", "%00"])
def test_only_the_static_folder_is_served(name):
    assert_error(without_cluster().get(f"/static/{name}"), 404, "no route")
