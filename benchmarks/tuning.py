"""`hetero tune` against a grid search, and the chooser of devices against brute force.

    python benchmarks/tuning.py [--only chooser digits clicks ...] [--seconds 0.6]

Method. Each pipeline is tuned by the command, in a process of its own and with its default limit,
and its time is that process's. The grid is every listed batch size for each listed setting of the
workers, each measured for `--seconds` through `Pipeline.map`. A batch size that changes the answers
is not on the grid, nor a second replica of a `cuda` worker. The best of many measurements is a
lucky one, so the grid's best and the tuned spec are then measured anew, and these two are compared.

digits, clicks, recommender and embed are the examples. dense is four wide layers on the CPU. fetch
waits 2 ms a row, as for a service, before a stand-in for a GPU that waits 3 ms and 0.4 ms a row.

The chooser gets random graphs of 2 to 12 modules, for up to three GPUs, and a chain of 1,000.

All of it takes about 13 minutes on two cores.
"""

import argparse
import csv
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from peers.texts import paragraphs
from report import hardware, print_table, verdict

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import hetero  # noqa: E402
from hetero.actors.cluster import connect  # noqa: E402
from hetero.data import TableOptions  # noqa: E402
from hetero.errors import PlacementError  # noqa: E402
from hetero.scheduler.choosing import choose  # noqa: E402
from hetero.scheduler.costs import cost  # noqa: E402
from hetero.spec import PipelineSpec, load_spec  # noqa: E402
from hetero.tuning.sample import Sample  # noqa: E402
from tests.scheduler.random_problems import best_cost, random_problem  # noqa: E402

ONE_THREAD = {"cpus": 0.05}
BOTH_WAYS = [{}, {"cpu": {"replicas": 2}}, {"cpu": ONE_THREAD, "cuda": ONE_THREAD}]
SLEEP = "tests.tuning.modules:Sleep"


class Case(NamedTuple):
    spec: Path
    data: Path
    rows: int  # of one pass
    sizes: list[int]
    workers: list[dict[str, Any]]
    has_header: bool = True


def make_case(name: str, folder: Path) -> Case:
    example, data = ROOT / f"examples/{name}.yaml", folder / f"{name}.csv"
    if name == "digits":
        return Case(example, ROOT / "examples/digits.csv", 1024, [32], BOTH_WAYS)
    if name in ("clicks", "recommender"):
        maker = ROOT / f"examples/make_{'clicks' if name == 'clicks' else 'ratings'}.py"
        data = data.with_suffix(".tsv") if name == "clicks" else data
        subprocess.run([sys.executable, maker, data, "--rows", "8192"], check=True)
        return Case(example, data, 8192, [64, 256, 1024, 4096], BOTH_WAYS, name != "clicks")
    if name == "embed":
        with data.open("w", newline="") as file:
            csv.writer(file).writerows([["text"], *([text] for text in paragraphs()[:1000])])
        return Case(example, data, 64, [1, 4, 8, 16, 32], BOTH_WAYS[::2])
    chance = random.Random(0)
    data.write_text(
        "\n".join(",".join(f"{chance.random():.3f}" for _ in range(64)) for _ in range(2048))
    )
    if name == "dense":
        layers = [{"in_features": size, "out_features": 1024} for size in (64, 1024, 1024, 1024)]
        modules = [
            each for args in layers for each in ({"type": "Linear", "args": args}, {"type": "GELU"})
        ]
        workers = [{}, {"cpu": ONE_THREAD}, {"cpu": {"replicas": 2}}, {"cpu": {"replicas": 3}}]
        rows, sizes = 2048, [32, 128, 512, 2048]
    else:
        modules = [
            {"type": SLEEP, "args": {"each_row": 0.002}},
            {"type": SLEEP, "args": {"each_call": 0.003, "each_row": 0.0004}, "device": "cuda"},
        ]
        workers = [{"cpu": {"replicas": count}} for count in (2, 4, 6, 8)]
        rows, sizes = 128, [8, 32, 128]
    fields = {
        "name": name,
        "fallback": "cpu",
        "inputs": {"x": {"shape": [-1, 64]}},
        "modules": [{"name": f"m{number}", **each} for number, each in enumerate(modules)],
    }
    (spec := folder / f"{name}.yaml").write_text(yaml.safe_dump(fields))
    return Case(spec, data, rows, sizes, workers, has_header=False)


def rates_of(spec: PipelineSpec, case: Case, sizes: list[int], seconds: float) -> list[float]:
    """Over whole passes in the middle of a stream, so that its start and its end do not count."""
    sample = Sample(spec, spec.outputs, case.data, TableOptions(header=case.has_header))
    rates = []
    with hetero.Pipeline(spec) as pipeline:
        replicas = max(len(worker.replicas) for worker in pipeline.plan.workers)
        deque(pipeline.map(sample.batches(sizes[0], sizes[0]) * replicas), maxlen=0)
        for size in sizes:
            batches = sample.batches(size, max(case.rows, size))
            results = pipeline.map(itertools.cycle(batches))
            deque(itertools.islice(results, replicas), maxlen=0)
            started, count = time.perf_counter(), 0
            while time.perf_counter() < started + seconds:
                turn = (
                    math.lcm(len(batches), replicas)
                    if len(batches) < 4 * replicas
                    else len(batches)
                )
                count += sum(1 for _ in itertools.islice(results, turn))
            rates.append(
                count / len(batches) * max(case.rows, size) / (time.perf_counter() - started)
            )
            results.close()
            pipeline.submit(sample.batches(1, 1)[0]).result()  # what was under way has then ended
    return rates


def in_words(spec: PipelineSpec, size: int) -> str:
    workers = [
        f"{name} ×{each.replicas}" + (" (one thread)" if each.cpus and each.cpus <= 1 else "")
        for name, each in spec.workers.items()
    ]
    return ", ".join([f"batch {size}", *workers])


def tune_and_search(name: str, folder: Path, seconds: float) -> list[Any]:
    case, output = make_case(name, folder), folder / "tuned.yaml"
    command = [sys.executable, "-m", "hetero", "tune", case.spec, "--data", case.data]
    command += ["--output", output, "--header" if case.has_header else "--no-header"]
    started = time.monotonic()
    said = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=ROOT).stdout)
    taken, tuned = time.monotonic() - started, load_spec(output)
    tuned_size = tuned.batching.max_size if tuned.batching else 32
    grid = []
    for workers in case.workers:
        spec = load_spec(case.spec, workers=workers)
        found = rates_of(spec, case, case.sizes, seconds)
        grid += [(rate, spec, size) for rate, size in zip(found, case.sizes, strict=True)]
    _, best, best_size = max(grid, key=lambda each: each[0])
    if best.workers == tuned.workers:
        both = rates_of(tuned, case, [best_size, tuned_size] * 3, seconds)
        of_best, of_tuned = statistics.median(both[::2]), statistics.median(both[1::2])
    else:
        of_best = statistics.median(rates_of(best, case, [best_size] * 3, seconds))
        of_tuned = statistics.median(rates_of(tuned, case, [tuned_size] * 3, seconds))
    share, error = of_tuned / of_best, said["predicted"] / said["measured"] - 1
    return [
        name,
        *(f"{said[key]:,.0f}" for key in ("before", "predicted", "measured")),
        f"{error:+.0%}, {verdict(abs(error) <= 0.2)}",
        f"{in_words(tuned, tuned_size)}: {of_tuned:,.0f}",
        f"{in_words(best, best_size)}: {of_best:,.0f}",
        f"{share:.0%}, {verdict(share >= 0.9)}",
        f"{taken:.0f} s, {verdict(taken < 120)}",
    ]


def time_chooser(graphs: int) -> None:
    ratios = []
    for seed in range(graphs):
        size = 2 + seed % 11
        problem = random_problem(seed, size, most_gpus=3 if size <= 10 else 2)
        try:
            chosen = {choice.module: choice.device for choice in choose(problem)}
        except PlacementError:
            ratios.append(1.0 if best_cost(problem) == math.inf else math.inf)
        else:
            devices = {unit.name: unit.pinned or chosen[unit.name] for unit in problem.units}
            ratios.append(cost(problem, devices) / best_cost(problem))
    layer = {"type": "Linear", "args": {"in_features": 256, "out_features": 256}}
    spec = {
        "fallback": "cpu",
        "inputs": {"x": {"shape": [-1, 256]}},
        "max_memory": {"cuda": "40MiB", "cuda:1": "40MiB"},
        "modules": [
            {"name": f"m{n}", "device": "auto", **({"type": "ReLU"} if n % 2 else layer)}
            for n in range(1000)
        ],
    }
    large = random_problem(1, 1000, most_gpus=8)
    choosing = statistics.median(timeit.repeat(lambda: choose(large), number=1, repeat=5))
    planning = statistics.median(timeit.repeat(lambda: hetero.plan(spec), number=1, repeat=5))
    worst = max(ratios) - 1
    print_table(
        ["Chooser", "Measured", "Target"],
        [
            [
                f"Worst excess over the best cost, of {graphs} graphs",
                f"{worst:.1%}",
                verdict(worst <= 0.05),
            ],
            [
                "Choosing for a random graph of 1,000 modules",
                f"{choosing:.2f} s",
                verdict(choosing < 1),
            ],
            ["`hetero.plan` of 1,000 `auto` modules", f"{planning:.2f} s", verdict(planning < 1)],
        ],
    )


def main() -> None:
    names = ["digits", "clicks", "recommender", "embed", "dense", "fetch"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--only", nargs="+", choices=["chooser", *names], default=["chooser", *names]
    )
    parser.add_argument("--seconds", type=float, default=0.6, help="of each measurement")
    options = parser.parse_args()
    print(hardware("torch", "ray"))
    if "chooser" in options.only:
        time_chooser(330)
    if chosen := [name for name in names if name in options.only]:
        header = ["Pipeline", "Before", "Predicted", "Measured", "Prediction's error"]
        header += ["Tuned, anew", "Grid's best, anew", "Share of the best", "Tuning"]
        with tempfile.TemporaryDirectory() as folder, connect():
            print_table(header, (tune_and_search(e, Path(folder), options.seconds) for e in chosen))


if __name__ == "__main__":
    main()
