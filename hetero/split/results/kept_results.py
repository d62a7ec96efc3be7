"""The caller's account of the results that a split model's workers keep for it."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from hetero.adapters import adapt
from hetero.split.results.held import HeldTensors, KeepRule
from hetero.split.results.kept_tensors import Kept, KeptTensor, Source
from hetero.split.workers.parts import PartWorkers
from hetero.worker.tasks.schedule import Direction

# A result up to this size comes back at once, since a handle would cost as much.
SMALL_BYTES = 2048
# A program that only collects its results must not fill a GPU with them.
MOST_UNUSED_BYTES = 1 << 30

Maker = tuple[tuple[str, ...], Direction]
"""The paths of the modules whose call made a result."""
Origin = tuple[Maker, int]
"""With the result's place among that call's."""


class KeptResults:
    def __init__(self, workers: PartWorkers) -> None:
        self.workers = workers
        self.unused_bytes = 0  # of those that have been neither read nor passed on
        self._sources: weakref.WeakSet[_OnWorker] = weakref.WeakSet()
        self._needed: dict[Maker, tuple[int, ...]] = {}

    def rule_for(self, maker: Maker) -> KeepRule:
        may_keep = self.workers.keeps_results and self.unused_bytes < MOST_UNUSED_BYTES
        return KeepRule(SMALL_BYTES if may_keep else None, self._needed.get(maker, ()))

    def tensor(self, result: Tensor | Kept, device: torch.device, origin: Origin) -> Tensor:
        if not isinstance(result, Kept):
            return result
        source = _OnWorker(self, result, device, origin)
        self._sources.add(source)
        return KeptTensor.of(source, result.requires_grad)

    def note_passed_to(self, address: str, arguments: Iterable[Any]) -> None:
        """One that is only an item of an argument, as in a cache, may never be used there."""
        for argument in arguments if self.workers.learns_to_send else ():
            source = argument.source if type(argument) is KeptTensor else None
            if type(source) is _OnWorker and source.kept.address != address:
                self.note_needed(source.origin)

    def note_needed(self, origin: Origin) -> None:
        """Outside the worker that made it."""
        maker, place = origin
        if self.workers.learns_to_send and place not in (known := self._needed.get(maker, ())):
            self._needed[maker] = (*known, place)

    def to_send(self, tensor: Tensor, claims: "list[Claim]") -> Tensor | Kept:
        """The tensor, or else its handle, which is valid for as long as `claims` lives."""
        if type(tensor) is KeptTensor and self.claim([tensor], claims):
            return replace(tensor.source.kept, requires_grad=tensor.requires_grad)
        return tensor

    def claim(self, tensors: Iterable[Any], claims: "list[Claim]") -> bool:
        """Whether these workers still hold all of these. Their claims are added to `claims`."""
        for tensor in tensors:
            source = tensor.source if type(tensor) is KeptTensor else None
            if type(source) is not _OnWorker or source.results is not self:
                return False
            if (claim := source.claim) is None:
                return False
            claims.append(claim)
            source.note_use()
        return True

    def read_all(self, address: str) -> None:
        """Those that this worker keeps."""
        for source in list(self._sources):
            if source.kept.address == address:
                source.read()


class Claim:
    """The worker lets go of what it holds under the handle when this object dies."""

    def __init__(self, workers: PartWorkers, address: str, handle: int) -> None:
        self.handle = handle
        self._address = address
        self._release = workers.caller.release_later

    def __del__(self) -> None:
        self._release(self.handle, self._address)


class _OnWorker(Source):
    def __init__(
        self, results: KeptResults, kept: Kept, device: torch.device, origin: Origin
    ) -> None:
        super().__init__(kept, device)
        self.origin = origin
        self.results: KeptResults | None = results
        self.claim: Claim | None = Claim(results.workers, kept.address, kept.handle)
        self._unused_bytes = kept.memory
        results.unused_bytes += kept.memory

    def note_use(self) -> None:
        if self._unused_bytes and (results := self.results) is not None:
            results.unused_bytes -= self._unused_bytes
            self._unused_bytes = 0

    __del__ = note_use

    def read(self) -> Tensor:
        values = super().read()
        self.note_use()
        self.results = self.claim = None
        return values

    def _fetch(self) -> Tensor:
        results, claim = self.results, self.claim
        if results is None or claim is None:  # another thread has just read it
            return super().read()
        results.note_needed(self.origin)
        with results.workers.explaining_absence():
            call = results.workers.caller.call(self.kept.address, HeldTensors.whole, claim.handle)
            return adapt(call.wait().detach(), self.device)
