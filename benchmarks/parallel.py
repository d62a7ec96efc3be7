"""A job's rate with one pipeline and with four.

    python benchmarks/parallel.py [--rows 12800] [--pipelines 4]

Method. `hetero run` takes a Parquet file of 64 row groups through a CPU stage and a stand-in for a
GPU stage, which sleeps by the row: without --parallel, and with it. The stand-in notes when it
computes. The rate is taken from the moment that every pipeline has begun to the job's last batch,
so it includes the pauses between shares and the uneven end, but not the start of the processes.
The whole command's time is given beside it. Both outputs must be the same.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from report import hardware, print_table, verdict
from torch import Tensor, nn

SLEEP_SECONDS_A_ROW = 0.002
ROW_GROUPS, BATCH_SIZE = 64, 50
LEAST_EFFICIENCY = 3.4 / 4


class Sleeper(nn.Module):
    def __init__(self, log: str) -> None:
        super().__init__()
        self.log = log

    def forward(self, x: Tensor) -> Tensor:
        began = time.time()
        time.sleep(len(x) * SLEEP_SECONDS_A_ROW)
        with open(self.log, "a") as file:
            file.write(json.dumps([os.getpid(), began, time.time(), x.flatten().tolist()]) + "\n")
        return 2 * x


def run_job(folder: Path, name: str, flags: list[str]) -> tuple[float, float]:
    """Rows a second, and the command's seconds."""
    log = folder / f"{name}.log"
    sleeper = {"name": "y", "type": "parallel:Sleeper", "args": {"log": str(log)}, "device": "cuda"}
    spec = {
        "fallback": "cpu",
        "inputs": {"x": {"shape": [-1, 1], "columns": ["x"]}},
        "modules": [{"name": "before", "type": "ReLU"}, sleeper],
    }
    (folder / "spec.json").write_text(json.dumps(spec))
    command = [sys.executable, "-m", "hetero", "run", f"{folder}/spec.json", *flags]
    command += [f"--data={folder}/data.parquet", f"--output={folder}/{name}/"]
    began = time.perf_counter()
    here = Path(__file__).parent
    subprocess.run([*command, f"--batch-size={BATCH_SIZE}"], cwd=here, check=True)
    seconds = time.perf_counter() - began
    calls = [json.loads(line) for line in log.read_text().splitlines()]
    all_began = max({worker: start for worker, start, _, _ in reversed(calls)}.values())
    rows = {row for _, start, _, values in calls if start >= all_began for row in values}
    return len(rows) / (max(end for _, _, end, _ in calls) - all_began), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=12800)
    parser.add_argument("--pipelines", type=int, default=4)
    options = parser.parse_args()
    print(hardware("torch", "ray", "pyarrow"), flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder, table = Path(name), pa.table({"x": range(options.rows)})
        pq.write_table(table, folder / "data.parquet", row_group_size=options.rows // ROW_GROUPS)
        one = run_job(folder, "one", [])
        several = run_job(folder, "several", [f"--parallel={options.pipelines}"])
        if pq.read_table(folder / "one") != pq.read_table(folder / "several"):
            sys.exit("the outputs differ")
    rows = [(1, *one), (options.pipelines, *several)]
    print_table(
        ["Pipelines", "Rows a second", "The whole command, s"],
        [(count, f"{rate:,.0f}", f"{seconds:.1f}") for count, rate, seconds in rows],
    )
    ratio, least = several[0] / one[0], LEAST_EFFICIENCY * options.pipelines
    print(f"\n{ratio:.2f}× the rate of one; at least {least:.1f}×: {verdict(ratio >= least)}")
    sys.exit(ratio < least)


if __name__ == "__main__":
    main()
