"""Times one chain. Usage: python -m peers.time_chain RESULT_FILE CONTENDER SECONDS BYTES..."""

import statistics
import sys
import time
from pathlib import Path

import torch

from peers.chains import CHAINS, Chain
from peers.process import hand_in

FEWEST_CALLS = 7


def round_trips(chain: Chain, size: int, seconds: float, fewest_calls: int) -> list[float]:
    # Two inputs take turns, so that a stale buffer cannot pass for the right answer.
    inputs = [torch.randn(size // 4) for _ in range(2)]
    cases = [(x, x + 1 + 1 + 1) for x in inputs]
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while len(durations) < fewest_calls or time.perf_counter() < end:
        x, expected = cases[len(durations) % 2]
        start = time.perf_counter()
        result = chain(x)
        durations.append(time.perf_counter() - start)
        assert torch.equal(result, expected), "the chain gave a wrong answer"
        del result  # Compiled Graph cannot reuse a buffer while the caller holds a view of it.
    return durations


def main(result_file: str, contender: str, seconds: str, *sizes: str) -> None:
    with CHAINS[contender]() as chain, torch.no_grad():
        medians = []
        for size in map(int, sizes):
            round_trips(chain, size, float(seconds) / 4, fewest_calls=3)
            medians.append(
                statistics.median(round_trips(chain, size, float(seconds), FEWEST_CALLS))
            )
        hand_in(Path(result_file), medians)


if __name__ == "__main__":
    main(*sys.argv[1:])
