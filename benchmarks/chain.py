"""Round trips through three worker processes, each computing x + 1 on float32.

    python benchmarks/chain.py [--only hetero ray-actors ...] [--sizes 4KiB ...]

Method. The contenders take turns for --rounds, each in a fresh process with a time limit. Every
process, callers included, has one compute thread and hetero's allocator settings. At each size the
caller warms up, makes one call at a time without autograd for --seconds (7 calls at least), checks
every result against plain PyTorch outside the timed span, and reports the median. In
`hetero-misinformed`, Ray is told of four times the cores, and the workers choose their own threads.

`soak` runs hetero alone. Of every ten calls one fails in the last module, two keep activations and
are dropped, one runs backward and six run without autograd. Resident memory is read after each
tenth of the calls; it is flat if its peak in the second half exceeds that in the first by less than
one large tensor (4 MiB for the small calls). Then the workers' CPU time is read over an idle spell.
"""

import argparse
import statistics
import sys

from peers.process import result_of
from report import hardware, print_table, verdict

MIB = 1 << 20
SIZES = {"4KiB": 4 << 10, "1MiB": MIB, "64MiB": 64 * MIB}
TITLES = {
    "hetero": "hetero",
    "hetero-misinformed": "hetero, Ray told of 4× the cores",
    "hetero-ray-link": "hetero, Ray link",
    "ray-actors": "Ray actors",
    "compiled-graph": "Ray Compiled Graph",
    "torch-rpc": "torch RPC",
}
# (ours, theirs): how many times as fast ours must be, by size.
TARGETS = {
    ("hetero", "ray-actors"): {"4KiB": 7, "1MiB": 7, "64MiB": 5},
    ("hetero-misinformed", "ray-actors"): {"4KiB": 7, "1MiB": 7, "64MiB": 5},
    ("hetero", "compiled-graph"): dict.fromkeys(SIZES, 1),
    ("hetero", "torch-rpc"): dict.fromkeys(SIZES, 1),
    ("hetero-ray-link", "ray-actors"): dict.fromkeys(SIZES, 1),
}
IDLE_PERCENT_TARGET = 2
IDLE_SECONDS = 5


def compare(contenders: list[str], sizes: list[str], seconds: float, rounds: int) -> None:
    results: dict[str, list[list[float]]] = {contender: [] for contender in contenders}
    for contender in contenders * rounds:
        print(f"timing {TITLES[contender]}", file=sys.stderr)
        arguments = [contender, seconds, *(SIZES[size] for size in sizes)]
        limit = 120 + 5 * seconds
        results[contender].append(result_of("peers.time_chain", arguments, time_limit=limit))
    medians = {
        contender: dict(zip(sizes, map(statistics.median, zip(*each, strict=True)), strict=True))
        for contender, each in results.items()
    }

    def against_target(ours: str, theirs: str, size: str) -> str:
        ratio, target = medians[theirs][size] / medians[ours][size], TARGETS[ours, theirs][size]
        return f"{ratio:.2f}× (target {target}×, {verdict(ratio >= target)})"

    print_table(
        ["Median round trip, ms", *sizes],
        (
            [TITLES[contender], *(f"{by_size[size] * 1000:.2f}" for size in sizes)]
            for contender, by_size in medians.items()
        ),
    )
    ratios = [
        [
            f"{TITLES[ours]} against {TITLES[theirs]}",
            *(against_target(ours, theirs, size) for size in sizes),
        ]
        for ours, theirs in TARGETS
        if ours in medians and theirs in medians
    ]
    if ratios:
        print_table(["Times as fast", *sizes], ratios)


def soak(small_calls: int, large_calls: int) -> None:
    print("soaking hetero", file=sys.stderr)
    result = result_of("peers.soak_chain", [IDLE_SECONDS, small_calls, large_calls], time_limit=300)

    def growth(samples: list[int], allowance: int) -> str:
        half = len(samples) // 2
        early, late = max(samples[:half]), max(samples[half:])
        return f"{early / MIB:.0f} → {late / MIB:.0f} ({verdict(late - early < allowance)})"

    def idle(process: str) -> str:
        percent = result["idle"].get(process)
        return "" if percent is None else f"{percent}% ({verdict(percent < IDLE_PERCENT_TARGET)})"

    print_table(
        [
            "Process",
            f"Peak MiB by half, {small_calls:,} calls of 4 KiB",
            f"Peak MiB by half, {large_calls:,} calls of 64 MiB",
            f"Idle CPU (target under {IDLE_PERCENT_TARGET}%)",
        ],
        (
            [name, growth(small, 4 * MIB), growth(result["large"][name], 64 * MIB), idle(name)]
            for name, small in result["small"].items()
        ),
    )


def main() -> None:
    parts = [*TITLES, "soak"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--seconds", type=float, default=3, help="of timed calls at each size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small-calls", type=int, default=10_000, help="in the soak")
    parser.add_argument("--large-calls", type=int, default=200, help="in the soak")
    options = parser.parse_args()

    print(hardware("torch", "ray"))
    if contenders := [name for name in options.only if name != "soak"]:
        compare(contenders, options.sizes, options.seconds, options.rounds)
    if "soak" in options.only:
        soak(options.small_calls, options.large_calls)


if __name__ == "__main__":
    main()
