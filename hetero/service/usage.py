"""What a served pipeline has done, for metrics and statistics."""

import time
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Usage:
    """Inference requests. `batches` counts good runs by their rows; times are in seconds."""

    answered: int = 0
    answered_seconds: float = 0.0
    failed: int = 0
    failed_seconds: float = 0.0
    last_request: float = 0.0
    batches: Counter[int] = field(default_factory=Counter)

    def record(self, count: int, seconds: float, *, answered: bool) -> None:
        self.last_request = time.time()
        if answered:
            self.answered += count
            self.answered_seconds += seconds
        else:
            self.failed += count
            self.failed_seconds += seconds
