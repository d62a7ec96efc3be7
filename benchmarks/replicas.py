"""Training with replicas: beside DistributedDataParallel, as they multiply, and in bytes.

    python benchmarks/replicas.py [--only ddp sleep bytes] [--rounds 4] [--steps 8]

Method. ddp: an MLP of 14 million weights takes SGD steps on 256 rows. hetero has two replicas and
DistributedDataParallel two gloo ranks, each of one thread and with hetero's allocator settings.
They take turns for some rounds. The figure is the median step, and their losses must agree.
hetero has the model twice: as torch's layers in the spec, and as a user's class, whose weights it
compares between the replicas at each step, since such a `forward` may write to them.

sleep: a CPU stage feeds a stand-in for a GPU stage, which has 260,000 weights and sleeps by the
row, forward and backward. One replica and four take the same batch, in eight micro-batches.

bytes: all that the caller sends and receives in the median step, for models of one shape of batch.
That leaves out snapshots, for which the weights do pass through it.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch
from peers.process import COMMON_SETTINGS, WORKER_CPUS
from report import hardware, print_table, verdict
from torch import Tensor, distributed, nn

import hetero
from hetero.actors.cluster import connect
from hetero.transport.transport import CALLER_ADDRESS

ROWS, FEATURES, LEARNING_RATE = 256, 512, 0.01
WIDTH, DEPTH = 1760, 4
SLEEP_SECONDS_A_ROW = 0.001  # forward, and twice that backward
MOST_OF_DDP, LEAST_SPEED_UP, MOST_GROWTH = 1.1, 3.4, 1.1

Row = tuple[str, str, bool]


class Mlp(nn.Sequential):
    def __init__(self, width: int, depth: int) -> None:
        sizes = pairwise([FEATURES, *[width] * (depth + 1), FEATURES])
        layers = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())]
        super().__init__(*layers[:-1])


class Sleeper(nn.Linear):
    def __init__(self) -> None:
        super().__init__(FEATURES, FEATURES)

    def forward(self, x: Tensor) -> Tensor:
        seconds, result = len(x) * SLEEP_SECONDS_A_ROW, super().forward(x)
        time.sleep(seconds)
        if result.requires_grad:
            result.register_hook(lambda _: time.sleep(2 * seconds))
        return result


def spec_of(modules: list[dict[str, Any]], replicas: int) -> dict[str, Any]:
    """The last module lies on the worker that has the replicas."""
    *before, last = modules
    error = {"name": "error", "type": "MSELoss", "inputs": [last["name"], "y"]}
    return {
        "inputs": {"x": {"shape": [-1, FEATURES]}, "y": {"shape": [-1, FEATURES]}},
        "modules": [*before, last | {"worker": "copied"}, error | {"worker": "copied"}],
        "loss": "error",
        "optimizer": {"type": "SGD", "args": {"lr": LEARNING_RATE}},
        "workers": {"copied": {"replicas": replicas, "cpus": WORKER_CPUS}},
    }


def mlp_pipeline(width: int, depth: int, replicas: int) -> hetero.Pipeline:
    args = {"width": width, "depth": depth}
    model = {"name": "model", "type": "replicas:Mlp", "args": args, "inputs": ["x"]}
    return hetero.Pipeline(spec_of([model], replicas))


def layers_pipeline(weights: dict[str, Tensor]) -> hetero.Pipeline:
    """The same model as `mlp_pipeline`'s with these weights, a module for each layer."""
    modules: list[dict[str, Any]] = []
    for number, layer in enumerate(Mlp(WIDTH, DEPTH)):
        sizes = {key: size for key, size in vars(layer).items() if key.endswith("_features")}
        module = {"name": f"layer{number}", "type": type(layer).__name__, "args": sizes}
        modules.append(module | {"worker": "copied"})
    modules[0]["inputs"] = ["x"]
    pipeline = hetero.Pipeline(spec_of(modules, 2))
    pipeline.load_state_dict({k.replace("model.", "layer"): v for k, v in weights.items()})
    return pipeline


def batch() -> dict[str, Tensor]:
    x, y = torch.randn(2, ROWS, FEATURES, generator=torch.Generator().manual_seed(0))
    return {"x": x, "y": y}


def timed(step: Callable[[], float], steps: int) -> tuple[list[float], float]:
    """The seconds of each, and the last loss."""
    durations = []
    for _ in range(steps):
        began = time.perf_counter()
        loss = step()
        durations.append(time.perf_counter() - began)
    return durations, loss


def stepping(pipeline: hetero.Pipeline, micro_batches: int) -> Callable[[], float]:
    rows = batch()
    return lambda: pipeline.train_step(rows, micro_batches)["loss"]


def ddp_rank(rank: int, folder: str, orders: Connection) -> None:
    """Takes as many steps as it is told, until that is none."""
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    holder = nn.ModuleDict({"model": Mlp(WIDTH, DEPTH)})
    holder.load_state_dict(torch.load(f"{folder}/weights"))
    model = nn.parallel.DistributedDataParallel(holder["model"])
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    x, y = (values.chunk(2)[rank] for values in batch().values())

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    while steps := orders.recv():
        orders.send(timed(step, steps))
    distributed.destroy_process_group()


@contextlib.contextmanager
def ddp(weights: dict[str, Tensor]) -> Iterator[Callable[[int], tuple[list[float], float]]]:
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe() for _ in range(2)]

    def take(steps: int) -> tuple[list[float], float]:
        for ours, _ in pipes:
            ours.send(steps)
        (durations, one), (_, other) = (ours.recv() for ours, _ in pipes)
        return durations, (one + other) / 2

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        torch.save(weights, f"{folder}/weights")
        for rank, (ours, theirs) in enumerate(pipes):
            process = spawn.Process(target=ddp_rank, args=(rank, folder, theirs), daemon=True)
            process.start()
            theirs.close()
            stack.callback(process.join, 10)
            stack.callback(ours.send, 0)
        yield take


def compare_with_ddp(rounds: int, steps: int) -> Iterator[Row]:
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(mlp_pipeline(WIDTH, DEPTH, 2))
        layers = stack.enter_context(layers_pipeline(own.state_dict()))
        for pipeline in (own, layers):
            assert [replica.threads for replica in pipeline.plan.workers[0].replicas] == [1, 1]
        contenders = {
            "torch's layers": partial(timed, stepping(layers, 2)),
            "a user's class": partial(timed, stepping(own, 2)),
            "peer": stack.enter_context(ddp(own.state_dict())),
        }
        for take in contenders.values():
            take(3)
        for _ in range(rounds):
            losses = []
            for name, take in contenders.items():
                durations, loss = take(steps)
                seconds[name] += durations
                losses.append(loss)
            assert max(losses) - min(losses) < 1e-5 * loss, "the losses differ"
    peer = statistics.median(seconds.pop("peer"))
    for name, durations in seconds.items():
        ours = statistics.median(durations)
        yield (
            f"Two one-thread replicas of {name}: within {MOST_OF_DDP}× of DistributedDataParallel",
            f"{ours * 1000:.0f} ms against {peer * 1000:.0f} ms, {ours / peer:.2f}×",
            ours / peer <= MOST_OF_DDP,
        )


def multiply_sleepers(steps: int) -> Iterator[Row]:
    modules = [
        {"name": "prepared", "type": "Tanh", "inputs": ["x"]},
        {"name": "model", "type": "replicas:Sleeper"},
    ]
    seconds, losses = [], []
    for replicas in (1, 4):
        with hetero.Pipeline(spec_of(modules, replicas)) as pipeline:
            durations, loss = timed(stepping(pipeline, 8), 2 + steps)
        seconds.append(statistics.median(durations[2:]))
        losses.append(loss)
    assert abs(losses[0] - losses[1]) < 1e-5 * losses[0], "the losses differ"
    one, four = seconds
    yield (
        f"Four replicas of a stage that sleeps: {LEAST_SPEED_UP}× the rate of one",
        f"{four * 1000:.0f} ms against {one * 1000:.0f} ms, {one / four:.2f}×",
        one / four >= LEAST_SPEED_UP,
    )


def callers_bytes(pipeline: hetero.Pipeline) -> int:
    links = pipeline.statistics().links
    return sum(link.bytes for ends, link in links.items() if CALLER_ADDRESS in ends)


def count_bytes() -> Iterator[Row]:
    found = {}
    for width, depth in [(64, 0), (WIDTH, DEPTH)]:
        with mlp_pipeline(width, depth, 2) as pipeline:
            step, totals = stepping(pipeline, 2), []
            for _ in range(6):
                step()
                totals.append(callers_bytes(pipeline))
            weights = sum(weight.numel() for weight in pipeline.state_dict().values())
        found[weights] = statistics.median(after - before for before, after in pairwise(totals))
    small, large = found.values()
    rows = sum(values.nbytes for values in batch().values())
    yield (
        f"The caller's bytes in a step, {rows:,} of them the batch: alike for any model",
        ", ".join(f"{size:,} for {weights:,} weights" for weights, size in found.items()),
        large <= MOST_GROWTH * small,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=("ddp", "sleep", "bytes"))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    os.environ.update({k: v for k, v in COMMON_SETTINGS.items() if k != "PYTHONPATH"})
    torch.set_num_threads(1)
    parts = {
        "ddp": compare_with_ddp(arguments.rounds, arguments.steps),
        "sleep": multiply_sleepers(arguments.steps),
        "bytes": count_bytes(),
    }
    with connect():
        rows = [row for name in arguments.only or parts for row in parts[name]]
    print(hardware("torch", "ray"))
    print_table(["Target", "Measured", ""], ([*row, verdict(met)] for *row, met in rows))
    return 0 if all(met for *_, met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
