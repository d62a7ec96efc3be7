"""hetero's idle CPU, and its memory over many calls.

Usage: python -m peers.soak_chain RESULT_FILE IDLE_SECONDS SMALL_CALLS LARGE_CALLS
"""

import sys
import time
from pathlib import Path

import psutil
import torch
from torch import Tensor

import hetero
from peers.chains import AddOne, chain_spec
from peers.process import hand_in

SAMPLES = 10


class AddOneUnlessNegative(AddOne):
    def forward(self, x: Tensor) -> Tensor:
        if x[0] < 0:
            raise ValueError("the first element is negative")
        return super().forward(x)


def idle_percent(workers: dict[str, psutil.Process], seconds: float) -> dict[str, float]:
    for process in workers.values():
        process.cpu_percent()
    time.sleep(seconds)
    return {name: process.cpu_percent() for name, process in workers.items()}


def memory_over_calls(
    pipeline: hetero.Pipeline, processes: dict[str, psutil.Process], size: int, calls: int
) -> dict[str, list[int]]:
    """Each process's resident bytes, after every tenth of the calls."""
    good = torch.ones(size // 4, requires_grad=True)
    bad = torch.full((size // 4,), -10.0, requires_grad=True)
    samples: dict[str, list[int]] = {name: [] for name in processes}
    for call in range(calls):
        match call % 10:
            case 0:
                expect_failure(pipeline, bad)
            case 1 | 2:
                pipeline(x=good)  # Dropped, with no backward to free what the workers hold.
            case 3:
                good.grad = None
                pipeline(x=good)["third"].sum().backward()
                assert good.grad is not None and good.grad[-1] == 1
            case _:
                with torch.no_grad():
                    assert pipeline(x=good)["third"][-1] == 4
        if (call + 1) % max(1, calls // SAMPLES) == 0:
            for name, process in processes.items():
                samples[name].append(process.memory_info().rss)
    return samples


def expect_failure(pipeline: hetero.Pipeline, x: Tensor) -> None:
    try:
        pipeline(x=x)
    except hetero.HeteroError as error:
        assert "negative" in str(error), error
    else:
        raise AssertionError("the last module should have raised")


def main(result_file: str, idle_seconds: str, small_calls: str, large_calls: str) -> None:
    with hetero.Pipeline(chain_spec("peers.soak_chain:AddOneUnlessNegative")) as pipeline:
        workers = {worker["name"]: psutil.Process(worker["pid"]) for worker in pipeline.workers()}
        processes = {"caller": psutil.Process(), **workers}
        result = {
            "small": memory_over_calls(pipeline, processes, 4 << 10, int(small_calls)),
            "large": memory_over_calls(pipeline, processes, 64 << 20, int(large_calls)),
            "idle": idle_percent(workers, float(idle_seconds)),
        }
        hand_in(Path(result_file), result)


if __name__ == "__main__":
    main(*sys.argv[1:])
