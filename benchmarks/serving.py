"""Serving the MLP 64→512→512→10: hetero beside Ray Serve and LitServe.

    python benchmarks/serving.py [--only hetero litserve ...] [--seconds 5]

Method. The servers run one after another on loopback, with the same weights, one compute thread a
process and hetero's allocator settings. hetero has three workers and batches; Ray Serve has three
deployments; LitServe has the whole model in one process. wrk, on the same cores, posts one JSON row
a request over 1 and 32 connections, after a warm-up. Any failed request is an error, and answers to
concurrent callers are checked against plain PyTorch before each figure.

Each peer runs under several settings, and the ratios use its best figure at each number of
connections. The peers get orjson and no access log; hetero keeps its metrics and its request log.
Ray Serve always runs in its high-throughput mode, with HAProxy and gRPC between deployments. That
mode opens ports on every interface, so run it in a network namespace or on a trusted network.

hetero is then loaded once more, to count the CPU time of its server and of all its other processes.
The large request is 16 MiB of float32 rows, whose time is mostly the MLP's own. Last, /healthz is
polled while hetero serves 64 MiB of JSON.
"""

import argparse
import shutil
import socket
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import psutil
from peers import calls
from peers.load import Load, drive
from peers.mlp import MAX_BATCH, write_spec
from peers.process import contender_process, wait_until
from report import hardware, print_table, verdict

FEW, MANY = 1, 32
BINARY_BYTES = 16 << 20
LARGE_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class Setup:
    """One server process. `paths` has its ways of serving JSON, by their titles."""

    module: str
    arguments: tuple[object, ...]
    paths: Mapping[str, str]
    binary_path: str = "/predict"
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Peer:
    title: str
    setups: tuple[Setup, ...]
    least_throughput_ratio: float
    most_latency_ratio: float


@dataclass(frozen=True)
class Figures:
    title: str
    loads: dict[int, Load]
    binary_seconds: float


def litserve(title: str, queue: str, max_batch: int = 1, batch_seconds: float = 0) -> Setup:
    return Setup("peers.litserve_mlp", (queue, max_batch, batch_seconds), {title: "/predict"})


RAY_SERVE = Setup(
    "peers.ray_serve_mlp",
    (),
    {
        "Ray Serve": "/predict",
        "Ray Serve, batching": "/batch",
        "Ray Serve, batching for 10 ms": "/batch-and-wait",
    },
    settings={"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"},
)
LITSERVE = (
    litserve("LitServe", "default"),
    litserve("LitServe, fast queue", "fast"),
    litserve("LitServe, fast queue, batching for 10 ms", "fast", MAX_BATCH, 0.01),
)
PEERS = {
    "ray-serve": Peer("Ray Serve", (RAY_SERVE,), least_throughput_ratio=10, most_latency_ratio=0.2),
    "litserve": Peer("LitServe", LITSERVE, least_throughput_ratio=2, most_latency_ratio=1.25),
}


@contextmanager
def serving(setup: Setup, seconds: int) -> Iterator[tuple[int, psutil.Process]]:
    """The port and the process of a server that answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def answers() -> bool:
        try:
            return all(calls.post_json(port, path, calls.ONE_ROW) for path in setup.paths.values())
        except OSError:
            return False

    arguments, time_limit = [*setup.arguments, port], 240 + 6 * seconds
    with contender_process(
        setup.module, arguments, time_limit=time_limit, settings=setup.settings
    ) as process:
        wait_until(answers, process)
        yield port, psutil.Process(process.pid)


def put_under_load(port: int, path: str, seconds: int) -> dict[int, Load]:
    url = f"http://127.0.0.1:{port}{path}"
    drive(url, calls.ONE_ROW, MANY, seconds=2)
    loads = {}
    for connections in (FEW, MANY):
        # This also lets the server finish the requests that wrk left behind.
        calls.check_concurrent_answers(port, path, MANY)
        loads[connections] = drive(url, calls.ONE_ROW, connections, seconds)
    return loads


def measure(setup: Setup, port: int, seconds: int) -> list[Figures]:
    loads = {}
    for title, path in setup.paths.items():
        print(f"timing {title}", file=sys.stderr)
        loads[title] = put_under_load(port, path, seconds)
    binary_seconds = calls.time_binary_request(port, setup.binary_path, BINARY_BYTES, repeats=3)
    return [Figures(title, loads[title], binary_seconds) for title in loads]


def cpu_per_request(server: psutil.Process, url: str, seconds: int) -> list[float]:
    """In microseconds: the server's own, and that of the workers and Ray."""
    groups = [server], server.children(recursive=True)

    def used() -> list[float]:
        return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]

    before = used()
    requests = drive(url, calls.ONE_ROW, MANY, seconds).requests_per_second * seconds
    return [(end - start) / requests * 1e6 for start, end in zip(before, used(), strict=True)]


def measure_hetero(seconds: int) -> tuple[Figures, list[float], list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        arguments, run = ("serve", write_spec(Path(folder)), "--port"), "/v1/pipelines/mlp/run"
        setup = Setup("hetero", arguments, {"hetero": run}, binary_path="/v2/models/mlp/infer")
        with serving(setup, seconds) as (port, server):
            (figures,) = measure(setup, port, seconds)
            cpu = cpu_per_request(server, f"http://127.0.0.1:{port}{run}", seconds)
            return figures, cpu, calls.health_checks_during_json(port, run, LARGE_JSON_BYTES)


def measure_peer(peer: Peer, seconds: int) -> list[Figures]:
    figures = []
    for setup in peer.setups:
        with serving(setup, seconds) as (port, _):
            figures += measure(setup, port, seconds)
    return figures


def row_of(figures: Figures) -> Iterator[str]:
    yield figures.title
    for load in figures.loads.values():
        yield from (
            f"{load.requests_per_second:,.0f}",
            f"{load.median_ms:.2f}",
            f"{load.p99_ms:.2f}",
        )
    yield f"{figures.binary_seconds * 1000:,.0f}"


def ratios(ours: Figures, peer: Peer, theirs: list[Figures]) -> list[str]:
    best_rate = max(figures.loads[MANY].requests_per_second for figures in theirs)
    best_median = min(figures.loads[FEW].median_ms for figures in theirs)
    rate = ours.loads[MANY].requests_per_second / best_rate
    latency = ours.loads[FEW].median_ms / best_median
    least, most = peer.least_throughput_ratio, peer.most_latency_ratio
    return [
        peer.title,
        f"{rate:.2f}× (at least {least}×, {verdict(rate >= least)})",
        f"{latency:.2f}× (at most {most}×, {verdict(latency <= most)})",
    ]


def main() -> None:
    contenders = ["hetero", *PEERS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--seconds", type=int, default=5, help="of load for each figure")
    options = parser.parse_args()
    if shutil.which("wrk") is None:
        parser.error("wrk is not on PATH; install it, as with `apt-get install wrk`")

    print(hardware("torch", "ray", *({"litserve"} & set(options.only))))
    ours, cpu, checks = None, [], []
    if "hetero" in options.only:
        ours, cpu, checks = measure_hetero(options.seconds)
    theirs = {
        name: measure_peer(PEERS[name], options.seconds) for name in PEERS if name in options.only
    }
    columns = [
        f"{count} conn.: {name}" for count in (FEW, MANY) for name in ("req/s", "p50 ms", "p99 ms")
    ]
    print_table(
        ["Server", *columns, "16 MiB binary, ms"],
        (list(row_of(figures)) for figures in chain([ours], *theirs.values()) if figures),
    )
    if ours and theirs:
        print_table(
            ["hetero against the best of", f"Requests/s at {MANY}", f"Median latency at {FEW}"],
            (ratios(ours, PEERS[name], figures) for name, figures in theirs.items()),
        )
    if ours:
        print_table(
            [f"CPU time a request at {MANY}, µs", "Server", "Workers and Ray"],
            [["hetero", *(f"{each:.0f}" for each in cpu)]],
        )
        median, longest = statistics.median(checks) * 1000, max(checks) * 1000
        print_table(
            ["/healthz during 64 MiB of JSON", "Checks", "p50 ms", "Longest ms"],
            [["hetero", len(checks), f"{median:.1f}", f"{longest:.1f}"]],
        )


if __name__ == "__main__":
    main()
