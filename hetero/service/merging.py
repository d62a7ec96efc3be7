"""Tests on real requests whether a pipeline gives the same answers when they are merged."""

import asyncio
import logging

from hetero.data.batches import Batch
from hetero.errors import HeteroError
from hetero.pipeline.rows import RowSafety, Verdict

logger = logging.getLogger(__name__)


class MergeValidator:
    """For requests whose spec does not show whether their rows affect each other.

    Until a trial has compared merged answers with separate ones, the batcher runs such requests
    one by one. Only those that succeed go into the trial, so a bad request cannot spoil it.
    """

    def __init__(self, safety: RowSafety, verdict: Verdict) -> None:
        self.verdict = verdict
        self._safety = safety
        self._trial: asyncio.Future[None] | None = None

    def allows(self, merged: Batch, rows: int) -> bool:
        """Whether an earlier trial covers this batch, so that it may run merged."""
        verdict = self.verdict
        return not (verdict.mixing or verdict.needs_trial(merged, rows))

    def start_trial(self, answered: list[Batch]) -> None:
        """In a thread, on the inputs of requests that succeeded alone. One trial runs at a time."""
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
