from types import SimpleNamespace

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hetero.api.monitoring import request_stats
from hetero.api.monitoring.request_stats import RequestStats
from tests.api.support import one_module

RUN = {"route": "/v1/pipelines/{name}/run", "pipeline": "digits"}


class Scrape:
    def __init__(self, server):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        self.samples = [sample for family in families for sample in family.samples]

    def total(self, name, **labels):
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == f"hetero_{name}" and labels.items() <= sample.labels.items()
        )


def test_requests_show_in_every_layer(server, run_digits):
    before = Scrape(server)
    for _ in range(3):
        run_digits(rows=5)
    server.http.post("/v1/pipelines/digits/run", json={"inputs": {}})
    after = Scrape(server)

    def growth(name, **labels):
        labels = {"pipeline": "digits"} | labels
        return after.total(name, **labels) - before.total(name, **labels)

    assert growth("requests_total", status="200", **RUN) == 3
    assert growth("requests_total", status="422", **RUN) == 1
    assert growth("request_duration_seconds_bucket", le="+Inf", **RUN) == 4
    assert growth("request_duration_seconds_sum", **RUN) > 0
    assert growth("batch_size_sum") == 15
    assert (growth("batch_size_bucket", le="4.0"), growth("batch_size_bucket", le="8.0")) == (0, 3)
    for stage, worker in [("0", "cpu"), ("1", "cuda")]:
        assert growth("stage_calls_total", stage=stage, worker=worker) == 3
        assert growth("stage_compute_seconds_total", stage=stage, worker=worker) > 0
    assert growth("link_messages_total", source="cpu", target="cuda") == 3
    assert growth("link_bytes_total", source="cpu", target="cuda") >= 3 * 5 * 64 * 4
    assert growth("link_seconds_total", source="cpu", target="cuda") > 0
    assert after.total("pipeline_ready") == 2
    assert after.total("queue_length") == 0


def test_memory_is_each_workers_own(server):
    scrape = Scrape(server)
    for worker in server.http.get("/v1/pipelines/digits").json()["workers"]:
        reported = scrape.total("worker_memory_bytes", pipeline="digits", worker=worker["name"])
        assert reported == pytest.approx(psutil.Process(worker["pid"]).memory_info().rss, rel=0.2)


def test_a_client_cannot_add_series(server):
    for number in range(5):
        server.http.get(f"/made-up-{number}")
        server.http.get(f"/v1/pipelines/made-up-{number}")
        server.http.get(f"/v2/models/digits/versions/made-up-{number}")
    assert "made-up" not in server.http.get("/metrics").text


def test_metrics_need_the_token_and_count_the_refusal(server):
    before = Scrape(server).total("requests_total", status="401")
    assert server.http.get("/metrics", headers={"Authorization": "none"}).status_code == 401
    assert Scrape(server).total("requests_total", status="401") == before + 1


def test_a_pipeline_that_is_deleted_and_made_again_counts_from_zero(server):
    def run():
        server.http.post("/v1/pipelines/one/run", json={"inputs": {"x": [[1]]}}).raise_for_status()

    server.create(one_module("ReLU"))
    run()
    assert Scrape(server).total("requests_total", pipeline="one") == 1
    run()
    server.http.delete("/v1/pipelines/one").raise_for_status()
    server.create(one_module("ReLU"))
    counters = (
        "requests_total",
        "request_duration_seconds_count",
        "batch_size_count",
        "stage_calls_total",
    )
    for runs in (0, 1):
        scrape = Scrape(server)
        assert [scrape.total(name, pipeline="one") for name in counters] == [runs] * 4
        run()
    server.http.delete("/v1/pipelines/one").raise_for_status()
    assert 'pipeline="one"' not in server.http.get("/metrics").text


@pytest.mark.parametrize("rate", [100, 2000])
def test_recent_figures_follow_the_last_seconds(monkeypatch, rate):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(request_stats, "time", clock)
    counted = RequestStats(SimpleNamespace(pipelines={"p": None}))
    for number in range(20 * rate):
        now = number / rate
        counted.count("POST", "/run", "p", 200, 0.5 if number % 50 == 0 else 0.001)
    recent = counted.recent("p")
    assert recent.requests_per_second == pytest.approx(rate, rel=0.01)
    assert (recent.median_seconds, recent.p99_seconds) == (0.001, 0.5)
    now += 10.1
    assert counted.recent("p").requests_per_second == 0
