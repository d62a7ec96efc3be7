"""Arguments that a worker keeps from one call to the next, so that they need not be pickled again.

A generation cache is passed to every block, and each changes one small part of it. Its tensors stay
on the worker anyway, but sending its hundred objects would take longer than the block does. So both
sides list those objects in the same order, and a call then names them by number. This is only a
saving: whenever the caller has changed or read a part, the argument crosses anew.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hetero.split.calling.messages import Mirrored
from hetero.split.results.kept_results import Claim, KeptResults
from hetero.split.sharing.changes import Contents, Fingerprint, are_identical

_CONSTANTS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_IDLE_SECONDS = 0.05  # a mirror keeps the caller's objects alive, and so their tensors
_claim_of = attrgetter("source.claim")  # None once the tensor has been read


class _Part:
    """One list, dict or plain object, and what it holds directly or in tuples."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.contents = Contents.of(value)
        self.tensors: list[Tensor] = []
        self.children: list[Any] = []
        self._sort([*self.contents.items, *self.contents.attributes.values()])

    def _sort(self, items: Iterable[Any]) -> None:
        for item in items:
            if type(item) in _CONSTANTS:
                continue
            if isinstance(item, Tensor):
                self.tensors.append(item)
            elif isinstance(item, tuple) and not hasattr(item, "__dict__"):
                self._sort(item)
            elif not isinstance(item, type | Enum):
                self.children.append(item)


Stay = Callable[[list[Tensor]], bool]
"""Whether all these tensors stay on workers. A mirror can hold no other kind."""


class Mirror:
    def __init__(self, roots: list[Any], parts: dict[int, _Part]) -> None:
        self.roots = roots
        self.objects = [part.value for part in parts.values()]
        self._parts = parts
        self._fingerprint = Fingerprint(self.objects)
        self._list_tensors()

    @classmethod
    def around(cls, arguments: Iterable[Any], stay: Stay) -> "Mirror | None":
        """Of those arguments that hold tensors, and are plain enough to be alike on both sides."""
        roots: list[Any] = []
        parts: dict[int, _Part] = {}
        for argument in {id(argument): argument for argument in arguments}.values():
            found = _parts_of(argument, stay)
            if any(part.tensors for part in found.values()):
                roots.append(argument)
                parts |= found
        return cls(roots, parts) if roots else None

    def contents(self) -> list[Any]:
        """All that a call names by number."""
        return self.tensors + self.objects

    def is_for(self, arguments: Iterable[Any]) -> bool:
        return set(map(id, self.roots)) <= set(map(id, arguments))

    def changed(self) -> list[Any]:
        parts = {self._parts[id(suspect)]: None for suspect in self._fingerprint.suspects()}
        return [part.value for part in parts if not part.contents.is_same(Contents.of(part.value))]

    def follow(self, changed: Sequence[Any], stay: Stay) -> bool:
        """Take in the changes to these objects. False if it must be made anew."""
        for value in changed:
            if (old := self._parts.get(id(value))) is not None:
                new = self._parts[id(value)] = _Part(value)
                if not (are_identical(old.children, new.children) and stay(new.tensors)):
                    return False
        self._fingerprint.update([value for value in changed if id(value) in self._parts])
        self._list_tensors()
        return True

    def _list_tensors(self) -> None:
        self.tensors = list(chain.from_iterable([part.tensors for part in self._parts.values()]))


class CallersMirror(NamedTuple):
    mirror: Mirror
    claim: Claim  # on the worker's
    in_inference_mode: bool
    expires: float

    def contents(self) -> list[Any]:
        return self.mirror.contents()


class MirrorSlot:
    """Passes the caller's mirror from one call to the next, if that comes soon.

    A call takes the mirror out, so one that fails or overlaps another leaves none behind.
    """

    def __init__(self, results: KeptResults, address: str) -> None:
        self._results = results
        self._address = address
        self._slot: deque[CallersMirror] = deque(maxlen=1)
        slot = self._slot  # the driver's thread must not keep the model alive
        results.workers.caller.at_each_tick.append(lambda: _expire(slot))

    def take(
        self, arguments: Sequence[Any], claims: list[Claim], has_grad: bool, in_inference_mode: bool
    ) -> CallersMirror | None:
        """The last call's, if the worker's copies of these arguments are still right."""
        try:
            last = self._slot.pop()
        except IndexError:
            return None
        if has_grad or in_inference_mode != last.in_inference_mode:
            return None
        if not last.mirror.is_for(arguments) or last.mirror.changed():
            return None
        claims += (own := list(map(_claim_of, last.mirror.tensors)))
        return last if all(own) else None

    def put(
        self,
        told: Mirrored,
        old: CallersMirror | None,
        arguments: Sequence[Any],
        changed: list[Any],
        in_inference_mode: bool,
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
            self._slot.append(CallersMirror(mirror, claim, in_inference_mode, expires))

    def clear(self) -> None:
        self._slot.clear()


def _expire(slot: deque[CallersMirror]) -> None:
    if any(waiting.expires < time.monotonic() for waiting in list(slot)):
        slot.clear()


def _parts_of(argument: Any, stay: Stay) -> dict[int, _Part]:
    """Nothing, if any part cannot be mirrored."""
    parts, waiting = {}, [argument]
    while waiting:
        value = waiting.pop()
        if id(value) in parts:
            continue
        if not _is_plain(value.__class__):
            return {}
        part = parts[id(value)] = _Part(value)
        if not stay(part.tensors):
            return {}
        waiting += part.children
    return parts


@lru_cache(maxsize=256)
def _is_plain(kind: Any) -> bool:
    """Whether all of its state is in its items or its `__dict__`, and is pickled as it is."""
    if kind in (list, dict):
        return True
    methods = "__new__", "__reduce__", "__reduce_ex__", "__getstate__"
    return (
        all(getattr(kind, name) is getattr(object, name) for name in methods)
        and not (hasattr(kind, "__setstate__") or getattr(kind, "__slots__", None))
        and kind.__dictoffset__ != 0
    )
