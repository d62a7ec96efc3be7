"""Waiting for a cluster to make room, with the demand in its autoscaler's sight."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hetero.actors.cluster import Connection
from hetero.actors.reservation import Claim, Demand
from hetero.errors import PlacementError, UnavailableError
from hetero.scheduler import Resources, WorkerRequest, demand
from hetero.scheduler.placement import apply_fallback

logger = logging.getLogger(__name__)

Placed = TypeVar("Placed")

_SETTLE_SECONDS = 1.0  # Ray's view of free resources lags behind what has just been released
_LOOK_SECONDS = 0.25
_REMIND_SECONDS = 30.0

shutting_down = threading.Event()
"""A program sets this on its way out, to end the waits of pipelines that it cannot close yet."""


@dataclass(frozen=True)
class WaitLimits:
    """Seconds to wait for room, and for a cluster's first GPU before `fallback: cpu` applies."""

    room: float = 0.0
    first_gpu: float = 0.0
    check_open: Callable[[], None] = lambda: None  # raises to end the wait


def wait_for_room(
    connection: Connection,
    owner: str,
    requests: Sequence[WorkerRequest],
    fallback: str | None,
    fit: Callable[[Resources], Placed],
    limits: WaitLimits,
    copies: int = 1,
) -> Placed:
    """The result of `fit` once it raises no `PlacementError`. `owner` is named in the log."""
    began = time.monotonic()
    first_gpu = 0.0 if connection.is_embedded else limits.first_gpu
    uses_gpu = any(request.device != "cpu" for request in requests)
    with contextlib.closing(_PendingDemand(owner, limits.room)) as pending:
        while True:
            resources = connection.resources()
            waited = time.monotonic() - began
            has_gpu = any(node.gpus for node in resources.nodes)
            awaits_gpu = uses_gpu and not has_gpu and waited < first_gpu
            try:
                if not awaits_gpu:
                    return fit(resources)
            except PlacementError as refusal:
                if waited > max(limits.room, _SETTLE_SECONDS):
                    raise _after_waiting(refusal, limits.room) from None
            if limits.room > 0:
                falls_back = fallback is not None and not awaits_gpu
                asked = apply_fallback(requests, resources, fallback) if falls_back else requests
                pending.ask_for(demand(asked) * copies, waited)
            time.sleep(_LOOK_SECONDS)
            limits.check_open()
            if shutting_down.is_set():
                raise UnavailableError(f"{owner} stopped waiting for nodes, as the program ends")


def _after_waiting(refusal: PlacementError, seconds: float) -> PlacementError:
    if seconds == 0:
        return refusal
    return PlacementError(
        f"after {round(seconds, 1):g} s of waiting for nodes, {refusal}", refusal.field
    )


class _PendingDemand:
    """An autoscaler adds nodes only for work that is pending, so a claim stays pending."""

    def __init__(self, owner: str, seconds: float) -> None:
        self._owner = owner
        self._seconds = seconds
        self._wanted: Demand = []
        self._claim: Claim | None = None
        self._next_reminder = 0.0

    def ask_for(self, wanted: Demand, waited: float) -> None:
        if wanted != self._wanted:
            self.close()
            self._wanted, self._next_reminder = wanted, waited
        if self._claim is None:
            self._claim = Claim(wanted)
        elif self._claim.is_granted():
            self.close()  # It now holds the very room that the next look must find free.
        if waited >= self._next_reminder:
            self._next_reminder = waited + _REMIND_SECONDS
            logger.warning(
                "%s waits up to %.0f s for nodes with room for %s",
                self._owner,
                self._seconds - waited,
                _in_words(wanted),
            )

    def close(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()


def _in_words(wanted: Demand) -> str:
    """Such as "2 × (0.05 CPU), 1 × (0.05 CPU, 0.1 GPU, zone=a)"."""
    kinds = Counter(
        ", ".join(
            [f"{amount:g} {name}" for name, amount in amounts.items()]
            + [f"{label}={value}" for label, value in selector.items()]
        )
        for amounts, selector in wanted
    )
    return ", ".join(f"{count} × ({kind})" for kind, count in kinds.items())
