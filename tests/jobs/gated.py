"""A job whose module notes each call, and waits at the rows that a file `gate` holds back."""

import json
import os
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from torch import nn

ROWS = 200


class Call(NamedTuple):
    worker: str
    network: str
    home: str
    first: float  # a whole number, unless a trial has altered the rows


class Gated(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def forward(self, x):
        folder = Path(self.folder)
        place = os.readlink("/proc/self/ns/net"), str(Path.home())
        with (folder / "calls").open("a") as file:
            file.write(json.dumps([os.getpid(), *place, float(x.min())]) + "\n")
        if is_held(folder, x):
            (folder / f"held-{uuid.uuid4().hex}").touch()
        while is_held(folder, x):
            time.sleep(0.05)
        return 2 * x


def is_held(folder, x):
    try:
        return x.max() >= int((folder / "gate").read_text() or 0)
    except FileNotFoundError:
        return False


def prepare(folder, **fields):
    """Gives the command's arguments, but for its output."""
    module = {"name": "y", "type": "tests.jobs.gated:Gated", "args": {"folder": str(folder)}}
    spec = {"inputs": {"x": {"shape": [-1, 1], "columns": ["x"]}}, "modules": [module]}
    (folder / "spec.json").write_text(json.dumps(spec | fields))
    pq.write_table(pa.table({"x": range(ROWS)}), folder / "data.parquet", row_group_size=20)
    data = ["--data", str(folder / "data.parquet")]
    return [str(folder / "spec.json"), *data, "--batch-size", "10", "--keep", "x"]


def calls(folder):
    return [Call(*json.loads(line)) for line in (folder / "calls").read_text().splitlines()]


def assert_whole(output):
    rows = [row for part in sorted(output.iterdir()) for row in pq.read_table(part).to_pylist()]
    assert rows == [{"x": x, "y": [2 * x]} for x in range(ROWS)]
