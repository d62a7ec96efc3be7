"""A generated token with the model's blocks on a worker, beside plain torch in one process.

    python benchmarks/generation.py [--models smollm2 ...] [--rounds 5] [--device cuda]

Method. `generate()` makes 24 tokens greedily after a prompt of 16 or 1,000, in float32 and on all
the cores. The split model and the plain one take turns in one process, and must give the same
tokens. A token's time runs from one call of a logits processor to the next, so it leaves out the
prompt. A figure is the median of the rounds, a ratio the median of the rounds' own ratios. T5's
prompt goes to its encoder, which moves too, so its blocks read a cache of that length as well.
SmolLM2's loop only chains its blocks, so a token is one call for each worker. T5's does more, so
each of its blocks is a call.

With --device cuda the plain model is on the card, and so are the split one's blocks; the rest of
that stays on the CPU.
"""

import argparse
import statistics

from peers.process import ALL_CORES, result_of
from peers.time_tokens import LENGTHS, MODELS
from report import hardware, print_table, verdict

MOST_RATIO = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", help="of the worker")
    options = parser.parse_args()

    print(hardware("torch", "transformers"))
    rows = []
    for name in options.models:
        arguments = [name, options.rounds, options.device]
        result = result_of("peers.time_tokens", arguments, time_limit=1800, settings=ALL_CORES)
        for length, (plain, split) in zip(LENGTHS, result, strict=True):
            ratio = statistics.median(map(float.__truediv__, split, plain))
            times = (f"{statistics.median(each) * 1000:.1f}" for each in (plain, split))
            judged = f"{ratio:.2f}× (at most {MOST_RATIO}×, {verdict(ratio <= MOST_RATIO)})"
            rows.append([MODELS[name].title, f"{length:,}", *times, judged])
    print_table(["Model", "Prompt", "Plain, ms a token", "Split", "Ratio"], rows)


if __name__ == "__main__":
    main()
