"""A user's own model with a `device_map`, beside the same model written as a spec's modules.

The model is an embedding and two transformer blocks on one worker, and two more and a head on
another, each on one thread. A row has 32 tokens. A training step takes 128 rows at a width of 256,
or for short calls 256 rows at a width of 64. It runs whole or in 8 micro-batches, and ends with an
SGD update; the contenders' losses must agree. For serving, one real server has both pipelines at a
width of 256, with batches of up to 16, and wrk posts one row a request.

Short calls are also timed with two parts that only wait, as parts on GPUs would.

The contenders take turns. A figure is the median round, and a ratio the median of the rounds' own.
"""

import argparse
import json
import math
import operator
import statistics
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
from peers.load import drive
from peers.two_parts import CLASSES, WORDS, Front, as_modules, as_own_model, as_stand_ins
from report import hardware, print_table, verdict
from training import hetero_steps, race

import hetero

sys.path.append(str(Path(__file__).parent.parent))  # for tests.server
from tests.server import Server

TOKENS, MICRO_BATCHES = 32, 8
WIDE, NARROW = 256, 64
WITHIN = 1.15


def ratio(these: list[float], those: list[float]) -> float:
    return statistics.median(map(operator.truediv, these, those))


def forward_ms(width: int, rows: int) -> float:
    """Of one part on one micro-batch, in plain PyTorch."""
    part, ids = Front(width), torch.randint(WORDS, (rows // MICRO_BATCHES, TOKENS))
    return statistics.median(timeit.repeat(partial(part, ids), number=1, repeat=15)) * 1e3


def train(width: int, rows: int, rounds: int) -> None:
    batch = {"ids": torch.randint(WORDS, (rows, TOKENS)), "label": torch.randint(CLASSES, (rows,))}
    with hetero.Pipeline(as_own_model(width)) as own, hetero.Pipeline(as_modules(width)) as listed:
        weights = own.state_dict()
        listed.load_state_dict({k.removeprefix("scores."): v for k, v in weights.items()})
        contenders = {
            "spec": partial(hetero_steps, listed, batch, MICRO_BATCHES),
            "whole": partial(hetero_steps, own, batch, 1),
            "own": partial(hetero_steps, own, batch, MICRO_BATCHES),
        }
        losses = []
        for contender in contenders.values():
            own.load_state_dict(weights)
            losses.append(contender(3)[1])
        if not all(math.isclose(loss, losses[0], rel_tol=1e-4) for loss in losses):
            raise SystemExit(f"the contenders do different work: their third losses are {losses}")
        seconds = race(contenders, rounds, steps=2)
    gain, cost = ratio(seconds["whole"], seconds["own"]), ratio(seconds["own"], seconds["spec"])
    ms = {name: f"{statistics.median(taken) * 1e3:.0f}" for name, taken in seconds.items()}
    print_table(
        [
            f"Width {width}; a part's forward takes {forward_ms(width, rows):.0f} ms",
            "ms a step",
            "Ratio",
            "Target",
            "",
        ],
        [
            (f"device_map, {MICRO_BATCHES} micro-batches", ms["own"], "", "", ""),
            ("device_map, 1", ms["whole"], f"{gain:.2f}× as long", "1.5×", verdict(gain >= 1.5)),
            (f"modules, {MICRO_BATCHES}", ms["spec"], *judged(cost)),
        ],
    )


def train_stand_ins(rounds: int) -> None:
    batch = {"x": torch.randn(64, CLASSES), "label": torch.randint(CLASSES, (64,))}
    with hetero.Pipeline(as_stand_ins()) as own:
        own.train_step(batch, MICRO_BATCHES)
        contenders = {str(n): partial(hetero_steps, own, batch, n) for n in (1, MICRO_BATCHES)}
        gain = ratio(*race(contenders, rounds, steps=2).values())
    row = "Stand-ins, 8 ms a call", f"{gain:.2f}×", "1.5×", verdict(gain >= 1.5)
    print_table(["Parts", f"One batch over {MICRO_BATCHES} micro-batches", "Target", ""], [row])


def serve(width: int, rounds: int, seconds: int) -> None:
    body = json.dumps({"inputs": {"ids": torch.randint(WORDS, (1, TOKENS)).tolist()}}).encode()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.json") for number in range(2)]
        for path, spec in zip(paths, (as_own_model(width), as_modules(width)), strict=True):
            path.write_text(json.dumps(spec))
        with Server(*paths, env={"PYTHONPATH": str(Path(__file__).parent)}) as server:

            def rate(name: str, connections: int) -> float:
                url = f"{server.url}/v1/pipelines/{name}/run"
                return drive(url, body, connections, seconds).requests_per_second

            rows = []
            for connections in (64, 1):
                turns = [
                    (rate("own", connections), rate("listed", connections))
                    for _ in range(rounds + 1)
                ]
                own, listed = map(list, zip(*turns[1:], strict=True))  # the first warms up
                rates = (f"{statistics.median(each):.0f}" for each in (own, listed))
                rows.append((connections, *rates, *judged(ratio(listed, own))))
    print_table(["Connections", "device_map, requests/s", "modules", "Ratio", "Target", ""], rows)


def judged(cost: float) -> tuple[str, str, str]:
    return f"device_map takes {cost:.2f}×", f"{WITHIN}×", verdict(cost <= WITHIN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="of training; serving has a third")
    parser.add_argument("--seconds", type=int, default=3, help="of a round of serving")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware("torch", "ray"))
    train(WIDE, 128, options.rounds)
    train(NARROW, 256, options.rounds)
    train_stand_ins(options.rounds)
    if options.seconds:
        serve(WIDE, max(options.rounds // 3, 1), options.seconds)


if __name__ == "__main__":
    main()
