"""torch.distributed.pipelining, one process a stage, taking steps when it is told to."""

import contextlib
import copy
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from hetero.actors.allocator import ALLOCATOR_ENVIRONMENT

LEARNING_RATE = 0.5
SCHEDULES = {"1F1B": Schedule1F1B, "GPipe": ScheduleGPipe}
_PATIENCE = 300


@contextlib.contextmanager
def torch_pipelining(
    stages: list[nn.Sequential], batch: dict[str, Tensor], micro_batches: int
) -> Iterator[Callable[[str, int], tuple[float, float]]]:
    """Gives a function from a schedule and a number of steps to their seconds and last loss."""
    os.environ.update(ALLOCATOR_ENVIRONMENT, GLOO_SOCKET_IFNAME="lo")
    context = multiprocessing.get_context("spawn")
    pipes = []

    def take_steps(schedule: str, steps: int) -> tuple[float, float]:
        for pipe in pipes:
            pipe.send((schedule, steps))
        if not all(pipe.poll(_PATIENCE) for pipe in pipes):
            raise TimeoutError("a rank of torch.distributed.pipelining does not answer")
        return [pipe.recv() for pipe in pipes][-1]

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for rank, stage in enumerate(stages):
            ours, theirs = context.Pipe()
            arguments = (rank, len(stages), f"{folder}/store", stage, batch, micro_batches, theirs)
            process = context.Process(target=_serve_rank, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(ours)
        yield take_steps


def _serve_rank(
    rank: int,
    ranks: int,
    store: str,
    module: nn.Module,
    batch: dict[str, Tensor],
    micro_batches: int,
    pipe: Connection,
) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    inputs = [batch["x"].clone()] if rank == 0 else []
    target = batch["y"].clone() if rank == ranks - 1 else None
    trainers = {}
    for name, kind in SCHEDULES.items():
        own = copy.deepcopy(module)
        stage = PipelineStage(own, rank, ranks, torch.device("cpu"))
        optimizer = torch.optim.SGD(own.parameters(), LEARNING_RATE)
        trainers[name] = kind(stage, micro_batches, nn.MSELoss()), optimizer
    while True:
        name, steps = pipe.recv()
        schedule, optimizer = trainers[name]
        distributed.barrier()
        started = time.perf_counter()
        for _ in range(steps):
            losses: list[Tensor] = []
            schedule.step(*inputs, target=target, losses=losses, return_outputs=False)
            optimizer.step()
            optimizer.zero_grad()
            loss = sum(each.item() for each in losses) / micro_batches
        distributed.barrier()
        pipe.send((time.perf_counter() - started, loss))
