"""The meters of a pipeline's processes, put together: as totals, and as a timeline."""

import json
from collections import defaultdict, deque
from collections.abc import Container
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hetero.runtime.worker_group import WorkerGroup
from hetero.storage.tensor_file import writing
from hetero.transport.meter import MOST_SPANS, LinkTotals, Span, StageTotals, Tally

__all__ = ["LinkTotals", "MeterReader", "StageTotals", "Statistics"]


@dataclass(frozen=True)
class Statistics:
    """Totals never fall, even when a worker is replaced. Replicas of a stage count together."""

    stages: dict[int, StageTotals]
    links: dict[tuple[str, str], LinkTotals]  # by source and target address
    memory: dict[str, int]  # resident bytes, by address
    restarts: int

    def after(self, earlier: "Statistics", stages: Container[int]) -> "Statistics":
        """Counted on from those of a pipeline that this one replaced, for the `stages` of both."""
        totals = Statistics(
            deepcopy(self.stages),
            deepcopy(self.links),
            self.memory,
            self.restarts + earlier.restarts,
        )
        for index, stage in earlier.stages.items():
            if index in stages:
                totals.stages.setdefault(index, StageTotals()).add(replace(stage, recent=Tally()))
        for ends, link in earlier.links.items():
            total = totals.links.setdefault(ends, LinkTotals(link.kind))
            total.add(replace(link, kind=total.kind, recent=Tally()))
        return totals


class MeterReader:
    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._spans: defaultdict[str, deque[Span]] = defaultdict(lambda: deque(maxlen=MOST_SPANS))

    def statistics(self, restarts: int, timeout: float = 1.0) -> Statistics:
        statistics = Statistics({}, {}, {}, restarts)
        for address, reading in self._workers.readings(timeout).items():
            self._spans[address] += reading.spans
            if reading.memory:
                statistics.memory[address] = reading.memory
            for target, link in reading.links.items():
                statistics.links[address, target] = link
            for index, stage in reading.stages.items():
                statistics.stages.setdefault(index, StageTotals()).add(stage)
        return statistics

    def write_trace(self, path: Path) -> None:
        """Chrome's trace event format, with one track for each process."""
        self.statistics(0, timeout=10)
        origin = min((span.start for spans in self._spans.values() for span in spans), default=0)
        events: list[dict[str, Any]] = []
        for number, (address, spans) in enumerate(self._spans.items(), 1):
            track = {"pid": number, "tid": number}
            events.append({"ph": "M", "name": "process_name", "args": {"name": address}} | track)
            events += [
                {"ph": "X", "name": span.name, "args": span.details}
                | {"ts": (span.start - origin) * 1e6, "dur": span.seconds * 1e6}
                | track
                for span in spans
            ]
        with writing(path):
            path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
