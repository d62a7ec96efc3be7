"""One contender of tables.py. Usage: python -m peers.time_tables RESULT_FILE CONTENDER ROWS STEPS

It hands in the seconds of each step, its last loss, and its processes' peak memory beyond tables.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import hetero
from hetero.modules import build, resolve
from hetero.spec import load_spec
from peers.process import hand_in

TABLES, WIDTH, BATCH, COUNTS, HIDDEN = 8, 32, 4096, 13, 256
RATE, SKEW = 0.01, 1.1
NAMES = [f"table_{number}" for number in range(TABLES)]

Batch = dict[str, Tensor]
Step = Callable[[Batch], float]


def spec_of(rows: int) -> dict[str, Any]:
    def linear(name: str, inputs: int, outputs: int) -> dict[str, Any]:
        args = {"in_features": inputs, "out_features": outputs}
        return {"name": name, "type": "Linear", "args": args}

    table = {"num_embeddings": rows, "embedding_dim": WIDTH, "sparse": True}
    inputs = {f"{name}_ids": {"dtype": "int64", "shape": [-1]} for name in NAMES}
    joined = {"name": "joined", "type": "Concat", "args": {"dim": 1}, "device": "cuda"}
    return {
        "name": "tables",
        "fallback": "cpu",
        "inputs": inputs | {"counts": {"shape": [-1, COUNTS]}, "label": {"shape": [-1, 1]}},
        "modules": [
            *({"name": e, "type": "Embedding", "args": table, "inputs": f"{e}_ids"} for e in NAMES),
            joined | {"inputs": [*NAMES, "counts"]},
            linear("hidden", TABLES * WIDTH + COUNTS, HIDDEN),
            {"name": "bent", "type": "ReLU"},
            linear("score", HIDDEN, 1),
            {"name": "error", "type": "BCEWithLogitsLoss", "inputs": ["score", "label"]},
        ],
        "loss": "error",
        "optimizer": {"type": "Adagrad", "args": {"lr": RATE}},
    }


def batches(rows: int, count: int) -> Iterator[Batch]:
    """An id's frequency falls as a power of its rank. The ranks are scattered over the table."""
    chance = np.random.default_rng(0)
    for _ in range(count):
        ranks = (1 + chance.random((TABLES, BATCH)) * (rows ** (1 - SKEW) - 1)) ** (1 / (1 - SKEW))
        ids = torch.from_numpy(ranks.astype(np.int64) * 2_654_435_761 % rows)
        yield {f"{name}_ids": own for name, own in zip(NAMES, ids, strict=True)} | {
            "counts": torch.from_numpy(chance.random((BATCH, COUNTS), np.float32)),
            "label": (ids[0, :, None] % 2).float(),
        }


def built(rows: int) -> nn.ModuleDict:
    """With the initial weights that the pipeline has."""
    modules = load_spec(spec_of(rows)).modules
    return nn.ModuleDict({e.name: build(e, resolve(e), seed=0, dtype="float32") for e in modules})


def memory_beyond(pid: int | str, held: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 - held


@contextmanager
def pipeline(rows: int, memory: dict[str, int]) -> Iterator[Step]:
    with hetero.Pipeline(spec_of(rows)) as started:
        yield lambda batch: started.train_step(batch)["loss"]
        held = {"cpu": 2 * TABLES * rows * WIDTH * 4}
        memory["caller"] = memory_beyond("self", 0)
        for worker in started.workers():
            memory[worker["name"]] = memory_beyond(worker["pid"], held.get(worker["name"], 0))


@contextmanager
def plain(rows: int, _: object) -> Iterator[Step]:
    model = built(rows)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=RATE)

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        found = [model[name](batch[f"{name}_ids"]) for name in NAMES]
        hidden = model["hidden"](torch.cat([*found, batch["counts"]], 1))
        loss = model["error"](model["score"](hidden.relu()), batch["label"])
        loss.backward()
        optimizer.step()
        return loss.item()

    yield step


@contextmanager
def own_tables(rows: int, _: object) -> Iterator[Step]:
    tables = nn.ModuleList(nn.Embedding(rows, WIDTH, sparse=True) for _ in NAMES)
    optimizer = hetero.Optimizer(tables, torch.optim.Adagrad, lr=RATE)
    gradients = list(torch.randn(TABLES, BATCH, WIDTH))

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        found = [table(batch[f"{name}_ids"]) for name, table in zip(NAMES, tables, strict=True)]
        torch.autograd.backward(found, gradients)
        optimizer.step()
        return 0.0

    yield step


@contextmanager
def fbgemm_tables(rows: int, _: object) -> Iterator[Step]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fused

    table = rows, WIDTH, fused.EmbeddingLocation.HOST, fused.ComputeDevice.CPU
    tables = fused.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * TABLES, optimizer=fused.OptimType.EXACT_ADAGRAD, learning_rate=RATE
    )
    offsets, gradient = torch.arange(TABLES * BATCH + 1), torch.randn(BATCH, TABLES * WIDTH)

    def step(batch: Batch) -> float:
        tables(torch.cat([batch[f"{name}_ids"] for name in NAMES]), offsets).backward(gradient)
        return 0.0

    yield step


CONTENDERS = {
    "hetero": pipeline,
    "plain": plain,
    "hetero-tables": own_tables,
    "fbgemm-tables": fbgemm_tables,
}

if __name__ == "__main__":
    result_file, contender, size, steps = sys.argv[1:]
    seconds, peaks = [], dict[str, int]()
    with CONTENDERS[contender](int(size), peaks) as take_step:
        for each in batches(int(size), int(steps)):
            began = time.perf_counter()
            last_loss = take_step(each)
            seconds.append(time.perf_counter() - began)
    hand_in(Path(result_file), [seconds, last_loss, peaks])
