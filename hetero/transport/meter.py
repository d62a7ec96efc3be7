"""What one process counts about its own work: totals always, and a timeline when asked."""

import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any

MOST_SPANS = 1_000_000
RECENT_SECONDS = 10


@dataclass(slots=True, frozen=True)
class Tally:
    count: int = 0
    total: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.count + other.count, self.total + other.total)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


class RecentValues:
    """The values added in the last `RECENT_SECONDS`, summed by the second."""

    def __init__(self) -> None:
        self._seconds: deque[list[float]] = deque([[0, 0, 0]], maxlen=RECENT_SECONDS + 1)

    def add(self, value: float) -> None:
        now, latest = time.monotonic(), self._seconds[-1]
        if now < latest[0] + 1:
            latest[1] += 1
            latest[2] += value
        else:
            self._seconds.append([now, 1, value])

    def tally(self) -> Tally:
        since, seconds = time.monotonic() - RECENT_SECONDS, list(self._seconds)
        tallies = (Tally(int(count), total) for start, count, total in seconds if start > since)
        return sum(tallies, Tally())


@dataclass(slots=True)
class StageTotals:
    """`calls` and `seconds` cover forward and backward. `recent` has their last ten seconds."""

    calls: int = 0
    seconds: float = 0.0
    recent: Tally = field(default_factory=Tally)
    most_held: int = 0  # micro-batches of one run that awaited backward at once

    def add(self, other: "StageTotals") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.recent += other.recent
        self.most_held = max(self.most_held, other.most_held)


@dataclass(slots=True)
class LinkTotals:
    """`seconds` is the sender's time to encode and hand over. `recent` is as for a stage."""

    kind: str = ""
    messages: int = 0
    bytes: int = 0
    seconds: float = 0.0
    recent: Tally = field(default_factory=Tally)

    def add(self, other: "LinkTotals") -> None:
        self.kind = other.kind
        self.messages += other.messages
        self.bytes += other.bytes
        self.seconds += other.seconds
        self.recent += other.recent


@dataclass(slots=True, frozen=True)
class Span:
    name: str
    start: float  # seconds since the epoch
    seconds: float
    details: dict[str, int]


@dataclass
class Reading:
    """A meter's totals, and the spans since its last reading. Links are by their target."""

    stages: dict[int, StageTotals] = field(default_factory=dict)
    links: dict[str, LinkTotals] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    memory: int = 0
    taken: float = 0.0  # by the clock of the process that was read

    def after(self, earlier: "Reading") -> "Reading":
        """These totals, counted on from those of a process whose place this one took."""
        stages = {index: replace(old, recent=Tally()) for index, old in earlier.stages.items()}
        links = {target: replace(old, recent=Tally()) for target, old in earlier.links.items()}
        for index, stage in self.stages.items():
            stages.setdefault(index, StageTotals()).add(stage)
        for target, link in self.links.items():
            links.setdefault(target, LinkTotals()).add(link)
        return Reading(stages, links)


class Meter:
    """`started` is always a value of `time.perf_counter()`.

    Count work before sending its result: the receiver may ask for a reading before the sender
    runs again.
    """

    def __init__(self, traces: bool = False) -> None:
        self._stages: defaultdict[int, StageTotals] = defaultdict(StageTotals)
        self._links: defaultdict[str, LinkTotals] = defaultdict(LinkTotals)
        self._recent: defaultdict[int | str, RecentValues] = defaultdict(RecentValues)
        self._spans: deque[Span] | None = deque(maxlen=MOST_SPANS) if traces else None
        self._reading = threading.Lock()

    def count_stage(
        self, stage: int, direction: str, run: int, micro_batch: int, started: float, ended: float
    ) -> None:
        seconds = ended - started
        totals = self._stages[stage]
        totals.calls += 1
        totals.seconds += seconds
        self._recent[stage].add(seconds)
        if self._spans is not None:
            name = f"stage {stage} {direction}"
            self.note(name, started, ended, run=run, micro_batch=micro_batch)

    def count_held(self, stage: int, held: int) -> None:
        totals = self._stages[stage]
        totals.most_held = max(totals.most_held, held)

    def count_link(self, target: str, kind: str, size: int) -> None:
        totals = self._links[target]
        totals.kind = kind
        totals.messages += 1
        totals.bytes += size

    def time_link(self, target: str, size: int, started: float) -> None:
        seconds = time.perf_counter() - started
        self._links[target].seconds += seconds
        self._recent[target].add(seconds)
        if self._spans is not None:
            self.note(f"send to {target}", started, bytes=size)

    def note(self, name: str, started: float, ended: float | None = None, **details: int) -> None:
        """Add a span to the timeline. It ends now, unless `ended` says otherwise."""
        if self._spans is not None:
            now = time.perf_counter()
            start = time.time() - (now - started)
            self._spans.append(Span(name, start, (ended or now) - started, details))

    def totals(self) -> Reading:
        with self._reading:  # so that a later reading never has lower totals
            return Reading(
                self._copy(self._stages), self._copy(self._links), taken=time.monotonic()
            )

    def read(self) -> Reading:
        """The totals, and the spans, which it takes away."""
        reading, spans = self.totals(), self._spans or deque()
        with self._reading:
            reading.spans = [spans.popleft() for _ in range(len(spans))]
        return reading

    def _copy(self, table: dict[Any, Any]) -> dict[Any, Any]:
        return {
            key: replace(totals, recent=self._recent[key].tally())
            for key, totals in list(table.items())
        }
