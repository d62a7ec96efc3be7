"""A training step over two stages: with 8 micro-batches, with 1, and by torch's own pipelining.

Each stage is a user's own class of 8 Linear(128, 128) layers with Tanh, on one thread in a process
of its own. The rows of a micro-batch are chosen so that a stage takes about 20 ms for its forward
plus backward, and a batch is 8 times that, however it is cut. A step ends with an SGD update, and
gives the loss.

The peer is torch.distributed.pipelining over gloo on loopback, in 1F1B and in GPipe order, with
the same weights, batch, optimizer and allocator setting. Its ranks hold the batch already and take
their steps back to back; hetero's time includes sending the batch, journalling it and checking the
gradients. The contenders take turns, in a rotating order, at rounds of a few steps; a time is the
median round, and a ratio the median of the rounds' own, since the machine's speed drifts; beside
it stands its 95% confidence interval. Their losses after three steps must agree.
"""

import argparse
import contextlib
import math
import operator
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peers.torch_pipelining import LEARNING_RATE, SCHEDULES, torch_pipelining
from report import hardware, print_table, verdict
from torch import Tensor, nn

import hetero

WIDTH = 128
LAYERS = 8
MICRO_BATCHES = 8
WORKERS = ("front", "back")
OURS, OURS_WHOLE = f"hetero, {MICRO_BATCHES} micro-batches", "hetero, 1 micro-batch"

Contender = Callable[[int], tuple[float, float]]
"""Takes so many steps, and gives their seconds and the last loss."""


class Stack(nn.Sequential):
    """A stage, as a user's own class."""

    def __init__(self) -> None:
        super().__init__(
            *(part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
        )


def spec_of() -> dict[str, Any]:
    modules: list[dict[str, Any]] = [
        {"name": worker, "type": f"{__name__}:Stack", "worker": worker, "device": "cpu"}
        for worker in WORKERS
    ]
    modules[0]["inputs"] = ["x"]
    modules.append({"name": "error", "type": "MSELoss", "inputs": [modules[-1]["name"], "y"]})
    return {
        "name": "two-stages",
        "inputs": {"x": {"shape": [-1, WIDTH]}, "y": {"shape": [-1, WIDTH]}},
        "modules": modules,
        "workers": {worker: {"cpus": 1} for worker in WORKERS},
        "loss": {"error": 1.0},
        "optimizer": {"type": "SGD", "args": {"lr": LEARNING_RATE}},
    }


def stage_seconds(rows: int) -> float:
    stage, x = Stack(), torch.randn(rows, WIDTH, requires_grad=True)
    times = []
    for _ in range(15):
        started = time.thread_time()
        stage(x).sum().backward()
        times.append(time.thread_time() - started)
    return statistics.median(times)


def rows_that_take(seconds: float) -> int:
    rows = 128
    for _ in range(3):
        rows = max(8, round(rows * seconds / stage_seconds(rows) / 8) * 8)
    return rows


def hetero_steps(
    pipeline: hetero.Pipeline, batch: dict[str, Tensor], micro_batches: int, steps: int
) -> tuple[float, float]:
    started = time.perf_counter()
    losses = [pipeline.train_step(batch, micro_batches)["loss"] for _ in range(steps)]
    return time.perf_counter() - started, losses[-1]


def race(contenders: dict[str, Contender], rounds: int, steps: int) -> dict[str, list[float]]:
    """The seconds of a step, in each round."""
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(contenders[name](steps)[0] / steps)
    return times


def bounds_of_median(ordered: list[float]) -> tuple[float, float]:
    """Its 95% confidence interval, by ranks."""
    beyond = max(0, int(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[beyond], ordered[-1 - beyond]


def report(seconds: dict[str, list[float]], most_held: int) -> None:
    rows = []
    for name, taken in seconds.items():
        ratios = sorted(map(operator.truediv, taken, seconds[OURS]))
        ratio, (low, high) = statistics.median(ratios), bounds_of_median(ratios)
        target = 1.4 if name == OURS_WHOLE else 0.95
        judged = (f"{ratio:.3f}× ({low:.3f} to {high:.3f})", f"{target}×", verdict(ratio >= target))
        median = f"{statistics.median(taken) * 1e3:.1f}"
        rows.append((name, median, *(("", "", "") if name == OURS else judged)))
    print_table(["Contender", "ms a step", "hetero's speed-up", "Target", ""], rows)
    print(
        f"\nThe most micro-batches that a stage held: {most_held}, with {len(WORKERS)} stages "
        f"({verdict(most_held <= len(WORKERS))})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--steps", type=int, default=3, help="in a round")
    parser.add_argument("--stage-ms", type=float, default=20.0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = rows_that_take(options.stage_ms / 1e3)
    print(hardware("torch", "ray"))
    print(f"A micro-batch has {rows} rows, and takes a stage {stage_seconds(rows) * 1e3:.1f} ms.")
    stages = [Stack() for _ in WORKERS]
    batch = {name: torch.randn(rows * MICRO_BATCHES, WIDTH) for name in "xy"}
    weights = {
        f"{worker}.{name}": weight
        for worker, stage in zip(WORKERS, stages, strict=True)
        for name, weight in stage.state_dict().items()
    }
    with contextlib.ExitStack() as stack:
        pipeline = stack.enter_context(hetero.Pipeline(spec_of()))
        peer = stack.enter_context(torch_pipelining(stages, batch, MICRO_BATCHES))
        contenders: dict[str, Contender] = {
            OURS: partial(hetero_steps, pipeline, batch, MICRO_BATCHES),
            OURS_WHOLE: partial(hetero_steps, pipeline, batch, 1),
            **{f"torch.distributed.pipelining, {name}": partial(peer, name) for name in SCHEDULES},
        }
        losses = {}
        for name, contender in contenders.items():
            pipeline.load_state_dict(weights)
            _, losses[name] = contender(3)
        if not all(math.isclose(loss, losses[OURS], rel_tol=1e-5) for loss in losses.values()):
            raise SystemExit(f"the contenders do different work: their third losses are {losses}")
        seconds = race(contenders, options.rounds, options.steps)
        report(seconds, max(stage.most_held for stage in pipeline.statistics().stages.values()))


if __name__ == "__main__":
    main()
