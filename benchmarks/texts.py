"""Serving text models on texts of varied length: hetero beside mosec and Triton.

    python benchmarks/texts.py [--models distilbert minilm] [--peers mosec triton] [--rounds 3]

Method. The servers run on loopback, in float32 and with hetero's allocator settings. hetero has a
tokenizer and a model on two workers, batches of up to 16, and no other setting. Each peer has both
in one process, and runs with and without batches, as one copy on all the cores and as one copy for
each core. The texts are paragraphs of Python's help, one a request: 32 tokens at the median, and up
to 512. Every turn posts the same ones, 320 over 32 connections and 64 over one, and every answer is
checked against plain PyTorch.

A machine's speed drifts, so hetero and one peer take turns while the other is suspended. A figure
is the median of the rounds, and a ratio the median of the rounds' own ratios.
"""

import argparse
import http.client
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from peers.process import contender_process, free_port, suspended, wait_until
from peers.text_models import MODELS, Plain, spec_of
from peers.texts import paragraphs
from peers.triton_text import install
from report import hardware, print_table, verdict

CORES = len(os.sched_getaffinity(0))
CONNECTIONS, MANY_TEXTS, LONE_TEXTS = 32, 320, 64
SETTINGS = (1, 1), (1, 16), (CORES, 1), (CORES, 4)  # copies, and the most rows in a batch
PATHS = {
    "hetero": "/v1/pipelines/model/run",
    "mosec": "/inference",
    "triton": "/v2/models/model/infer",
}


class Server(NamedTuple):
    kind: str
    port: int
    process: psutil.Process

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def ask(self, connection: http.client.HTTPConnection, text: str) -> list[float]:
        tensor = {"name": "text", "shape": [1, 1], "datatype": "BYTES", "data": [text]}
        body = json.dumps({"inputs": [tensor] if self.kind == "triton" else {"text": [text]}})
        connection.request("POST", PATHS[self.kind], body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
        if response.status != 200:
            raise OSError(f"{self.kind} answered {response.status}: {answer[:200]!r}")
        outputs = json.loads(answer)["outputs"]
        return outputs[0]["data"] if self.kind == "triton" else next(iter(outputs.values()))[0]

    def answers(self) -> bool:
        try:
            with self.connect() as connection:
                return bool(self.ask(connection, "Are you there?"))
        except OSError:
            return False


class Turn(NamedTuple):
    rate: float  # requests a second, at many connections
    p99_ms: float
    lone_rate: float
    lone_ms: float  # the median


@contextmanager
def serving(kind: str, module: str, arguments: list[object], threads: int) -> Iterator[Server]:
    port, settings = free_port(), {"OMP_NUM_THREADS": str(threads)}
    with contender_process(module, [*arguments, port], time_limit=3600, settings=settings) as child:
        server = Server(kind, port, psutil.Process(child.pid))
        wait_until(server.answers, child)
        yield server


def load(server: Server, cases: list[tuple[str, torch.Tensor]], connections: int) -> list[float]:
    """The seconds of each request, and last of them all."""
    waiting = iter(cases)

    def client(_: int) -> list[tuple[float, list[float], torch.Tensor]]:
        done = []
        with server.connect() as connection:
            for text, expected in waiting:
                sent = time.perf_counter()
                answer = server.ask(connection, text)
                done.append((time.perf_counter() - sent, answer, expected))
        return done

    started = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        results = [each for done in pool.map(client, range(connections)) for each in done]
    elapsed = time.perf_counter() - started
    for _, answer, expected in results:
        torch.testing.assert_close(torch.tensor(answer), expected, atol=1e-3, rtol=1e-3)
    return [*(seconds for seconds, *_ in results), elapsed]


def take_turn(server: Server, other: Server, cases: list[tuple[str, torch.Tensor]]) -> Turn:
    with suspended(other.process):
        *many, many_seconds = load(server, cases, CONNECTIONS)
        *lone, lone_seconds = load(server, cases[:LONE_TEXTS], 1)
    return Turn(
        len(many) / many_seconds,
        statistics.quantiles(many, n=100)[-1] * 1000,
        len(lone) / lone_seconds,
        statistics.median(lone) * 1000,
    )


def play(model: str, peers: list[str], rounds: int) -> dict[str, list[tuple[Turn, Turn]]]:
    """By each peer's setting: hetero's turn and the peer's, for each round."""
    plain, matches = Plain(model), {}
    cases = [(text, plain([text])[0]) for text in paragraphs()[:MANY_TEXTS]]
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.json")
        spec.write_text(json.dumps(spec_of(model)))
        with serving("hetero", "hetero", ["serve", spec, "--port"], CORES) as ours:
            load(ours, cases, CONNECTIONS)
            for kind, (copies, batch) in ((kind, each) for kind in peers for each in SETTINGS):
                title = f"{kind}, {copies} × {CORES // copies} threads, batches of {batch}"
                print(f"timing {title}", file=sys.stderr)
                arguments: list[object] = [model, copies, batch]
                with serving(kind, f"peers.{kind}_text", arguments, CORES // copies) as theirs:
                    load(theirs, cases[:LONE_TEXTS], CONNECTIONS)
                    matches[title] = [
                        (take_turn(ours, theirs, cases), take_turn(theirs, ours, cases))
                        for _ in range(rounds)
                    ]
    return matches


def report(title: str, matches: dict[str, list[tuple[Turn, Turn]]]) -> None:
    def medians(turns: list[Turn]) -> list[str]:
        rate, p99, lone_rate, lone = map(statistics.median, zip(*turns, strict=True))
        return [f"{rate:.1f}", f"{p99:,.0f}", f"{lone_rate:.1f}", f"{lone:.1f}"]

    def ratio(name: str, figure: str) -> float:
        pairs = matches[name]
        return statistics.median(getattr(a, figure) / getattr(b, figure) for a, b in pairs)

    ours = [turn for pairs in matches.values() for turn, _ in pairs]
    print_table(
        [title, "32 conn.: req/s", "p99 ms", "1 conn.: req/s", "p50 ms", "hetero's req/s at 32"],
        [
            ["hetero", *medians(ours), ""],
            *(
                [name, *medians([turn for _, turn in pairs]), f"{ratio(name, 'rate'):.2f}×"]
                for name, pairs in matches.items()
            ),
        ],
    )
    best = min(matches, key=lambda name: ratio(name, "rate"))
    rate, p99 = ratio(best, "rate"), ratio(best, "p99_ms")
    lone = max(ratio(name, "lone_ms") for name in matches)
    gain = min(turn.rate / turn.lone_rate for turn in ours)
    print_table(
        ["hetero", "Ratio", "Target", ""],
        [
            [f"Requests/s at 32, against {best}", f"{rate:.2f}×", "≥ 1.5×", verdict(rate >= 1.5)],
            ["p99, against the same", f"{p99:.2f}×", "≤ 1×", verdict(p99 <= 1)],
            [
                "A lone request, against the quickest",
                f"{lone:.2f}×",
                "≤ 1.15×",
                verdict(lone <= 1.15),
            ],
            [
                "Its own requests/s at 32 over 1, at worst",
                f"{gain:.2f}×",
                "≥ 1×",
                verdict(gain >= 1),
            ],
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    peers = ["mosec", "triton"]
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print(hardware("torch", "transformers", *({"mosec"} & set(options.peers))))
    if "triton" in options.peers:
        install()
    for model in options.models:
        report(MODELS[model].title, play(model, options.peers, options.rounds))


if __name__ == "__main__":
    main()
