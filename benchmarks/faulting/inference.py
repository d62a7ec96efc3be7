"""Kills of workers under inference load."""

import random
import statistics
import time

from tests.server import Server, wait_until

from .load import Load, served_mlp
from .rig import Finding, workers_of

SENDERS = 8
ROWS = (1, 2, 7, 64, 200)  # small tensors cross in the socket, and large ones in shared buffers
MOST_SECONDS_DOWN = 15


def kill_workers_under_load(server: Server, kills: int, seed: int) -> list[Finding]:
    chance = random.Random(seed)
    outages = []
    with served_mlp(server, seed) as (path, model):
        load = Load(server, path, model, ROWS, SENDERS)
        with load.running():
            wait_until(lambda: all(load.last_sent))
            for _ in range(kills):
                victim = chance.choice(list(workers_of(server, path).values()))
                time.sleep(chance.uniform(0, 0.1))
                victim.kill()
                outages.append(_seconds_until_all_are_served(load))
    worst = max(outages)
    return [
        Finding("workers killed", len(outages)),
        *load.findings(),
        Finding("median time until service is back", f"{statistics.median(outages):.1f} s"),
        Finding(
            "worst time until service is back",
            f"{worst:.1f} s",
            f"{MOST_SECONDS_DOWN} s",
            worst <= MOST_SECONDS_DOWN,
        ),
    ]


def _seconds_until_all_are_served(load: Load) -> float:
    """Only a request sent from now on counts: an earlier one may have passed the victim."""
    killed = time.monotonic()
    wait_until(lambda: min(load.last_sent) > killed)
    return time.monotonic() - killed
