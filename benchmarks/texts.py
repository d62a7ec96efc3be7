"""Serving text models on texts of varied length: hetero beside mosec and Triton.

    python benchmarks/texts.py [--models distilbert minilm] [--peers mosec triton] [--rounds 3]
    python benchmarks/texts.py --models distilbert --peers mosec --one-copy --rounds 1   # 2 minutes

Method. The servers run on loopback, in float32 and with hetero's allocator settings. hetero has a
tokenizer and a model on two workers, batches of up to 16, and no other setting. Each peer has both
in one process, and runs with and without batches, as one copy on all the cores and as one copy for
each core. The texts are paragraphs of Python's help, one a request: 32 tokens at the median, and up
to 512. Every turn posts the same ones, 320 over 32 connections and 64 over one, and every answer is
checked against plain PyTorch.

A machine's speed drifts, so hetero and one peer take turns while the other is suspended. A figure
is the median of the rounds, and a ratio the median of the rounds' own ratios. The floors are
against mosec with one copy of the model, in whichever of its settings is the faster.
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
CONNECTIONS, MANY_TEXTS, LONE_TEXTS, WARMING_TEXTS = 32, 320, 64, 128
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


class Peer(NamedTuple):
    kind: str
    copies: int
    batch: int  # the most rows in one

    def __str__(self) -> str:
        threads = CORES // self.copies
        return f"{self.kind}, {self.copies} × {threads} threads, batches of {self.batch}"


Matches = dict[Peer, list[tuple[Turn, Turn]]]
"""hetero's turn and the peer's, for each round."""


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


def play(model: str, peers: list[Peer], rounds: int) -> Matches:
    plain, matches = Plain(model), {}
    cases = [(text, plain([text])[0]) for text in paragraphs()[:MANY_TEXTS]]
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.json")
        spec.write_text(json.dumps(spec_of(model)))
        with serving("hetero", "hetero", ["serve", spec, "--port"], CORES) as ours:
            load(ours, cases[:WARMING_TEXTS], CONNECTIONS)
            for peer in peers:
                print(f"timing {peer}", file=sys.stderr)
                kind, copies, batch = peer
                arguments: list[object] = [model, copies, batch]
                with serving(kind, f"peers.{kind}_text", arguments, CORES // copies) as theirs:
                    load(theirs, cases[:CONNECTIONS], CONNECTIONS)
                    matches[peer] = [
                        (take_turn(ours, theirs, cases), take_turn(theirs, ours, cases))
                        for _ in range(rounds)
                    ]
    return matches


def report(title: str, matches: Matches) -> None:
    def medians(turns: list[Turn]) -> list[str]:
        rate, p99, lone_rate, lone = map(statistics.median, zip(*turns, strict=True))
        return [f"{rate:.1f}", f"{p99:,.0f}", f"{lone_rate:.1f}", f"{lone:.1f}"]

    def ratio(peer: Peer, figure: str) -> float:
        pairs = matches[peer]
        return statistics.median(getattr(a, figure) / getattr(b, figure) for a, b in pairs)

    ours = [turn for pairs in matches.values() for turn, _ in pairs]
    print_table(
        [title, "32 conn.: req/s", "p99 ms", "1 conn.: req/s", "p50 ms", "hetero's req/s at 32"],
        [
            ["hetero", *medians(ours), ""],
            *(
                [str(peer), *medians([turn for _, turn in pairs]), f"{ratio(peer, 'rate'):.2f}×"]
                for peer, pairs in matches.items()
            ),
        ],
    )
    if mosecs := [peer for peer in matches if peer[:2] == ("mosec", 1)]:
        rate = min(ratio(peer, "rate") for peer in mosecs)
        lone = max(ratio(peer, "lone_ms") for peer in mosecs)
        print_table(
            ["hetero, against one copy of mosec", "Ratio", "Floor", ""],
            [
                ["Requests/s at 32 connections", f"{rate:.2f}×", "≥ 1.5×", verdict(rate >= 1.5)],
                ["A lone request's time", f"{lone:.2f}×", "≤ 1.15×", verdict(lone <= 1.15)],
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
    parser.add_argument("--one-copy", action="store_true", help="leave out a copy for each core")
    options = parser.parse_args()
    settings = [setting for setting in SETTINGS if setting[0] == 1 or not options.one_copy]
    chosen = [Peer(kind, *setting) for kind in options.peers for setting in settings]

    print(hardware("torch", "transformers", *({"mosec"} & set(options.peers))))
    if "triton" in options.peers:
        install()
    for model in options.models:
        report(MODELS[model].title, play(model, chosen, options.rounds))


if __name__ == "__main__":
    main()
