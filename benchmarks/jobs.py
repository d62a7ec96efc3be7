"""Jobs over a dataset: hetero beside Ray Data, a DataLoader and one process.

    python benchmarks/jobs.py [--only texts pictures sleeping memory] [--rounds 1]

Method. Each contender runs in a fresh process, with hetero's allocator settings and batches of 32,
and the contenders take turns. A rate leaves out the start of processes and the loading of models.
hetero's includes reading the data, its trial of merged rows, storing each row for resuming, and
writing Parquet. The peers only compute. Ray Data is told of more CPUs than there are, so that its
reading tasks have some, and its time runs from the start of the first batch to the end of the last.

Texts: MiniLM embeds 2,000 paragraphs of Python's help. Ray Data has an actor for each core. The one
process sorts the whole file by its number of tokens. `ray-data-sorted` is handed the texts in that
order, outside its time. Every contender's vectors must agree.

Pictures: 1,600 copies of scikit-learn's two photographs go through ResNet-50's processor on as many
workers as cores, into a stand-in for a GPU that sleeps for 1 ms a row.

Sleeping: `Pipeline.map` over three stages that sleep for 10, 20 and 10 ms a batch.

Memory: the peak resident memory of `hetero run` and its workers together, on a CSV file of 30,000
rows and on one of 300,000.
"""

import argparse
import csv
import json
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from peers.process import ALL_CORES, contender_process, result_of
from peers.texts import paragraphs
from report import hardware, print_table, verdict

TEXTS, PICTURES = 2000, 1600
# By work and peer: how many times its rate hetero must reach.
TARGETS = {
    "texts": {"ray-data": 1.5, "ray-data-sorted": 0.9, "one-process": 0.9},
    "pictures": {"ray-data": 1.2, "data-loader": 0.9},
    "sleeping": {"slowest-stage": 0.9},
}
MOST_GROWTH = 0.15


def write_texts(folder: Path, rows: int = TEXTS) -> Path:
    path, texts = folder / f"texts-{rows}.csv", paragraphs()
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "text"), *((at, texts[at % len(texts)]) for at in range(rows))]
        )
    return path


def write_pictures(folder: Path) -> Path:
    from sklearn.datasets import load_sample_images

    photographs, path = load_sample_images().filenames, folder / "pictures"
    path.mkdir()
    for number in range(PICTURES):
        shutil.copy(photographs[number % 2], path / f"{number:05}.jpg")
    return path


def compare(work: str, data: Path, rounds: int) -> list[list[str]]:
    rates: dict[str, list[float]] = {name: [] for name in ("hetero", *TARGETS[work])}
    checks = []
    for name in list(rates) * rounds:
        rate, check = result_of(
            "peers.time_job", [work, name, data], time_limit=900, settings=ALL_CORES
        )
        rates[name].append(rate)
        checks.append(check)
    assert max(checks) - min(checks) <= 1e-4 * abs(checks[0]), f"the answers differ: {checks}"
    ours, rows = rates.pop("hetero"), []
    for name, theirs in rates.items():
        ratio, least = statistics.median(map(float.__truediv__, ours, theirs)), TARGETS[work][name]
        figures = (f"{statistics.median(each):,.1f}" for each in (ours, theirs))
        rows.append(
            [work, name, *figures, f"{ratio:.2f}× (at least {least}×, {verdict(ratio >= least)})"]
        )
    return rows


def peak_memory(folder: Path, rows: int) -> int:
    spec, output = folder / "sizes.json", folder / f"out-{rows}.parquet"
    module = {"name": "vector", "type": "peers.time_job:Spread"}
    spec.write_text(
        json.dumps({"name": "sizes", "inputs": {"text": {"dtype": "string"}}, "modules": [module]})
    )
    arguments = [
        "run",
        spec,
        "--data",
        write_texts(folder, rows),
        "--output",
        output,
        "--keep",
        "id",
    ]
    with contender_process("hetero", arguments, time_limit=900) as job:
        caller, peak = psutil.Process(job.pid), 0
        while job.poll() is None:
            with suppress(psutil.Error):
                workers = [e for e in caller.children(recursive=True) if "Actor" in e.name()]
                peak = max(peak, sum(each.memory_info().rss for each in (caller, *workers)))
            time.sleep(0.1)
        assert job.returncode == 0
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = [*TARGETS, "memory"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    print(hardware("torch", "ray", "transformers"))
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        for work in (each for each in options.only if each in TARGETS):
            data = write_pictures(folder) if work == "pictures" else write_texts(folder)
            rows += compare(work, data, options.rounds)
        print_table(["Work", "Peer", "hetero, a second", "Peer", "Ratio"], rows)
        if "memory" in options.only:
            small, large = (peak_memory(folder, rows) for rows in (30_000, 300_000))
            growth = large / small - 1
            judged = f"{growth:.1%} (under {MOST_GROWTH:.0%}, {verdict(growth < MOST_GROWTH)})"
            header = ["Peak MiB at 30,000 rows", "At 300,000", "Growth"]
            print_table(header, [[small >> 20, large >> 20, judged]])


if __name__ == "__main__":
    main()
