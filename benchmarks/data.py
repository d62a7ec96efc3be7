"""Reading a click log: hetero's jobs and training beside a plain loop, Ray Data and ready batches.

    python benchmarks/data.py [--only job ray-data training memory] [--formats csv parquet]

Method. The log has 15 columns: an id, a label, 11 counts of which a fifth are missing, and two
categories with Zipf's frequencies. It lies in 8 files. The model hashes each category into a table
and has one linear layer, all on one CPU worker. Batches have 4,096 rows. Each contender is a
command in a fresh process, with hetero's allocator settings. Its start-up is the time of the same
command on 64 rows, and a rate leaves that out.

Job: `hetero run` keeps the id and writes Parquet. The loop does the same with `pyarrow.dataset` and
torch, and cannot resume. Ray Data has an actor for each core, and as many CPUs again for reading
and writing. Every contender's scores must agree.

Training: one epoch of `hetero train`, with its check of the data and its shuffling, beside
`Pipeline.train_step` on batches that are ready. A streamed run may hold 16 bytes for each row of
the log, which is under a third of its numbers alone.

Memory: the peak resident memory of the command's own process, and with its workers, on the log
and on ten copies of it, in the last of the formats.
"""

import argparse
import json
import math
import os
import re
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from peers import time_clicks
from peers.process import ALL_CORES, COMMON_SETTINGS, contender_process
from peers.time_clicks import BATCH, CATEGORIES, COUNTS
from report import hardware, print_table, verdict
from safetensors.torch import save_file

import hetero

FILES, FEW_ROWS, NAMES = 8, 64, 50_000
WRITERS = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}
# By peer: how many times its rate a job must reach.
TARGETS = {"loop": 1 / 3, "ray-data": 1.0}
MOST_GROWTH = 0.15
# The commands run the hetero that this process has found.
PATHS = COMMON_SETTINGS["PYTHONPATH"], str(Path(hetero.__file__).parents[1])
SETTINGS = ALL_CORES | {"PYTHONPATH": os.pathsep.join(PATHS)}


class Usage(NamedTuple):
    seconds: float
    own_bytes: float
    all_bytes: float


def write_log(folder: Path, rows: int, formats: list[str], files: int) -> None:
    chance = np.random.default_rng(0)
    names = pa.array([f"x{each:08x}" for each in chance.integers(2**32, size=NAMES)])
    for number, ids in enumerate(np.array_split(np.arange(rows), files)):
        size = len(ids)
        columns = {"id": ids, "label": chance.binomial(1, 0.25, size)}
        for name in COUNTS:
            columns[name] = pa.array(chance.geometric(0.2, size), mask=chance.random(size) < 0.2)
        for name in CATEGORIES:
            columns[name] = names.take(chance.zipf(1.1, size) % NAMES)
        for kind in formats:
            (folder / kind).mkdir(parents=True, exist_ok=True)
            WRITERS[kind](pa.table(columns), folder / kind / f"part-{number}.{kind}")


def usage_of(module: str, arguments: list[object]) -> Usage:
    """The kernel keeps each process's peak, so looking twice a second costs the command nothing."""
    started, peaks = time.perf_counter(), {}
    with contender_process(module, arguments, time_limit=1800, settings=SETTINGS) as command:
        own, looked = psutil.Process(command.pid), started
        while command.poll() is None:
            time.sleep(0.02)
            if time.perf_counter() - looked > 0.5:
                looked = time.perf_counter()
                with suppress(psutil.Error, OSError):
                    for each in [own, *(e for e in own.children(True) if "Actor" in e.name())]:
                        status = Path(f"/proc/{each.pid}/status").read_text()
                        if found := re.search(r"VmHWM:\s*(\d+)", status):  # unless it has ended
                            peaks[each.pid] = int(found[1]) << 10
        assert command.returncode == 0, f"{command.args} failed"
        return Usage(time.perf_counter() - started, peaks[command.pid], sum(peaks.values()))


class Bench:
    """It runs each contender once a round on each log, and keeps the medians."""

    def __init__(self, folder: Path, rows: int, formats: list[str], rounds: int) -> None:
        self.folder, self.rows, self.formats, self.rounds = folder, rows, formats, rounds
        self._usages: dict[tuple[str, str], Usage] = {}
        torch.manual_seed(0)
        save_file(time_clicks.layers().state_dict(), folder / "weights.safetensors")
        (folder / "spec.json").write_text(json.dumps(time_clicks.spec()))
        write_log(folder / "few", FEW_ROWS, formats, 1)
        write_log(folder / "log", rows, formats, FILES)
        (folder / "tenfold" / formats[-1]).mkdir(parents=True)
        for path in (folder / "log" / formats[-1]).iterdir():
            for copy in range(10):
                os.link(path, folder / "tenfold" / formats[-1] / f"{copy}-{path.name}")

    def output(self, contender: str, data: str) -> Path:
        return self.folder / f"{contender}-{data.replace('/', '-')}.parquet"

    def usage(self, contender: str, data: str) -> Usage:
        if (contender, data) not in self._usages:
            rounds = [self._run(contender, data) for _ in range(self.rounds)]
            self._usages[contender, data] = Usage(
                *map(statistics.median, zip(*rounds, strict=True))
            )
        return self._usages[contender, data]

    def times(self, contender: str, kind: str) -> tuple[float, float]:
        """Of the whole command, and without its start-up: NaN if the log is too short to tell."""
        start = self.usage(contender, f"few/{self.formats[-1]}").seconds
        whole = self.usage(contender, f"log/{kind}").seconds
        return whole, whole - start if whole > start else math.nan

    def _run(self, contender: str, data: str) -> Usage:
        output, path = self.output(contender, data), self.folder / data
        shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
        common = [self.folder / "spec.json", "--data", path, "--batch-size", BATCH]
        if contender == "job":
            return usage_of("hetero", ["run", *common, "--output", output, "--keep", "id"])
        if contender in ("streamed", "in memory"):
            mebibytes = max(1, self.rows * (16 if contender == "streamed" else 1024) >> 20)
            return usage_of("hetero", ["train", *common, "--data-memory", mebibytes])
        usage = usage_of("peers.time_clicks", [contender, path, self.folder, output])
        return usage._replace(seconds=float(output.read_text())) if contender == "ready" else usage


def scores_in(path: Path, rows: int) -> np.ndarray:
    table = pyarrow.parquet.read_table(path)
    ids = table["id"].cast(pa.int64()).to_numpy()  # a job keeps a CSV file's cells as text
    np.testing.assert_array_equal(np.sort(ids), np.arange(rows))
    return table["score"].combine_chunks().flatten().to_numpy()[np.argsort(ids)]


def compare_jobs(bench: Bench, peers: list[str]) -> None:
    lines = []
    for kind in bench.formats:
        for peer in peers:
            (whole, net), (peers_whole, peers_net) = (bench.times(e, kind) for e in ("job", peer))
            scores = (scores_in(bench.output(e, f"log/{kind}"), bench.rows) for e in ("job", peer))
            np.testing.assert_allclose(*scores, atol=1e-4, err_msg="the answers differ")
            ratio, least = peers_net / net, TARGETS[peer]
            lines.append(
                [
                    *(
                        kind,
                        peer,
                        f"{whole:.1f}",
                        f"{peers_whole:.1f}",
                        f"{peers_whole / whole:.2f}×",
                    ),
                    *(f"{bench.rows / each:,.0f}" for each in (net, peers_net)),
                    f"{ratio:.2f}× (at least {least:.2f}×, {verdict(ratio >= least)})",
                ]
            )
    header = ["Job from", "Peer", "hetero, whole command, s", "Peer", "Ratio"]
    print_table([*header, "hetero, rows a second", "Peer", "Ratio"], lines)


def compare_training(bench: Bench) -> None:
    steps, lines = bench.usage("ready", f"log/{bench.formats[-1]}").seconds, []
    for kind in bench.formats:
        for contender in ("streamed", "in memory"):
            whole, net = bench.times(contender, kind)
            rates = (f"{bench.rows / each:,.0f}" for each in (net, steps))
            lines.append([kind, contender, f"{whole:.1f}", *rates, f"{steps / net:.2f}×"])
    header = ["Training from", "Data", "Whole command, s", "Rows a second", "On ready batches"]
    print_table([*header, "Ratio"], lines)


def compare_memory(bench: Bench) -> None:
    kind, lines = bench.formats[-1], []
    for contender, work in (("job", "Job"), ("streamed", "Streamed training")):
        usages = [bench.usage(contender, f"{size}/{kind}") for size in ("log", "tenfold")]
        for field, whose in (("own_bytes", "the command"), ("all_bytes", "with its workers")):
            small, large = (getattr(each, field) / 2**20 for each in usages)
            growth = large / small - 1
            judged = f"{growth:.1%} (under {MOST_GROWTH:.0%}, {verdict(growth < MOST_GROWTH)})"
            lines.append([f"{work} from {kind}, {whose}", f"{small:,.0f}", f"{large:,.0f}", judged])
    sizes = f"Peak MiB at {bench.rows:,} rows", f"At {10 * bench.rows:,}"
    print_table(["Memory", *sizes, "Growth"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ["job", "ray-data", "training", "memory"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--formats", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    print(hardware("torch", "ray", "pyarrow"))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.rows, options.formats, options.rounds)
        peers = ["loop"] * ("job" in options.only) + ["ray-data"] * ("ray-data" in options.only)
        if peers:
            compare_jobs(bench, peers)
        if "training" in options.only:
            compare_training(bench)
        if "memory" in options.only:
            compare_memory(bench)


if __name__ == "__main__":
    main()
