"""Shares tables among threads. One table's operators are too short to be shared one by one."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch

Job = Callable[[], object]
RunJobs = Callable[[Sequence[Job]], None]

_MOST_THREADS = 8  # they all need the interpreter between operators
_helpers = ThreadPoolExecutor(_MOST_THREADS - 1, "hetero-tables")


def one_by_one(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job()


def side_by_side(jobs: Sequence[Job]) -> None:
    """On as many threads as torch has, each with a job to itself. None outlasts an error."""
    threads, waiting, helping = torch.get_num_threads(), deque(jobs), []
    count = min(threads, len(jobs), _MOST_THREADS)
    if count < 2:
        one_by_one(jobs)
        return

    def take_next() -> Job | None:
        with contextlib.suppress(IndexError):
            return waiting.popleft()
        return None

    def work() -> None:
        if torch.get_num_threads() != 1:  # each thread has a number of its own
            torch.set_num_threads(1)
        while job := take_next():
            job()

    try:
        for _ in range(count - 1):
            helping.append(_helpers.submit(work))
        work()
    finally:
        waiting.clear()
        wait(helping)
        torch.set_num_threads(threads)
    for helper in helping:
        helper.result()
