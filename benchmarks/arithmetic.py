"""hetero's fastest arithmetic beside torch, ONNX Runtime and OpenVINO, each at its best.

    python benchmarks/arithmetic.py [--models minilm distilbert resnet] [--parts job load]
    python benchmarks/arithmetic.py --models minilm --parts job    # under 4 minutes

Method. A setting counts only if every row's cosine with plain float32 is at least 0.999. Each peer
tries its precisions, as one copy on all the cores and as a copy for each, and then other sizes of
batch; it keeps the fastest. On torch, MiniLM runs through sentence-transformers. hetero has the
same settings for every model: `compile`, bfloat16 if the processor has it, and a replica for each
core. Its job tries three sizes of batch.
The texts are paragraphs of Python's help, and the pictures are scikit-learn's photographs.

Job: hetero's rate includes reading the data, its trial of merged rows, storing each row for
resuming, and writing Parquet. A peer sorts the texts by their tokens, and only computes.

Load, for texts: one text a request, over 32 connections. A peer runs behind mosec, with the
precision and copies that won its trial, with batches of 4 and without, and the faster counts.

Start-up and compiling are left out. The contenders take turns, a figure is the median of the
rounds, and a ratio the median of the rounds' own ratios.
"""

import argparse
import csv
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet
import torch
import transformers
from peers import engines
from peers.engines import CORES, HAS_BFLOAT16, MODELS, PRECISIONS, Compute, Model, Setting
from peers.process import COMMON_SETTINGS, contender_process, free_port, suspended, wait_until
from peers.texts import paragraphs
from report import hardware, print_table, verdict
from texts import CONNECTIONS, Server
from torch import Tensor

import hetero
from hetero.actors.allocator import tune_allocator
from hetero.data import TableOptions
from hetero.jobs.job_output import JobOutput
from hetero.jobs.run_job import JobOptions, RunJob

LEAST_COSINE, TARGET = 0.999, 1.3
BATCH, OTHER_BATCHES, SERVED_BATCHES = 16, (4, 8, 32), (1, 4)
BLOCK = max(OTHER_BATCHES)
ROWS = {"minilm": 1024, "distilbert": 384, "resnet": 160}

Turn = Callable[[], tuple[float, Tensor]]
"""Gives the seconds for all the rows, and their results."""


def spec_of(model: Model, replicas: int) -> dict[str, Any]:
    args, is_text = {"name": model.name}, model.max_length is not None
    first = {"type": "hf.Processor", "args": args}
    if is_text:
        first = {"type": "hf.Tokenizer", "args": args | {"max_length": model.max_length}}
    fast = {"compile": True} | ({"dtype": "bfloat16"} if HAS_BFLOAT16 else {})
    modules = [{"name": "inputs", **first}, {"name": "model", "type": "hf.Model", "args": args}]
    modules[1] |= fast
    if pools := model.auto_class == "AutoModel":
        modules.append({"name": "vector", "type": "hf.Pool", "args": {"normalize": True}})
    return {
        "name": "model",
        "inputs": {"text": {"dtype": "string"}} if is_text else {"file": {"dtype": "bytes"}},
        "modules": modules,
        "outputs": ["vector" if pools else "model.logits"],
        "workers": {"cpu": {"replicas": replicas}},
        "batching": {"max_size": BATCH, "max_wait_ms": 2},
    }


def write_data(model: Model, count: int, folder: Path) -> tuple[list[Any], Path]:
    if model.max_length is not None:
        texts = [text.strip() for text in paragraphs()[:count]]
        with (folder / "texts.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
        return texts, folder / "texts.csv"
    from sklearn.datasets import load_sample_images

    photographs = [Path(name).read_bytes() for name in load_sample_images().filenames]
    files = [photographs[number % 2] for number in range(count)]
    (folder / "pictures").mkdir()
    for number, content in enumerate(files):
        (folder / f"pictures/{number:05}.jpg").write_bytes(content)
    return files, folder / "pictures"


def least_cosine(results: Tensor, expected: Tensor) -> float:
    return torch.cosine_similarity(results.double(), expected.double()).min().item()


class Peers:
    def __init__(self, model: Model, rows: list[Any], folder: Path) -> None:
        self.model, self.rows, self.folder = model, rows, folder
        self._loaded: dict[Setting, list[Compute]] = {}
        self._tokenizer = None
        if model.max_length is not None:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(model.name)
        self.expected = self.job(Setting("torch", "float32", CORES, BATCH), rows)[1]

    def job(self, setting: Setting, rows: list[Any]) -> tuple[float, Tensor]:
        if (key := setting._replace(batch=0)) not in self._loaded:
            self._loaded[key] = engines.load(self.model, setting, self.folder)
            for compute in self._loaded[key]:
                compute(rows[:2])
        started, order = time.perf_counter(), self._longest_first(rows)
        batches = iter(
            [order[at : at + setting.batch] for at in range(0, len(rows), setting.batch)]
        )
        results: dict[int, Tensor] = {}

        def work(compute: Compute) -> None:
            for batch in batches:
                results.update(zip(batch, compute([rows[row] for row in batch]), strict=True))

        with ThreadPoolExecutor(setting.copies) as pool:
            list(pool.map(work, self._loaded[key]))
        return time.perf_counter() - started, torch.stack([results[row] for row in sorted(order)])

    def _longest_first(self, rows: list[Any]) -> list[int]:
        tokens = self._tokenizer(rows, truncation=True).input_ids if self._tokenizer else rows
        return sorted(range(len(rows)), key=lambda row: -len(tokens[row]))

    def best(self, engine: str) -> Setting:
        """On every fourth block of the sorted rows, which have as much padding as in the job."""
        engines.export(self.model, engine, self.rows[:4], self.folder)
        order = self._longest_first(self.rows)
        chosen = [row for at, row in enumerate(order) if at // BLOCK % 4 == 1] or order
        rows, seconds = [self.rows[row] for row in chosen], {}

        def attempt(setting: Setting) -> None:
            taken, results = self.job(setting, rows)
            cosine = least_cosine(results, self.expected[chosen])
            print(f"{engine}, {setting}: {len(rows) / taken:.0f}/s, {cosine:.5f}", file=sys.stderr)
            if cosine >= LEAST_COSINE:
                seconds[setting] = taken

        for precision in PRECISIONS[engine]:
            attempt(Setting(engine, precision, CORES, BATCH))
        for batch in OTHER_BATCHES:
            attempt(min(seconds, key=seconds.get)._replace(batch=batch))
        attempt(min(seconds, key=seconds.get)._replace(copies=1))
        self._loaded.clear()
        return min(seconds, key=seconds.get)


def hetero_job(pipeline: hetero.Pipeline, data: Path, batch: int) -> tuple[float, Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        started, output = time.perf_counter(), Path(folder, "out.parquet")
        options = JobOptions(data, JobOutput(output), batch, (), False, TableOptions())
        job = RunJob(pipeline.spec, options)
        with job.opened():
            job.compute(pipeline, lambda: None)
            job.publish()
        seconds, table = time.perf_counter() - started, pyarrow.parquet.read_table(output)
    return seconds, torch.tensor(table[pipeline.spec.outputs[0]].to_pylist())


@contextmanager
def serving(kind: str, module: str, arguments: list[object], texts: list[str]) -> Iterator[Turn]:
    """The server is suspended between its turns."""
    port, paths = free_port(), [COMMON_SETTINGS["PYTHONPATH"], *filter(None, sys.path)]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": str(CORES)}
    with (
        contender_process(module, [*arguments, port], time_limit=3600, settings=settings) as child,
        ExitStack() as resting,
    ):
        server = Server(kind, port, psutil.Process(child.pid))

        def turn(texts: list[str]) -> tuple[float, Tensor]:
            waiting, answers = iter(list(enumerate(texts))), [None] * len(texts)

            def client(_: int) -> None:
                with server.connect() as connection:
                    for row, text in waiting:
                        answers[row] = server.ask(connection, text)

            resting.close()
            started = time.perf_counter()
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                list(pool.map(client, range(CONNECTIONS)))
            seconds = time.perf_counter() - started
            resting.enter_context(suspended(server.process))
            return seconds, torch.tensor(answers)

        wait_until(server.answers, child)
        turn(texts[: 4 * CONNECTIONS])
        yield partial(turn, texts)


def compare(title: str, turns: dict[str, Turn], expected: Tensor, rounds: int) -> float:
    """Prints a table, and gives hetero's ratio to the best peer; 0 if hetero's results are off."""
    rates: dict[str, list[float]] = {name: [] for name in turns}
    cosines = dict.fromkeys(turns, 1.0)
    for name in list(turns) * rounds:
        seconds, results = turns[name]()
        rates[name].append(len(expected) / seconds)
        cosines[name] = min(cosines[name], least_cosine(results, expected))
    ours, ratios, table = next(iter(turns)), {}, []
    for name, own in rates.items():
        ratios[name] = statistics.median(a / b for a, b in zip(rates[ours], own, strict=True))
        rate, cosine = f"{statistics.median(own):.1f}", f"{cosines[name]:.5f}"
        table.append([name, rate, cosine, "" if name == ours else f"{ratios[name]:.2f}×"])
    print_table([title, "Rows a second", "Least cosine", "hetero's ratio"], table)
    exact = [name for name in turns if cosines[name] >= LEAST_COSINE]
    return min(ratios[name] for name in exact[1:]) if ours in exact else 0.0


def measure(key: str, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    model, ratios = MODELS[key], {}
    rows, data = write_data(model, options.rows or ROWS[key], folder)
    peers, spec = Peers(model, rows, folder), spec_of(model, options.replicas)
    settings = [peers.best(engine) for engine in options.peers]
    precision = "bfloat16" if HAS_BFLOAT16 else "float32"
    ours = f"hetero: {precision}, compiled, {options.replicas} replica(s)"
    if "job" in options.parts:
        with hetero.Pipeline(spec) as pipeline:
            job = partial(hetero_job, pipeline, data)
            print(f"hetero's first job, which compiles: {job(BATCH)[0]:.0f} s", file=sys.stderr)
            seconds = {batch: job(batch)[0] for batch in (BLOCK, BATCH, BATCH // 2)}
            print(f"hetero's seconds, by the size of batch: {seconds}", file=sys.stderr)
            batch = min(seconds, key=seconds.get)
            turns: dict[str, Turn] = {f"{ours}, batches of {batch}": partial(job, batch)}
            turns |= {f"{own.engine}: {own}": partial(peers.job, own, rows) for own in settings}
            ratios["job"] = compare(f"{model.title}, a job", turns, peers.expected, options.rounds)
    if "load" in options.parts and model.max_length is not None:
        (file := folder / "spec.json").write_text(json.dumps(spec))
        with ExitStack() as stack:
            served = serving("hetero", "hetero", ["serve", file, "--port"], rows)
            turns = {ours: stack.enter_context(served)}
            for own in (best._replace(batch=size) for best in settings for size in SERVED_BATCHES):
                served = serving(
                    "mosec", "peers.mosec_engine", [key, json.dumps(own), folder], rows
                )
                turns[f"{own.engine}: {own}"] = stack.enter_context(served)
            title = f"{model.title}, under load"
            ratios["load"] = compare(title, turns, peers.expected, options.rounds)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=["job", "load"], default=["job", "load"])
    parser.add_argument("--peers", nargs="+", choices=list(PRECISIONS), default=list(PRECISIONS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="default: by the model")
    parser.add_argument("--replicas", type=int, default=CORES, help="hetero's")
    options = parser.parse_args()
    tune_allocator()  # the peers' jobs run in this process
    # A server gets a TMPDIR of its own, in which torch would begin an empty cache.
    cache = Path(tempfile.gettempdir(), f"hetero-benchmark-{os.getuid()}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    print(hardware("transformers", *dict.fromkeys(["torch", *options.peers])))
    print(f"The processor has {'' if HAS_BFLOAT16 else 'no '}bfloat16 instructions.")
    table = []
    for key in options.models:
        with tempfile.TemporaryDirectory() as folder:
            for part, ratio in measure(key, options, Path(folder)).items():
                target = f"{TARGET}×: {verdict(ratio >= TARGET)}" if key == "minilm" else ""
                table.append([f"{MODELS[key].title}, {part}", f"{ratio:.2f}×", target])
    print_table(["hetero, against the best peer", "Ratio", "Target"], table)


if __name__ == "__main__":
    main()
