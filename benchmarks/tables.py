"""Training a recommender with large tables: hetero beside plain torch and FBGEMM.

    python benchmarks/tables.py [--rounds 3] [--steps 500] [--only speed fbgemm size]

Method. Eight sparse tables of 1,000,000 × 32 and 13 counts feed a 269→256→1 MLP. Batches have 4,096
rows, whose ids follow a power law with exponent 1.1, and every weight is trained by Adagrad. hetero
has the tables on one worker and the MLP on another, with recovery on. Each contender runs in a
fresh process, on all the cores and with hetero's allocator settings, and they take turns. A time is
the mean of the steps after the first five, and a ratio the median of the rounds' own. The last
losses must agree.

fbgemm: the tables alone, from the lookup to the update, given a gradient. It needs
`pip install --no-deps fbgemm-gpu-cpu`, in the version that suits torch.

size: the same steps with tables ten times as large as --small-rows, which takes 21 kB of memory for
each of those rows.
"""

import argparse
import math
import statistics
from typing import NamedTuple

from peers.process import ALL_CORES, result_of
from report import hardware, print_table, verdict

ROWS, WARM_UP = 1_000_000, 5


class Timing(NamedTuple):
    mean: float  # milliseconds a step
    longest: float  # as a multiple of the median
    loss: float
    memory: dict[str, int]


def timed(contender: str, rows: int, steps: int) -> Timing:
    arguments = [contender, rows, WARM_UP + steps]
    seconds, loss, memory = result_of(
        "peers.time_tables", arguments, time_limit=1200, settings=ALL_CORES
    )
    seconds = seconds[WARM_UP:]
    longest = max(seconds) / statistics.median(seconds)
    return Timing(1000 * statistics.mean(seconds), longest, loss, memory)


def compared(pairs: list[tuple[Timing, Timing]]) -> tuple[list[str], float]:
    """Both sides' times, and the second's over the first's."""
    times = [
        f"{statistics.median(each.mean for each in side):.1f}" for side in zip(*pairs, strict=True)
    ]
    return times, statistics.median(second.mean / first.mean for first, second in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ["speed", "fbgemm", "size"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--small-rows", type=int, default=ROWS // 2)
    options = parser.parse_args()
    steps, rounds, rows, ours = options.steps, range(options.rounds), [], []

    print(hardware("torch", "ray"))
    if "speed" in options.only:
        pairs = [(timed("hetero", ROWS, steps), timed("plain", ROWS, steps)) for _ in rounds]
        assert all(math.isclose(a.loss, b.loss, rel_tol=0.02) for a, b in pairs), pairs
        ours += [own for own, _ in pairs]
        times, ratio = compared(pairs)
        rows.append(
            ["hetero; plain torch", *times, f"{ratio:.2f}×", "≥ 1.15", verdict(ratio >= 1.15)]
        )
    if "fbgemm" in options.only:
        names = "fbgemm-tables", "hetero-tables"
        times, ratio = compared([tuple(timed(e, ROWS, steps) for e in names) for _ in rounds])
        rows.append(["Tables: FBGEMM; hetero", *times, f"{ratio:.2f}×", "≤ 2", verdict(ratio <= 2)])
    if "size" in options.only:
        sizes = options.small_rows, 10 * options.small_rows
        small, large = (timed("hetero", each, steps) for each in sizes)
        ours += [small, large]
        times, ratio = compared([(small, large)])
        title = "hetero: {:,} rows; {:,}".format(*sizes)
        rows.append([title, *times, f"{ratio:.2f}×", "< 1.5", verdict(ratio < 1.5)])
    print_table(["", "First, ms a step", "Second", "Ratio", "Target", ""], rows)
    if ours:
        longest = max(each.longest for each in ours)
        rows = [["Longest step over the median", f"{longest:.1f}×", "≤ 10", verdict(longest <= 10)]]
        for name in ours[0].memory:
            size = max(each.memory[name] for each in ours) / 1e6
            title = f"Peak MB beyond tables and state: {name}"
            rows.append([title, f"{size:.0f}", "≤ 500", verdict(size <= 500)])
        print_table(["In any of hetero's runs", "", "Target", ""], rows)


if __name__ == "__main__":
    main()
