"""How planning and reading grow when their input grows tenfold.

Method: each job runs ten times at its usual size and then once at ten times that, so that both are
timed over a like span, and the least CPU time of each over the rounds is kept. Inputs are made
before the clock starts, and the garbage collector stays on. The planned spec is a chain with skip
connections, over workers that alternate between the CPU and a GPU of their own, ten modules and one
simulated node to a worker. Nothing starts Ray.

    python benchmarks/scaling.py [--scale 1] [--repeats 5]
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import yaml
from report import hardware, print_table, verdict

from hetero.api.codecs.json_bodies import decode_body
from hetero.api.codecs.json_tensors import tensor_from_json
from hetero.data import read_data
from hetero.modules import Blueprint
from hetero.scheduler import schedule
from hetero.scheduler.plan import Node, Resources
from hetero.spec import load_spec, parse_spec

TARGET = 15
MODULES_PER_WORKER = 10
DIGITS = Path(__file__).parents[1] / "examples" / "digits.yaml"

Job = Callable[[], object]


def long_spec(count: int) -> dict[str, Any]:
    modules = []
    for index in range(count):
        worker = index // MODULES_PER_WORKER
        module: dict[str, Any] = {"type": "Linear", "args": {"in_features": 8, "out_features": 8}}
        if index % 5 == 4 and index > 15:
            module = {"type": "Add", "inputs": [f"m{index - 1}", f"m{index - 15}"]}
        device = f"cuda:{worker // 2}" if worker % 2 else "cpu"
        modules.append({"name": f"m{index}", "device": device, "worker": f"w{worker}", **module})
    workers = {module["worker"]: {"cpus": 4} for module in modules}
    return {"inputs": {"x": {"shape": [-1, 8]}}, "modules": modules, "workers": workers}


def planning(modules: int) -> Job:
    spec = load_spec(long_spec(modules))
    count = max(modules // MODULES_PER_WORKER, 1)
    nodes = [Node(f"n{index}", 8, index % 2, 8, index % 2) for index in range(count)]
    return lambda: schedule(spec, Resources(tuple(nodes), caller_node="n0"))


def validating(modules: int) -> Job:
    text = yaml.safe_dump(long_spec(modules)).encode()
    return lambda: parse_spec(text)


def checking(modules: int) -> Job:
    spec = load_spec(long_spec(modules))
    return lambda: Blueprint(spec).check()


def pixels(rows: int) -> list[list[float]]:
    generator = random.Random(0)
    return [[round(generator.uniform(0, 16), 4) for _ in range(64)] for _ in range(rows)]


def reading_csv(folder: Path, delimiter: str, decimal_mark: str) -> Callable[[int], Job]:
    def prepare(rows: int) -> Job:
        table = [[f"p{index}" for index in range(64)], *pixels(rows)]
        text = "\n".join(delimiter.join(map(str, row)) for row in table)
        path = folder / f"{rows}.csv"
        path.write_text(text.replace(".", decimal_mark))
        spec = load_spec(DIGITS)
        return lambda: read_data(path, spec, ["pixels"])

    return prepare


def decoding_json(rows: int) -> Job:
    body = json.dumps({"inputs": {"pixels": pixels(rows)}}).encode()
    decoder = msgspec.json.Decoder(dict[str, dict[str, msgspec.Raw]])
    declared = load_spec(DIGITS).inputs["pixels"]
    return lambda: tensor_from_json(
        "pixels", declared, decode_body(body, decoder)["inputs"]["pixels"], max_depth=32
    )


def cpu_seconds(job: Job, times: int) -> float:
    """Of one run."""
    gc.collect()
    start = time.thread_time()
    for _ in range(times):
        job()
    return (time.thread_time() - start) / times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(hardware("torch", "pydantic"))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, unit, usual, prepare in [
            ("Planning, a node to ten modules", "modules", 1000, planning),
            ("Parsing and validating YAML", "modules", 1000, validating),
            ("Checking on the meta device", "modules", 1000, checking),
            ("Reading CSV", "rows of 64", 2000, reading_csv(Path(folder), ",", ".")),
            (
                "Reading CSV, decimal commas",
                "rows of 64",
                2000,
                reading_csv(Path(folder), ";", ","),
            ),
            ("Decoding a JSON request", "rows of 64", 2000, decoding_json),
        ]:
            size = round(usual * arguments.scale)
            jobs = prepare(size), prepare(10 * size)
            times = [[*map(cpu_seconds, jobs, (10, 1))] for _ in range(arguments.repeats)]
            small, large = map(min, zip(*times, strict=True))
            growth = large / small
            milliseconds = (f"{seconds * 1000:,.1f}" for seconds in (small, large))
            rows.append(
                [
                    name,
                    f"{size:,} {unit}",
                    *milliseconds,
                    f"{growth:.1f}×",
                    verdict(growth < TARGET),
                ]
            )
    print_table(["Job", "Size", "ms", "ms at 10×", "Growth", f"Under {TARGET}×"], rows)


if __name__ == "__main__":
    main()
