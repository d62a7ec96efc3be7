"""Serving the MLP 64→512→512→10: hetero beside mosec, Ray Serve and LitServe.

    python benchmarks/serving.py [--peers mosec ...] [--rounds 9] [--seconds 2]

Method. The servers run on loopback, with the same weights, one compute thread a process and
hetero's allocator settings. hetero has three workers, each with a module of a user's own class, and
batches of 16. mosec has three stages, or else the whole model in one process; Ray Serve has three
deployments; LitServe has the whole model in one process. wrk, on the same cores, posts one JSON row
a request over 1 and 32 connections, after a warm-up. Any failed request is an error, and answers to
concurrent callers are checked against plain PyTorch before each figure.

A machine's speed drifts, so hetero and one peer take turns under the same load, while the processes
of the other are suspended. A figure is the median of the rounds, and a ratio the median of the
rounds' own ratios.

Each peer runs under several settings, and each ratio is against the one that does best there.
The peers get orjson and no access log; hetero keeps its metrics and its request log.
Ray Serve always runs in its high-throughput mode, with HAProxy and gRPC between deployments. That
mode opens ports on every interface, so run it in a network namespace or on a trusted network.

hetero is then loaded once more, to count the CPU time of its server and of all its other processes.
The large request is 16 MiB of float32 rows, whose time is mostly the MLP's own. Last, /healthz is
polled while hetero serves 64 MiB of JSON.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
from peers import calls
from peers.load import Load, drive
from peers.mlp import MAX_BATCH, write_spec
from peers.process import contender_process, free_port, suspended, wait_until
from report import hardware, print_table, verdict

FEW, MANY = 1, 32
BINARY_BYTES = 16 << 20
LARGE_JSON_BYTES = 64 << 20
RUN, INFER = "/v1/pipelines/mlp/run", "/v2/models/mlp/infer"
SETTLING_SECONDS = 0.4  # for what a server has put off while suspended, or wrk has left behind
TIME_LIMIT = 3600


@dataclass(frozen=True)
class Setup:
    """One server process. `paths` has its ways of serving JSON, by their titles."""

    module: str
    arguments: tuple[object, ...]
    paths: Mapping[str, str]
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Peer:
    title: str
    setups: tuple[Setup, ...]
    least_throughput_ratio: float | None = None


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    def url(self, path: str) -> str:
        return f"http://127.0.0.1:{self.port}{path}"


@dataclass(frozen=True)
class Match:
    """hetero against one setting of a peer. Loads are by connections, and then by round."""

    title: str
    ours: dict[int, list[Load]]
    theirs: dict[int, list[Load]]
    binary_seconds: float

    def ratios(self, connections: int, figure: str) -> list[float]:
        pairs = zip(self.ours[connections], self.theirs[connections], strict=True)
        return [getattr(ours, figure) / getattr(theirs, figure) for ours, theirs in pairs]


def litserve(title: str, queue: str, max_batch: int = 1, batch_seconds: float = 0) -> Setup:
    return Setup("peers.litserve_mlp", (queue, max_batch, batch_seconds), {title: "/predict"})


def mosec(title: str, stages: int) -> tuple[Setup, ...]:
    settings = {
        "": (1, 1),
        ", batches of 8": (8, 1),
        ", batches of 16": (16, 1),
        ", batches of 32": (32, 1),
    }
    return tuple(
        Setup("peers.mosec_mlp", (stages, *batching), {title + name: "/inference"})
        for name, batching in settings.items()
    )


RAY_SERVE = Setup(
    "peers.ray_serve_mlp",
    (),
    {
        "Ray Serve": "/predict",
        "Ray Serve, batching": "/batch",
        "Ray Serve, batching for 10 ms": "/batch-and-wait",
        "Ray Serve, two batches of 16 at once": "/batch-in-halves",
    },
    settings={"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"},
)
LITSERVE = (
    litserve("LitServe", "default"),
    litserve("LitServe, fast queue", "fast"),
    litserve("LitServe, fast queue, batching for 10 ms", "fast", MAX_BATCH, 0.01),
)
PEERS = {
    "mosec": Peer("mosec", mosec("mosec", stages=3), least_throughput_ratio=0.7),
    "mosec-whole": Peer("mosec, one process", mosec("mosec, one process", stages=1)),
    "ray-serve": Peer("Ray Serve", (RAY_SERVE,)),
    "litserve": Peer("LitServe", LITSERVE),
}


@contextmanager
def serving(setup: Setup) -> Iterator[Server]:
    """A server that answers, and has warmed up."""
    port = free_port()

    def answers() -> bool:
        try:
            return all(calls.post_json(port, path, calls.ONE_ROW) for path in setup.paths.values())
        except OSError:
            return False

    with contender_process(
        setup.module, [*setup.arguments, port], time_limit=TIME_LIMIT, settings=setup.settings
    ) as process:
        wait_until(answers, process)
        server = Server(port, psutil.Process(process.pid))
        for path in setup.paths.values():
            drive(server.url(path), calls.ONE_ROW, MANY, seconds=3)
        yield server


def take_turn(server: Server, path: str, other: Server, connections: int, seconds: int) -> Load:
    with suspended(other.process):
        calls.check_concurrent_answers(server.port, path, MANY)
        time.sleep(SETTLING_SECONDS)
        load = drive(server.url(path), calls.ONE_ROW, connections, seconds)
        time.sleep(SETTLING_SECONDS)
        return load


def play(hetero: Server, setup: Setup, rounds: int, seconds: int) -> Iterator[Match]:
    with serving(setup) as peer:
        with suspended(hetero.process):
            first_path = next(iter(setup.paths.values()))
            binary = calls.time_binary_request(peer.port, first_path, BINARY_BYTES, repeats=3)
        for title, path in setup.paths.items():
            print(f"timing {title}", file=sys.stderr)
            match = Match(title, defaultdict(list), defaultdict(list), binary)
            for connections in [FEW] * rounds + [MANY] * rounds:
                match.ours[connections].append(take_turn(hetero, RUN, peer, connections, seconds))
                match.theirs[connections].append(
                    take_turn(peer, path, hetero, connections, seconds)
                )
            yield match


def cpu_per_request(server: Server, seconds: int) -> list[float]:
    """In microseconds: the server's own, and that of the workers and Ray."""
    groups = [server.process], server.process.children(recursive=True)

    def used() -> list[float]:
        return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]

    before = used()
    requests = drive(server.url(RUN), calls.ONE_ROW, MANY, seconds).requests_per_second * seconds
    return [(end - start) / requests * 1e6 for start, end in zip(before, used(), strict=True)]


def share_stolen_since(before: Any) -> float:
    """On a virtual machine. Much of it spoils the figures, since each wake-up then waits."""
    now = psutil.cpu_times()
    return (getattr(now, "steal", 0) - getattr(before, "steal", 0)) / (sum(now) - sum(before))


def row_of(title: str, loads: list[dict[int, list[Load]]], binary_seconds: float) -> list[str]:
    row = [title]
    for connections in (FEW, MANY):
        rounds = [astuple(load) for each in loads for load in each[connections]]
        rate, median, p99 = map(statistics.median, zip(*rounds, strict=True))
        row += f"{rate:,.0f}", f"{median:.2f}", f"{p99:.2f}"
    return [*row, f"{binary_seconds * 1000:,.0f}"]


def judge(peer: Peer, matches: list[Match]) -> list[str]:
    def show(ratios: list[float]) -> str:
        return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"

    rates = min(
        (each.ratios(MANY, "requests_per_second") for each in matches), key=statistics.median
    )
    latencies = max((each.ratios(FEW, "median_ms") for each in matches), key=statistics.median)
    least = peer.least_throughput_ratio
    floor = f"; at least {least}×, {verdict(statistics.median(rates) >= least)}" if least else ""
    return [peer.title, show(rates) + floor, show(latencies)]


def report(matches: dict[str, list[Match]], binary_seconds: float) -> None:
    every = list(chain.from_iterable(matches.values()))
    columns = [
        f"{count} conn.: {name}" for count in (FEW, MANY) for name in ("req/s", "p50 ms", "p99 ms")
    ]
    print_table(
        ["Server", *columns, "16 MiB binary, ms"],
        [
            row_of("hetero", [match.ours for match in every], binary_seconds),
            *(row_of(match.title, [match.theirs], match.binary_seconds) for match in every),
        ],
    )
    print_table(
        ["hetero against the best of", f"Requests/s at {MANY}", f"Median latency at {FEW}"],
        (judge(PEERS[name], matches[name]) for name in matches),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=2, help="of load in each turn")
    options = parser.parse_args()
    if shutil.which("wrk") is None:
        parser.error("wrk is not on PATH; install it, as with `apt-get install wrk`")

    print(hardware("torch", "ray", *({"litserve", "mosec"} & set(options.peers))))
    with ExitStack() as stack:
        spec = write_spec(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        hetero = stack.enter_context(serving(Setup("hetero", ("serve", spec, "--port"), {"": RUN})))
        before = psutil.cpu_times()
        matches = {
            name: [
                match
                for setup in PEERS[name].setups
                for match in play(hetero, setup, options.rounds, options.seconds)
            ]
            for name in options.peers
        }
        print(f"The host gave {share_stolen_since(before):.0%} of the cores' time to others.")
        report(matches, calls.time_binary_request(hetero.port, INFER, BINARY_BYTES, repeats=3))
        print_table(
            [f"CPU time a request at {MANY}, µs", "Server", "Workers and Ray"],
            [["hetero", *(f"{each:.0f}" for each in cpu_per_request(hetero, seconds=5))]],
        )
        checks = calls.health_checks_during_json(hetero.port, RUN, LARGE_JSON_BYTES)
        median, longest = statistics.median(checks) * 1000, max(checks) * 1000
        print_table(
            ["/healthz during 64 MiB of JSON", "Checks", "p50 ms", "Longest ms"],
            [["hetero", len(checks), f"{median:.1f}", f"{longest:.1f}"]],
        )


if __name__ == "__main__":
    main()
