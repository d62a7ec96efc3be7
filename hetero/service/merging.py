"""Whether requests may be merged, where that takes a trial."""

import asyncio
import logging
from typing import Any

from hetero.errors import HeteroError
from hetero.pipeline.rows import RowSafety, Verdict

logger = logging.getLogger(__name__)

Values = dict[str, Any]


class Probation:
    """For one kind of request, of which only a trial can tell whether it may be merged.

    A batch that no trial vouches for runs request by request. Those that are answered then make
    up the trial, so a bad request cannot spoil it.
    """

    def __init__(self, safety: RowSafety, verdict: Verdict) -> None:
        self.verdict = verdict
        self._safety = safety
        self._trial: asyncio.Future[None] | None = None

    def allows(self, merged: Values, rows: int) -> bool:
        verdict = self.verdict
        return not (verdict.mixing or verdict.needs_trial(merged, rows))

    def try_with(self, answered: list[Values]) -> None:
        if len(answered) > 1 and self._trial is None and not self.verdict.mixing:
            self._trial = asyncio.get_running_loop().run_in_executor(
                None, self._safety.try_joining, self.verdict, answered
            )
            self._trial.add_done_callback(self._end_trial)

    def _end_trial(self, trial: "asyncio.Future[None]") -> None:
        self._trial = None
        if not trial.cancelled() and (error := trial.exception()) is not None:
            cause = None if isinstance(error, HeteroError) else error
            logger.warning("requests run alone until a trial can end: %s", error, exc_info=cause)


def common_rows(inputs: Values) -> int | None:
    """The number of rows, if all inputs have rows and agree on it."""
    counts = {
        len(value) if isinstance(value, list) else value.shape[0] if value.ndim else None
        for value in inputs.values()
    }
    return counts.pop() if len(counts) == 1 else None
