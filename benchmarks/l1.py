"""The L1 cost beside PyTorch's two ways of computing it, and beside the memory's own limit.

Inputs are normal values, far larger than any cache. The contenders take turns, so that a change in
the machine's speed reaches all of them, and each figure is the median of its rounds. Errors are
relative to a float64 sum.

On the CPU a round is one call, by the wall clock, and the limit is `x.sum()`, which only reads.
On a GPU a round is ten calls between two CUDA events, and the limit is a copy within the GPU,
counting the bytes read and written. GB/s counts the bytes that the work cannot avoid.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from report import hardware, print_table, verdict
from torch import Tensor

from hetero import l1_cost, l1_cost_and_grad

Work = Callable[[], object]

COSTS: dict[str, Callable[[Tensor], Tensor]] = {
    "l1_cost": l1_cost,
    "vector_norm": lambda x: torch.linalg.vector_norm(x, 1),
    "abs().sum()": lambda x: x.abs().sum(),
}
PEERS = ("vector_norm", "abs().sum()")
GPU_CALLS_A_ROUND = 10


def cpu_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def gpu_seconds(work: Work) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # so that the GPU is busy, not waiting for Python, when the clock starts
    start.record()
    for _ in range(GPU_CALLS_A_ROUND):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / GPU_CALLS_A_ROUND


def medians(
    works: dict[str, Work], clock: Callable[[Work], float], rounds: int
) -> dict[str, float]:
    _warm_up, *timed = [[clock(work) for work in works.values()] for _ in range(rounds + 1)]
    return dict(zip(works, map(statistics.median, zip(*timed, strict=True)), strict=True))


def forwards(x: Tensor) -> dict[str, Work]:
    return {name: lambda cost=cost: cost(x) for name, cost in COSTS.items()}


def errors(x: Tensor) -> dict[str, float]:
    exact = sum(piece.double().abs().sum().item() for piece in x.split(2**22))
    return {name: abs(cost(x).item() / exact - 1) for name, cost in COSTS.items()}


def row(case: str, name: str, seconds: float, size: int, error: float | None = None) -> list[str]:
    shown_error = "" if error is None else f"{error:.1e}"
    return [case, name, f"{seconds * 1e3:.3f}", f"{size / seconds / 1e9:.1f}", shown_error]


def at_least(case: str, what: str, ratio: float, target: float) -> list[str]:
    return [case, what, f"{ratio:.2f}×", f"≥ {target:g}×", verdict(ratio >= target)]


def measure_cpu(x: Tensor, threads: int, rounds: int) -> tuple[list, list]:
    torch.set_num_threads(threads)
    case = f"CPU, {threads} thread(s), float32"
    seconds, error = medians(forwards(x) | {"sum()": x.sum}, cpu_seconds, rounds), errors(x)
    rows = [row(case, name, taken, x.nbytes, error.get(name)) for name, taken in seconds.items()]
    speed_up = min(seconds[peer] for peer in PEERS) / seconds["l1_cost"]
    ours = error["l1_cost"]
    return rows, [
        at_least(case, "against the faster peer", speed_up, 2),
        [case, "relative error", f"{ours:.1e}", "≤ 1e-06", verdict(ours <= 1e-6)],
    ]


def measure_gpu(x: Tensor, clock: Callable[[Work], float], rounds: int) -> tuple[list, list]:
    case = f"GPU, {x.dtype}"
    target, leaf = torch.empty_like(x), x.detach().requires_grad_()
    with_backward: dict[str, Work] = {
        f"{name} and backward": lambda cost=cost: torch.autograd.grad(cost(leaf), leaf)
        for name, cost in COSTS.items()
    }
    one_pass = {"l1_cost_and_grad": lambda: l1_cost_and_grad(x)}
    works = {"copy": lambda: target.copy_(x), **forwards(x), **with_backward, **one_pass}
    seconds, error = medians(works, clock, rounds), errors(x)
    rows = [
        row(case, name, taken, x.nbytes * (1 if name in COSTS else 2), error.get(name))
        for name, taken in seconds.items()
    ]
    forward = seconds["l1_cost"]
    peer = min(seconds[f"{name} and backward"] for name in PEERS)
    return rows, [
        at_least(case, "share of copy bandwidth", seconds["copy"] / 2 / forward, 0.9),
        at_least(case, "against vector_norm", seconds["vector_norm"] / forward, 1),
        at_least(case, "with backward, against torch", peer / seconds["l1_cost and backward"], 1.5),
        at_least(case, "one pass, against torch", peer / seconds["l1_cost_and_grad"], 2),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-power", type=int, default=26, help="2^N elements on the CPU")
    parser.add_argument("--gpu-power", type=int, default=28, help="2^N elements on the GPU")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    torch.manual_seed(0)
    print(hardware("torch"))
    x = torch.randn(2**options.cpu_power)
    results = [measure_cpu(x, threads, options.rounds) for threads in (1, 2)]
    print(f"CPU: 2^{options.cpu_power} elements.")
    if torch.cuda.is_available():
        print(f"GPU: {torch.cuda.get_device_name()}, 2^{options.gpu_power} elements.")
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(2**options.gpu_power, dtype=dtype, device="cuda")
            results.append(measure_gpu(x, gpu_seconds, options.rounds))
    else:
        print("GPU: none here, so its targets were not measured.")
    timings, targets = (
        [line for part in parts for line in part] for parts in zip(*results, strict=True)
    )
    print_table(["Case", "Work", "ms", "GB/s", "Error"], timings)
    print_table(["Case", "l1_cost", "Measured", "Target", ""], targets)


if __name__ == "__main__":
    main()
