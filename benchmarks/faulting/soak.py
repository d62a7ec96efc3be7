"""Twice as many requests as the server can answer, while its processes are watched."""

import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from tests.server import Server, wait_until

from .load import Load, served_mlp
from .rig import QUEUE_LENGTH, Finding, workers_of

ROWS = range(256, 512)  # costly enough that the senders, on the same cores, can outrun the server
SAMPLES = 100
ALLOWED_GROWTH = 1.1

Sample = dict[str, float]


def soak_at_twice_capacity(server: Server, seconds: float, seed: int) -> list[Finding]:
    with served_mlp(server, seed) as (path, model):
        unhurried = Load(server, path, model, ROWS, senders=QUEUE_LENGTH // 2)
        capacity = _requests_per_second(unhurried, min(10.0, seconds / 3))
        processes = {"server": psutil.Process(server.process.pid)}
        processes |= {f"worker {name}": each for name, each in workers_of(server, path).items()}
        load = Load(server, path, model, ROWS, senders=2 * QUEUE_LENGTH, rate=2 * capacity)
        samples = []
        with load.running():
            for _ in range(SAMPLES):
                time.sleep(seconds / SAMPLES)
                samples.append(_sample(processes))
    offered = load.outcomes.total() / load.seconds / capacity
    refused = load.outcomes["refused"]
    tenth = SAMPLES // 10
    return [
        Finding("capacity", f"{capacity:.0f} requests/s"),
        Finding("load offered", f"{offered:.2f}× for {load.seconds:.0f} s", "2×", offered > 1.9),
        Finding("refused with 429 and Retry-After", refused, "expected", refused > 0),
        *load.findings(),
        *(_growth(what, samples[tenth : 2 * tenth], samples[-tenth:]) for what in samples[0]),
    ]


def _requests_per_second(load: Load, seconds: float) -> float:
    with load.running():
        wait_until(lambda: all(load.last_sent))  # warmed up
        before, started = load.outcomes["right"], time.monotonic()
        time.sleep(seconds)
        wait_until(lambda: load.outcomes["right"] > before)
        return (load.outcomes["right"] - before) / (time.monotonic() - started)


def _sample(processes: Mapping[str, psutil.Process]) -> Sample:
    sample: Sample = {}
    for name, process in processes.items():
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        sample[f"{name}: memory, MiB"] = process.memory_info().rss / 2**20
        sample[f"{name}: descriptors"] = process.num_fds()
        sample[f"{name}: shared buffers"] = maps.count("/memfd:")
    return sample


def _growth(what: str, early: list[Sample], late: list[Sample]) -> Finding:
    start, end = (max(sample[what] for sample in samples) for samples in (early, late))
    return Finding(what, f"{start:.0f} → {end:.0f}", "flat", end <= start * ALLOWED_GROWTH)
