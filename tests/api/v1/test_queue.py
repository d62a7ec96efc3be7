"""Batching, overload and clients that leave, with a module that holds its batch on demand."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.support import assert_error
from tests.server import wait_until

RUN = "/v1/pipelines/gated/run"


def wait_for_queue(http, length):
    def queue_length():
        (value,) = [
            sample.value
            for family in text_string_to_metric_families(http.get("/metrics").text)
            for sample in family.samples
            if "queue" in sample.name and "gated" in sample.labels.values()
        ]
        return value

    wait_until(lambda: queue_length() == length)


def behind_a_held_request(http, gate, inputs, outputs):
    """Send these while another request is in the module, and return their responses."""

    def run(x):
        return http.post(RUN, json={"inputs": {"x": x}, "outputs": outputs})

    with ThreadPoolExecutor(len(inputs) + 1) as pool:
        with gate.closed():
            pool.submit(run, [[0, 0]])
            gate.wait_for_batch()  # at once, though max_wait_ms is a minute
            pending = [pool.submit(run, x) for x in inputs]
            wait_for_queue(http, len(inputs) + 1)
        return [future.result() for future in pending]


def later_batches(gate):
    return sorted(sorted(batch) for batch in gate.batches()[1:])


def pass_the_trial(http, gate, outputs):
    def is_merged():
        behind_a_held_request(http, gate, [[[21, 21]], [[22, 22]]], outputs)
        return later_batches(gate) == [[21, 22]]

    wait_until(is_merged)


def test_like_shapes_merge_and_each_caller_gets_its_own_rows(http, gate):
    pass_the_trial(http, gate, ["y", "halves"])
    inputs = [[[1, 2]], [[3, 4], [5, 6]], [[7, 8, 9, 10]], [[11, 12]]]
    responses = behind_a_held_request(http, gate, inputs, ["y", "halves"])
    for x, response in zip(inputs, responses, strict=True):
        y = [[2 * value for value in row] for row in x]
        half = len(x[0]) // 2
        halves = [[row[:half] for row in y], [row[half:] for row in y]]
        assert response.json() == {"outputs": {"y": y, "halves": halves}}
    assert later_batches(gate) == [[1, 3, 5, 11], [7]]


def test_a_bad_request_fails_alone(http, gate):
    pass_the_trial(http, gate, ["y"])
    good, bad, other = behind_a_held_request(http, gate, [[[1, 1]], [[-2, 2]], [[3, 3]]], ["y"])
    assert good.json() == {"outputs": {"y": [[2, 2]]}}
    assert_error(bad, 422, "no negative numbers")
    assert other.json() == {"outputs": {"y": [[6, 6]]}}
    assert [-2, 1, 3] in later_batches(gate)


def test_an_output_that_reduces_over_rows_is_computed_per_request(http, gate):
    responses = behind_a_held_request(http, gate, [[[1, 1]], [[2, 2]]], ["y", "cost"])
    assert [response.json()["outputs"]["cost"] for response in responses] == [4, 8]
    assert later_batches(gate) == [[1], [2]]


def test_a_users_mean_that_is_as_long_as_the_batch_is_not_taken_for_rows(http, gate):
    square = {"inputs": {"x": [[1, 2], [3, 4]]}, "outputs": ["mean"]}
    responses = behind_a_held_request(http, gate, [[[1, 2]], [[5, 6]]], ["mean"])
    responses.append(http.post(RUN, json=square))
    responses += behind_a_held_request(http, gate, [[[1, 2]], [[5, 6]]], ["mean"])
    means = [response.json()["outputs"]["mean"] for response in responses]
    assert means == [[2, 4], [10, 12], [4, 6], [2, 4], [10, 12]]


def test_statistics_count_no_rows_for_a_run_that_failed(http, gate):
    def counts():
        (model,) = http.get("/v2/models/gated/stats").json()["model_stats"]
        return model["inference_count"], model["execution_count"]

    before = counts()
    assert_error(http.post(RUN, json={"inputs": {"x": [[-1, 1]]}}), 422, "no negative numbers")
    assert counts() == before


def test_overload_gives_429_and_spares_the_rest(http, gate):
    body = {"inputs": {"x": [[1, 1]]}}
    with ThreadPoolExecutor(8) as pool:
        with gate.closed():
            admitted = [pool.submit(http.post, RUN, json=body) for _ in range(8)]
            wait_for_queue(http, 8)
            refused = http.post(RUN, json=body)
            other = http.post("/v1/pipelines/digits/run", json={"inputs": {"pixels": [[0] * 64]}})
        assert [future.result().status_code for future in admitted] == [200] * 8
    assert_error(refused, 429, "HETERO_MAX_QUEUE")
    assert refused.headers["Retry-After"] == "1"
    assert other.status_code == 200


@pytest.mark.parametrize("outputs", [["y"], ["cost"]], ids=["batched", "alone"])
def test_a_client_that_leaves_frees_its_work(rest_server, http, gate, outputs):
    body = json.dumps({"inputs": {"x": [[99, 99]]}, "outputs": outputs})
    message = f"POST {RUN} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    stays = {"inputs": {"x": [[1, 1]]}, "outputs": outputs}
    with ThreadPoolExecutor(1) as pool:
        with gate.closed():
            held = pool.submit(http.post, RUN, json=stays)
            gate.wait_for_batch()
            with socket.create_connection(("127.0.0.1", rest_server.port)) as leaver:
                leaver.sendall(message.encode())
                wait_for_queue(http, 2)
            wait_for_queue(http, 1)
        assert held.result().status_code == 200
    assert http.post(RUN, json=stays).status_code == 200
    assert gate.batches() == [[1], [1]]
