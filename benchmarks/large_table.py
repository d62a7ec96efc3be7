"""A 2 GB embedding table lives in its actor, and the caller's memory hardly grows.

The table is built, trained a step, saved as a checkpoint, trained again and loaded; its output must
then be what it was at the save. Growth is this process's peak resident memory, by the kernel,
less what it held after its imports. So it includes Ray's client and every shared buffer. It needs
the table's size in memory, and twice that in the temporary folder.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from report import hardware, print_table, verdict

from hetero import Pipeline

Result = TypeVar("Result")

WIDTH = 64
MOST_GROWTH_MB = 200


def spec_of(rows: int) -> dict[str, Any]:
    table = {"num_embeddings": rows, "embedding_dim": WIDTH, "sparse": True}
    head = {"in_features": WIDTH, "out_features": 1}
    return {
        "name": "large-table",
        "fallback": "cpu",
        "inputs": {"ids": {"dtype": "int64", "shape": [-1]}, "y": {"shape": [-1, 1]}},
        "modules": [
            {"name": "table", "type": "Embedding", "args": table, "inputs": ["ids"]},
            {"name": "head", "type": "Linear", "args": head, "device": "cuda"},
            {"name": "error", "type": "MSELoss", "inputs": ["head", "y"]},
        ],
        "outputs": ["table"],
        "loss": {"error": 1.0},
        "optimizer": {"type": "SGD", "args": {"lr": 0.1}},
    }


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    rows = round(parser.parse_args().gigabytes * 1e9 / (WIDTH * 4))
    torch.manual_seed(0)
    batch = {"ids": torch.randint(rows, (1024,)), "y": torch.randn(1024, 1)}
    baseline = megabytes("VmRSS")
    table = []

    def measured(what: str, action: Callable[[], Result]) -> Result:
        started = time.perf_counter()
        result = action()
        seconds, growth = time.perf_counter() - started, megabytes("VmHWM") - baseline
        met = verdict(growth < MOST_GROWTH_MB)
        table.append((what, f"{seconds:.2f}", f"{growth:.0f}", f"under {MOST_GROWTH_MB}", met))
        return result

    with (
        tempfile.TemporaryDirectory() as folder,
        measured("start Ray and build", lambda: Pipeline(spec_of(rows))) as pipeline,
    ):

        def look_up() -> torch.Tensor:
            return pipeline.submit({"ids": batch["ids"]}).result()["table"]

        measured("train a step", lambda: pipeline.train_step(batch))
        measured("save", lambda: pipeline.save_checkpoint(folder))
        size, saved = Path(folder, "weights.safetensors").stat().st_size, look_up()
        measured("train another step", lambda: pipeline.train_step(batch))
        trained = look_up()
        measured("load", lambda: pipeline.load_checkpoint(folder))
        if torch.equal(trained, saved) or not torch.equal(look_up(), saved):
            raise SystemExit("the table did not change in training and come back in loading")
    print(f"{hardware('torch', 'ray')}\nThe weights file has {size / 1e9:.2f} GB.")
    print_table(["", "Seconds", "Caller's peak growth so far, MB", "Target", ""], table)


if __name__ == "__main__":
    main()
