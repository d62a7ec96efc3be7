"""The caller's side of a mirror: it passes from one call to the next, if that comes soon."""

import time
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from hetero.split.calling.messages import Mirrored
from hetero.split.calling.mirror import Mirror
from hetero.split.calling.modes import Modes
from hetero.split.results.kept_results import Claim, KeptResults

_IDLE_SECONDS = 0.05  # a mirror keeps the caller's objects alive, and so their tensors
_claim_of = attrgetter("source.claim")  # None once the tensor has been read


class HeldMirror(NamedTuple):
    mirror: Mirror
    claim: Claim
    is_inference: bool
    expires: float


class MirrorSlot:
    """A call takes the mirror out, so one that fails or overlaps another leaves none behind."""

    def __init__(self, results: KeptResults, address: str) -> None:
        self._results = results
        self._address = address
        self._slot: deque[HeldMirror] = deque(maxlen=1)
        slot = self._slot  # the driver's thread must not keep the model alive
        results.workers.caller.at_each_tick.append(lambda: _expire(slot))

    def take(
        self, arguments: Sequence[Any], claims: list[Claim], modes: Modes
    ) -> HeldMirror | None:
        """The last call's, if the worker's copies of these arguments are still right."""
        held = _pop(self._slot)
        if held is None or modes.has_grad or modes.is_inference != held.is_inference:
            return None
        if not held.mirror.is_for(arguments) or held.mirror.changed():
            return None
        claims += (own := list(map(_claim_of, held.mirror.tensors)))
        return held if all(own) else None

    def clear(self) -> None:
        self._slot.clear()

    def put(
        self,
        told: Mirrored,
        old: HeldMirror | None,
        arguments: Sequence[Any],
        changed: list[Any],
        modes: Modes,
    ) -> None:
        """Do as the worker has done, once the call's changes have been repeated here."""

        def stay(tensors: Sequence[Any]) -> bool:
            return self._results.claim(tensors, [])

        mirror: Mirror | None
        if old is not None and old.claim.handle == told.handle:
            mirror, claim = old.mirror if old.mirror.follow(changed, stay) else None, old.claim
        else:
            claim = Claim(self._results.workers, self._address, told.handle)
            mirror = Mirror.around([arguments[place] for place in told.roots], stay)
        if mirror and (len(mirror.objects), len(mirror.tensors)) == (told.objects, told.tensors):
            expires = time.monotonic() + _IDLE_SECONDS
            self._slot.append(HeldMirror(mirror, claim, modes.is_inference, expires))


def _pop(slot: deque[HeldMirror]) -> HeldMirror | None:
    try:
        return slot.pop()
    except IndexError:
        return None


def _expire(slot: deque[HeldMirror]) -> None:
    if any(held.expires < time.monotonic() for held in list(slot)):
        slot.clear()
