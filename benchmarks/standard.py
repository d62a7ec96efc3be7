"""Embeddings on OpenAI's route, beside the same pipeline under /v1.

    python benchmarks/standard.py [--rounds 9] [--texts 192]   # about a minute

Method. One `hetero serve sentence-transformers/all-MiniLM-L6-v2` on loopback answers both routes,
which take turns, each going first in every other round. A turn posts the same paragraphs of
Python's help, and the two routes' vectors must agree. /v1/embeddings is asked for base64, as the
`openai` client asks. A rate is the median of the rounds, and a ratio that of the rounds' own.
"""

import argparse
import base64
import http.client
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from peers.process import ALL_CORES, contender_process, free_port, wait_until
from peers.texts import paragraphs
from report import hardware, print_table, verdict

MODEL, NAME = "sentence-transformers/all-MiniLM-L6-v2", "all-MiniLM-L6-v2"
OWN, STANDARD = f"/v1/pipelines/{NAME}/run", "/v1/embeddings"
LOADS = (1, 1), (16, 1), (2, 16)  # connections, and texts in a request
FLOOR = 0.95


def embed(connection: http.client.HTTPConnection, path: str, texts: list[str]) -> np.ndarray:
    standard = {"model": MODEL, "input": texts, "encoding_format": "base64"}
    body = json.dumps(standard if path == STANDARD else {"inputs": {"text": texts}})
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    answer = json.loads(response.read())
    if response.status != 200:
        raise OSError(f"{path} answered {response.status}: {answer}")
    if path == OWN:
        return np.array(answer["outputs"]["embedding"])
    rows = [base64.b64decode(item["embedding"]) for item in answer["data"]]
    return np.stack([np.frombuffer(row, "<f4") for row in rows])


def take_turn(
    port: int, path: str, texts: list[str], connections: int, size: int
) -> tuple[float, np.ndarray]:
    """Texts a second, and their vectors."""
    starts, vectors = iter(range(0, len(texts), size)), {}

    def post_all(_: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            for start in starts:
                vectors[start] = embed(connection, path, texts[start : start + size])

    started = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(post_all, range(connections)))
    rate = len(texts) / (time.perf_counter() - started)
    return rate, np.concatenate([vectors[start] for start in sorted(vectors)])


def is_serving(port: int) -> bool:
    try:
        return bool(take_turn(port, OWN, ["Are you there?"], 1, 1))
    except OSError:
        return False


def compare(port: int, texts: list[str], load: tuple[int, int], rounds: int) -> list[object]:
    rates: dict[str, list[float]] = {OWN: [], STANDARD: []}
    expected = take_turn(port, OWN, texts, *load)[1]
    for number in range(rounds):
        for path in [OWN, STANDARD][:: -1 if number % 2 else 1]:
            rate, vectors = take_turn(port, path, texts, *load)
            np.testing.assert_allclose(vectors, expected, atol=1e-4)
            rates[path].append(rate)
    ratio = statistics.median(np.divide(rates[STANDARD], rates[OWN]))
    medians = [f"{statistics.median(rates[path]):.0f}" for path in (OWN, STANDARD)]
    return [*load, *medians, f"{ratio:.2f}", verdict(ratio >= FLOOR)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--texts", type=int, default=192)
    options = parser.parse_args()
    print(hardware("torch", "transformers"))
    port, texts = free_port(), paragraphs()[: options.texts]
    arguments = ["serve", MODEL, "--port", port]
    with contender_process("hetero", arguments, time_limit=900, settings=ALL_CORES) as process:
        wait_until(lambda: is_serving(port), process)
        rows = [compare(port, texts, load, options.rounds) for load in LOADS]
    header = "Connections", "Texts a request", "/v1, texts/s", "/v1/embeddings", "Ratio"
    print_table([*header, f"At least {FLOOR}"], rows)


if __name__ == "__main__":
    main()
