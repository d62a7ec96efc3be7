"""A GPU worker beside plain torch in one process, on the same card.

    python benchmarks/gpu.py [--arithmetic] [--rehearse]

Method. Each case runs on both paths to the GPU: the staged copies, and HETERO_DIRECT_COPIES=1.

Crossing: 64 MiB of float32 go to a module that returns one element. The crossing's time is that
stage's own, by the worker's meter, from the link's buffer until the card has the tensor. The round
trip adds the caller's copy into that buffer. The peer copies from pinned memory, and waits.

Busy: a CPU worker scales batches of 16 MiB, and a GPU worker multiplies each by a matrix many
times. Eight batches are kept under way. The GPU's share is the time that the same products take on
a tensor that is already on the card, over the time that a batch takes. The peer uses one loop.

--arithmetic times instead a stack of Linear layers on few rows and on many: plain, under autocast,
compiled, with CUDA graphs, and in int8. The peer is the same in plain torch, which has no int8 and
stays in float32 there. Both take their rows from the CPU, and hetero's time is its stage's own.

Figures are medians of the rounds, after a warm-up. --rehearse runs small sizes on the CPU, to test
this script; its figures mean nothing.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from report import hardware, print_table, verdict
from torch import Tensor, nn

import hetero
from hetero.actors.cluster import connect

UNDER_WAY = 8
PATHS = {"staged": "0", "direct": "1"}
ARITHMETIC: dict[str, dict[str, Any]] = {
    "float32": {},
    "autocast": {"autocast": "bfloat16"},
    "compile": {"compile": "default"},
    "graphs": {"compile": "reduce-overhead"},
    "int8": {"quantize": "int8"},
}


@dataclass(frozen=True)
class Sizes:
    device: str
    crossing_bytes: int
    width: int  # of a square batch
    products: int
    batches: int
    rounds: int
    layers: int


ON_A_GPU = Sizes("cuda", 64 << 20, width=2048, products=40, batches=100, rounds=9, layers=16)
REHEARSAL = Sizes("cpu", 1 << 20, width=64, products=2, batches=10, rounds=1, layers=1)


class Corner(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:1] + 1


class Products(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.eye(width).roll(1, 0))
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.count):
            x = x @ self.matrix
        return x[:, 0]


def layers(width: int, count: int) -> nn.Module:
    torch.manual_seed(0)
    stack = [part for _ in range(count) for part in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*stack[:-1])


def spec_for(sizes: Sizes) -> dict[str, Any]:
    on_gpu = {"device": sizes.device, "worker": "gpu"}
    products = {"type": "gpu:Products", "args": {"width": sizes.width, "count": sizes.products}}
    return {
        "name": "gpu",
        "inputs": {"x": {}, "batch": {}},
        "modules": [
            {"name": "corner", "type": "gpu:Corner", "inputs": ["x"], **on_gpu},
            {"name": "scaled", "type": "Scale", "args": {"factor": 2}, "inputs": ["batch"]}
            | {"device": "cpu", "worker": "cpu"},
            {"name": "product", **products, **on_gpu},
        ],
        "outputs": ["corner", "product"],
    }


def median_seconds(work: Callable[[], object], sizes: Sizes) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        if sizes.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    once()
    return statistics.median(once() for _ in range(sizes.rounds))


def stage_seconds(pipeline: hetero.Pipeline) -> float:
    return sum(stage.seconds for stage in pipeline.statistics().stages.values())


def time_crossing(pipeline: hetero.Pipeline, x: Tensor, sizes: Sizes) -> tuple[float, float]:
    """Seconds from the link to the card, and for the round trip."""
    crossings, trips = [], []
    for _ in range(sizes.rounds + 1):
        before, started = stage_seconds(pipeline), time.perf_counter()
        corner = pipeline.compute({"x": x}, ["corner"])["corner"]
        trips.append(time.perf_counter() - started)
        crossings.append(stage_seconds(pipeline) - before)
        torch.testing.assert_close(corner, x[:1] + 1)
    return statistics.median(crossings[1:]), statistics.median(trips[1:])


def stream(pipeline: hetero.Pipeline, batch: Tensor, expected: Tensor, sizes: Sizes) -> None:
    under_way: deque[Any] = deque()
    for _ in range(sizes.batches):
        under_way.append(pipeline.submit({"batch": batch}, outputs=["product"]))
        if len(under_way) == UNDER_WAY:
            under_way.popleft().result()
    for future in under_way:
        torch.testing.assert_close(future.result()["product"], expected)


def measure(sizes: Sizes) -> list[list[str]]:
    x, batch = torch.randn(sizes.crossing_bytes // 4), torch.randn(sizes.width, sizes.width)
    pinned = x.pin_memory() if sizes.device == "cuda" else x
    target = torch.empty_like(x, device=sizes.device)
    copy = median_seconds(lambda: target.copy_(pinned, non_blocking=True), sizes)
    products = Products(sizes.width, sizes.products).to(sizes.device)
    resident = (2 * batch).to(sizes.device)
    expected = products(resident).cpu()
    compute = median_seconds(lambda: products(resident), sizes)
    loop = median_seconds(lambda: products((2 * batch).to(sizes.device)).cpu(), sizes)

    def speed(seconds: float) -> str:
        return f"{sizes.crossing_bytes / seconds / 1e9:.1f}"

    def share(value: float, least: float) -> str:
        return f"{value:.0%} ({least:.0%}: {verdict(value >= least)})"

    rows = [["plain torch", speed(copy), "", "", f"{loop * 1e3:.2f}", f"{compute / loop:.0%}"]]
    for path, setting in PATHS.items():
        os.environ["HETERO_DIRECT_COPIES"] = setting
        with hetero.Pipeline(spec_for(sizes)) as pipeline:
            crossing, trip = time_crossing(pipeline, x, sizes)
            streamed = median_seconds(partial(stream, pipeline, batch, expected, sizes), sizes)
        each = streamed / sizes.batches
        crossed = [speed(crossing), share(copy / crossing, 0.8), f"{trip * 1e3:.2f}"]
        rows.append([f"hetero, {path}", *crossed, f"{each * 1e3:.2f}", share(compute / each, 0.9)])
    return rows


def time_arithmetic(pipeline: hetero.Pipeline, name: str, x: Tensor, sizes: Sizes) -> list[str]:
    fields, plain = ARITHMETIC[name], layers(sizes.width, sizes.layers).to(sizes.device)
    exact = plain(x.to(sizes.device)).cpu()
    if "compile" in fields:
        plain.compile(mode=fields["compile"])

    def theirs() -> None:
        low = torch.autocast(sizes.device, torch.bfloat16)
        with low if "autocast" in fields else contextlib.nullcontext():
            plain(x.to(sizes.device))

    ours = []
    for _ in range(sizes.rounds + 3):  # a CUDA graph is replayed from the third call on
        theirs()
        before, result = stage_seconds(pipeline), pipeline.compute({"x": x}, [name])[name]
        ours.append(stage_seconds(pipeline) - before)
    own, peer = statistics.median(ours[3:]), median_seconds(theirs, sizes)
    cosine = torch.cosine_similarity(result.float(), exact).min()
    figures = f"{own * 1e3:.3f}", f"{peer * 1e3:.3f}", f"{peer / own:.2f}×", f"{cosine:.5f}"
    return [f"{name}, {len(x)} rows", *figures]


def measure_arithmetic(sizes: Sizes) -> list[list[str]]:
    stack = {"type": "gpu:layers", "args": {"width": sizes.width, "count": sizes.layers}}
    stack |= {"inputs": ["x"], "device": sizes.device}
    modules = [{"name": name, **stack, **fields} for name, fields in ARITHMETIC.items()]
    spec = {"name": "gpu", "inputs": {"x": {}}, "modules": modules, "outputs": list(ARITHMETIC)}
    with hetero.Pipeline(spec, in_process=sizes is REHEARSAL) as pipeline:
        batches = [torch.randn(rows, sizes.width) for rows in (4, sizes.width)]
        return [time_arithmetic(pipeline, name, x, sizes) for x in batches for name in ARITHMETIC]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--arithmetic", action="store_true")
    options = parser.parse_args()
    sizes = REHEARSAL if options.rehearse else ON_A_GPU
    if sizes is ON_A_GPU and not torch.cuda.is_available():
        parser.error("torch finds no GPU; to test this script, add --rehearse")
    card = torch.cuda.get_device_name() if sizes is ON_A_GPU else "A rehearsal, with no GPU"
    print(f"{card}; {hardware('torch', 'ray')}")
    if options.arithmetic:
        with torch.no_grad():
            rows = measure_arithmetic(sizes)
        print_table(["", "hetero, ms", "Plain torch, ms", "Speed", "Cosine with float32"], rows)
        return
    with connect(), torch.no_grad():
        rows = measure(sizes)
    crossing = ["Crossing, GB/s", "Of a pinned copy", "Round trip, ms"]
    print_table(["", *crossing, "A batch, ms", "GPU busy"], rows)


if __name__ == "__main__":
    main()
