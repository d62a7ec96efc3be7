"""What a served pipeline has done, for metrics and statistics."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hetero.transport.meter import RecentValues

FIRST_TOKEN_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, math.inf)


@dataclass
class Phases:
    """Seconds spent on merging and sending, in the workers, and on splitting the outputs."""

    input: float = 0.0
    infer: float = 0.0
    output: float = 0.0

    def add(self, input: float, infer: float, output: float, times: int = 1) -> None:
        self.input += input * times
        self.infer += infer * times
        self.output += output * times


@dataclass(eq=False)
class Usage:
    """Inference requests. `batches` counts good runs by their rows; times are in seconds.

    One lasts from a pipeline's creation to its deletion, through any replacements.
    """

    created: float = field(default_factory=time.time)
    answered: int = 0
    answered_seconds: float = 0.0
    failed: int = 0
    failed_seconds: float = 0.0
    last_request: float = 0.0
    batches: Counter[int] = field(default_factory=Counter)
    recent_batches: RecentValues = field(default_factory=RecentValues)
    queue_seconds: float = 0.0
    phases_of_requests: Phases = field(default_factory=Phases)
    phases_by_rows: defaultdict[int, Phases] = field(default_factory=lambda: defaultdict(Phases))
    prompt_tokens: int = 0  # from here on, of the chat routes
    generated_tokens: int = 0
    recent_tokens: RecentValues = field(default_factory=RecentValues)
    first_tokens: Counter[float] = field(default_factory=Counter)  # by the bound of their seconds
    first_token_seconds: float = 0.0
    recent_first_tokens: RecentValues = field(default_factory=RecentValues)

    def record_tokens(self, count: int) -> None:
        self.generated_tokens += count
        self.recent_tokens.add(count)

    def record_first_token(self, seconds: float) -> None:
        self.first_tokens[next(bound for bound in FIRST_TOKEN_BOUNDS if seconds <= bound)] += 1
        self.first_token_seconds += seconds
        self.recent_first_tokens.add(seconds)

    def record_run(self, rows: int, requests: int, seconds: float, *times: float) -> None:
        """Count a run that succeeded. `seconds` is the sum of its requests' latencies.

        `times` are when it started, was sent to the workers, came back and ended.
        """
        started, sent, returned, ended = times
        phases = sent - started, returned - sent, ended - returned
        self.last_request = time.time()
        self.answered += requests
        self.answered_seconds += seconds
        self.batches[rows] += 1
        self.recent_batches.add(rows)
        self.queue_seconds += seconds - requests * (ended - started)
        self.phases_of_requests.add(*phases, requests)
        self.phases_by_rows[rows].add(*phases)

    def record_failure(self, seconds: float) -> None:
        """Count a request that got an error, or whose caller left."""
        self.last_request = time.time()
        self.failed += 1
        self.failed_seconds += seconds
