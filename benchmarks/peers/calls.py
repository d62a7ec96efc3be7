"""Single requests to a server of the MLP, whose answers are checked against plain PyTorch."""

import http.client
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import orjson

from peers.mlp import BINARY, JSON, WIDTHS, build_mlp, run_stage

HEADER_LENGTH = "Inference-Header-Content-Length"


def random_rows(count: int) -> np.ndarray:
    return np.random.default_rng(count).standard_normal((count, WIDTHS[0]), np.float32)


def json_body(rows: np.ndarray) -> bytes:
    return orjson.dumps({"inputs": {"x": rows}}, option=orjson.OPT_SERIALIZE_NUMPY)


ONE_ROW = json_body(random_rows(1))


def exchange(
    port: int, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
) -> tuple[http.client.HTTPMessage, bytes]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        raise ConnectionError(f"{path} answered {response.status}: {content[:300]!r}")
    return response.headers, content


def check_logits(logits: np.ndarray, rows: np.ndarray) -> None:
    expected = run_stage(build_mlp(), rows)
    np.testing.assert_allclose(logits.reshape(expected.shape), expected, atol=1e-5, rtol=1e-4)


def post_json(port: int, path: str, body: bytes) -> bytes:
    return exchange(port, path, body, {"Content-Type": JSON})[1]


def check_json_answer(answer: bytes, rows: np.ndarray) -> None:
    check_logits(np.array(orjson.loads(answer)["outputs"]["logits"]), rows)


def check_concurrent_answers(port: int, path: str, callers: int) -> None:
    """Each caller sends its own row, so that a batch split wrongly would show."""
    rows = np.split(random_rows(4 * callers), 4 * callers)
    with ThreadPoolExecutor(callers) as pool:
        answers = list(pool.map(lambda row: post_json(port, path, json_body(row)), rows))
    for answer, row in zip(answers, rows, strict=True):
        check_json_answer(answer, row)


def time_binary_request(port: int, path: str, size: int, repeats: int) -> float:
    """Median seconds. A path under /v2 is sent the protocol's header, any other the bare values."""
    rows = random_rows(size // (4 * WIDTHS[0]))
    body, headers = rows.tobytes(), {"Content-Type": BINARY}
    if path.startswith("/v2"):
        tensor = {"name": "x", "datatype": "FP32", "shape": rows.shape}
        header = orjson.dumps(
            {
                "inputs": [{**tensor, "parameters": {"binary_data_size": len(body)}}],
                "parameters": {"binary_data_output": True},
            }
        )
        body, headers[HEADER_LENGTH] = header + body, str(len(header))
    durations = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        answer_headers, answer = exchange(port, path, body, headers)
        durations.append(time.perf_counter() - start)
    values = answer[int(answer_headers.get(HEADER_LENGTH, 0)) :]
    check_logits(np.frombuffer(values, np.float32), rows)
    return statistics.median(durations[1:])


def health_checks_during_json(port: int, path: str, size: int) -> list[float]:
    """The seconds that each /healthz took while a JSON body of about `size` bytes was served."""
    rows = random_rows(size // len(ONE_ROW))
    durations = []
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(post_json, port, path, json_body(rows))
        while not answer.done():
            start = time.perf_counter()
            exchange(port, "/healthz")
            durations.append(time.perf_counter() - start)
            time.sleep(0.002)
    check_json_answer(answer.result(), rows)
    return durations
