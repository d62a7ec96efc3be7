"""What a pipeline's processes do while some work goes through it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from hetero.pipeline.pipeline import Pipeline
from hetero.transport.meter import LinkTotals, Reading, StageTotals
from hetero.transport.transport import CALLER_ADDRESS
from hetero.tuning.profiler import ModuleTotals, Profiler, Usage, read_usage, start_profiler


@dataclass
class WorkerUse:
    """Seconds, summed over a worker's replicas."""

    working: float = 0.0  # in its stages and its sends, by the clock
    queued: float = 0.0  # for a core that other processes had
    thread_cpu: float = 0.0
    process_cpu: float = 0.0


@dataclass
class Observation:
    """Seconds by worker, by stage and by a link's two workers. Modules have the plan's names."""

    workers: defaultdict[str, WorkerUse] = field(default_factory=lambda: defaultdict(WorkerUse))
    stages: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    links: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    modules: list[tuple[str, ModuleTotals]] = field(default_factory=list)  # of each replica
    usages: dict[str, Usage] = field(default_factory=dict)  # at the end, of one replica each
    caller_cpu: float = 0.0
    batches: int = 0  # for the observer to set


@contextlib.contextmanager
def observing(
    pipeline: Pipeline,
    references: Sequence[str] = (),
    threads: int | None = None,
    counts_bytes: bool = False,
) -> Iterator[Observation]:
    """It is filled in when the block ends. Modules are measured only if `references` are given."""
    driver, seen = pipeline.driver, Observation()
    addresses = list(chain(*driver.replicas))
    driver.call_each(addresses, start_profiler, references, threads, counts_bytes)
    try:
        before, own = driver.call_each(addresses, read_usage), driver.workers.transport.meter
        own_before, started = own.totals(), time.process_time()
        yield seen
        seen.caller_cpu = time.process_time() - started
        _add_meter(seen, CALLER_ADDRESS, own_before, own.totals())
        after = driver.call_each(addresses, read_usage)
    finally:
        totals = driver.call_each(addresses, Profiler.stop)
    seen.modules = [item for each in totals for item in each.items()]
    for address, first, last in zip(addresses, before, after, strict=True):
        name = _worker_at(address)
        use, seen.usages[name] = seen.workers[name], last
        use.working += _add_meter(seen, name, first.meter, last.meter)
        use.queued += last.queued_seconds - first.queued_seconds
        use.thread_cpu += last.thread_seconds - first.thread_seconds
        use.process_cpu += last.process_seconds - first.process_seconds


def _worker_at(address: str) -> str:
    return address.partition("#")[0]


def _add_meter(seen: Observation, source: str, first: Reading, last: Reading) -> float:
    """Gives the seconds that it added."""
    added = 0.0
    for index, stage in last.stages.items():
        seconds = stage.seconds - first.stages.get(index, StageTotals()).seconds
        seen.stages[index] += seconds
        added += seconds
    for target, link in last.links.items():
        seconds = link.seconds - first.links.get(target, LinkTotals()).seconds
        seen.links[source, _worker_at(target)] += seconds
        added += seconds
    return added
