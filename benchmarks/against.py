"""What a change costs: this tree's serving and training beside those of a git revision.

    python benchmarks/against.py REVISION [--rounds 7] [--seconds 2]

Method. Each tree serves the MLP of serving.py, whose three stages are a class of the user's own,
with a loss added. The model is so small that the time is hetero's. wrk posts one row to `run`, or
32 rows to `train`. The two servers take turns, each suspended during the other's, and a ratio is
the median of the rounds' own.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
from peers.load import drive
from peers.mlp import WIDTHS, write_spec
from peers.process import COMMON_SETTINGS, contender_process, free_port, suspended, wait_until
from report import hardware, print_table

ROOT = Path(__file__).resolve().parents[1]
# The route, the connections, and the rows of a request.
LOADS = {
    "Serving 32 connections": ("run", 32, 1),
    "Serving one connection": ("run", 1, 1),
    "Training": ("train", 1, 32),
}


def trainable_spec(folder: Path) -> Path:
    path = write_spec(folder)
    spec = json.loads(path.read_text())
    spec["modules"].append({"name": "cost", "type": "L1Cost", "worker": "logits"})
    spec |= {"outputs": ["logits"], "loss": "cost", "optimizer": {"type": "Adam"}}
    path.write_text(json.dumps(spec))
    return path


def serve(stack: ExitStack, tree: Path, spec: Path) -> tuple[str, psutil.Process]:
    port = free_port()
    settings = {"PYTHONPATH": f"{tree}{os.pathsep}{COMMON_SETTINGS['PYTHONPATH']}"}
    arguments = ["serve", spec, "--port", port]
    server = stack.enter_context(
        contender_process("hetero", arguments, time_limit=3600, settings=settings)
    )

    def is_ready() -> bool:
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/readyz"):
            return True
        return False

    wait_until(is_ready, server)
    return f"http://127.0.0.1:{port}/v1/pipelines/mlp", psutil.Process(server.pid)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("revision")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()

    print(hardware("torch", "ray"))
    rates = defaultdict[tuple[str, int], list[float]](list)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", options.revision, "hetero"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        spec = trainable_spec(Path(folder))
        servers = [serve(stack, tree, spec) for tree in (ROOT, Path(folder))]
        for title, (route, connections, rows) in LOADS.items():
            body = json.dumps({"inputs": {"x": [[0.5] * WIDTHS[0]] * rows}}).encode()
            for address, _ in servers:  # the first step imports much of torch
                headers = {"Content-Type": "application/json"}
                urlopen(Request(f"{address}/{route}", body, headers)).close()
            for turn in range(2 * options.rounds + 2):
                with suspended(servers[1 - turn % 2][1]):
                    time.sleep(0.2)
                    url = f"{servers[turn % 2][0]}/{route}"
                    load = drive(url, body, connections, options.seconds)
                rates[title, turn % 2].append(load.requests_per_second)
    lines = []
    for title in LOADS:
        ours, theirs = rates[title, 0][1:], rates[title, 1][1:]  # the first is a warm-up
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        medians = (f"{statistics.median(each):,.0f}" for each in (ours, theirs))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        lines.append([title, *medians, f"{statistics.median(ratios):.2f}×", spread])
    print_table(["Requests a second", "This tree", options.revision, "Ratio", "Rounds"], lines)


if __name__ == "__main__":
    main()
