"""One contender of data.py. Usage: python -m peers.time_clicks CONTENDER DATA FOLDER OUTPUT

FOLDER holds the spec and its weights. `loop` and `ray-data` write scores to OUTPUT, and `ready`
writes the seconds that its steps took.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

BATCH, BUCKETS, WIDTH = 4096, 100_000, 4
COUNTS = [f"n{number}" for number in range(11)]
CATEGORIES = ["site", "advert"]
FEATURES = len(COUNTS) + WIDTH * len(CATEGORIES)


def spec() -> dict[str, Any]:
    table = {"num_embeddings": BUCKETS, "embedding_dim": WIDTH, "sparse": True}
    lookups = [
        module
        for name in CATEGORIES
        for module in (
            {"name": f"{name}_id", "type": "Hash", "args": {"buckets": BUCKETS}, "inputs": name},
            {"name": f"{name}_row", "type": "Embedding", "args": table},
        )
    ]
    joined = ["counts", *(f"{name}_row" for name in CATEGORIES)]
    return {
        "name": "clicks",
        "inputs": {
            "counts": {"shape": [-1, len(COUNTS)], "columns": COUNTS, "missing": 0},
            **{name: {"dtype": "string", "columns": [name]} for name in CATEGORIES},
            "label": {"shape": [-1, 1], "columns": ["label"]},
        },
        "modules": [
            *lookups,
            {"name": "joined", "type": "Concat", "args": {"dim": 1}, "inputs": joined},
            {
                "name": "score",
                "type": "Linear",
                "args": {"in_features": FEATURES, "out_features": 1},
            },
            {"name": "error", "type": "BCEWithLogitsLoss", "inputs": ["score", "label"]},
        ],
        "outputs": ["score"],
        "loss": "error",
        "optimizer": {"type": "SGD", "args": {"lr": 0.01}},
        "weights": "weights.safetensors",
    }


def layers() -> nn.ModuleDict:
    tables = {f"{name}_row": nn.Embedding(BUCKETS, WIDTH) for name in CATEGORIES}
    return nn.ModuleDict({**tables, "score": nn.Linear(FEATURES, 1)})


def floats(batch: Any, names: list[str]) -> Tensor:
    columns = [batch[name].fill_null(0).to_numpy() for name in names]
    return torch.from_numpy(np.stack(columns, axis=1, dtype=np.float32))


def hashed(texts: Any) -> Tensor:
    digests = np.fromiter(map(xxh3_64_intdigest, texts.cast(pa.binary()).to_pylist()), np.uint64)
    return torch.from_numpy((digests % BUCKETS).astype(np.int64))


class Scorer:
    """The spec's work in plain PyTorch, from Arrow to Arrow."""

    def __init__(self, folder: Path) -> None:
        torch.set_num_threads(1)  # more would only take cores from the reader
        self._layers = layers()
        self._layers.load_state_dict(load_file(folder / "weights.safetensors"))

    @torch.inference_mode()
    def __call__(self, batch: Any) -> pa.Table:
        rows = [self._layers[f"{name}_row"](hashed(batch[name])) for name in CATEGORIES]
        scores = self._layers["score"](torch.cat([floats(batch, COUNTS), *rows], dim=1))
        column = pa.FixedSizeListArray.from_arrays(scores.flatten().numpy(), 1)
        return pa.table({"id": batch["id"], "score": column})


def format_of(data: Path) -> str:
    return next(data.iterdir()).suffix[1:]


def batches_of(data: Path, columns: list[str]) -> Iterator[pa.RecordBatch]:
    dataset = pyarrow.dataset.dataset(data, format=format_of(data))
    return dataset.to_batches(columns=[*columns, *COUNTS, *CATEGORIES], batch_size=BATCH)


def loop(data: Path, folder: Path, output: Path) -> None:
    tables = map(Scorer(folder), batches_of(data, ["id"]))
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(output, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def ray_data(data: Path, folder: Path, output: Path) -> None:
    import ray

    from hetero.actors.cluster import connect

    cores = len(os.sched_getaffinity(0))
    os.environ["RAY_OVERRIDE_RESOURCES"] = f'{{"CPU": {2 * cores}}}'
    with connect():
        read = ray.data.read_csv if format_of(data) == "csv" else ray.data.read_parquet
        read(str(data)).map_batches(
            Scorer,
            fn_constructor_args=[folder],
            compute=ray.data.ActorPoolStrategy(size=cores),
            batch_size=BATCH,
            batch_format="pyarrow",
            num_cpus=1,
        ).write_parquet(str(output))


def ready(data: Path, folder: Path, output: Path) -> None:
    import hetero

    table = pa.Table.from_batches(batches_of(data, ["label"]))
    batches = [
        {"counts": floats(part, COUNTS), "label": floats(part, ["label"])}
        | {name: part[name].to_pylist() for name in CATEGORIES}
        for part in (table.slice(start, BATCH) for start in range(0, len(table), BATCH))
    ]
    with hetero.Pipeline(folder / "spec.json") as pipeline:
        pipeline.train_step(batches[0])  # the first is slow, and the commands' start-up has it too
        started = time.perf_counter()
        for batch in batches:
            pipeline.train_step(batch)
        output.write_text(str(time.perf_counter() - started))


if __name__ == "__main__":
    contender, *paths = sys.argv[1:]
    {"loop": loop, "ray-data": ray_data, "ready": ready}[contender](*map(Path, paths))
