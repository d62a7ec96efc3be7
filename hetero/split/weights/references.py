"""Tensors that a worker holds on the caller's behalf, and the caller's cached copies of them.

A reference follows the memory, not the name: once a gradient is cleared or a buffer replaced, it
goes on giving the old one, as a kept tensor does in one process.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from hetero import compat
from hetero.adapters import adapt
from hetero.split.results.held import Held, HeldTensors, alone
from hetero.split.weights.exports import Exports
from hetero.split.workers.parts import PartWorkers
from hetero.storage.state_dicts import chunks

P = ParamSpec("P")
Result = TypeVar("Result")


class Reference:
    """The worker lets go of the tensor when this object dies."""

    def __init__(
        self, workers: PartWorkers, address: str, exports: Exports, name: str, held: Held
    ) -> None:
        self.workers = workers
        self.exports = exports
        self.address = address
        self.name = name
        self.held = held
        self.caches: weakref.WeakValueDictionary[torch.device, Cache]
        self.caches = weakref.WeakValueDictionary()
        self._local: list[Cache] = []
        self._lock = threading.Lock()
        weakref.finalize(self, workers.caller.release_later, held.handle, address)

    def cache(self, device: torch.device, values: Tensor | None = None) -> "Cache":
        """The one copy on that device, which all views share. It may take over `values`."""
        with self._lock:
            cache = self.caches.get(device)
            if cache is None:
                cache = self.caches[device] = Cache(self, device, values)
            return cache

    def keep_local(self, cache: "Cache") -> None:
        """The worker is about to end, so the copy becomes the tensor itself."""
        cache.is_local = True
        self._local.append(cache)

    def read(self, device: torch.device, into: Tensor | None = None) -> Tensor:
        """`into` is refilled with no trace for autograd."""
        dtype, shape = self.held.info
        with torch.inference_mode(False), torch.no_grad():
            if self.held.layout is not torch.strided:
                return _refilled(into, adapt(self._call(HeldTensors.whole), device))
            values = torch.empty(shape, dtype=dtype, device=device) if into is None else into
            target = alone(values.data)
            for chunk in chunks(target.describe()):
                target.write(chunk, self._call(HeldTensors.read, chunk))
            return values

    def write(self, values: Tensor, raises_version: bool) -> None:
        self.workers.before_write(self.address, self.name)
        try:
            if self.held.layout is not torch.strided:
                self._call(HeldTensors.write_whole, values)
                return
            source = alone(values)
            for chunk in chunks(source.describe()):
                self._call(HeldTensors.write, chunk, source.read(chunk), raises_version)
        finally:
            self.workers.note_change()

    def version(self) -> int:
        return self._call(HeldTensors.version)

    def _call(
        self,
        method: Callable[Concatenate[HeldTensors, int, P], Result],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Result:
        """The caller's copies of tensors are neither written back for it, nor outdated."""
        with self.workers.explaining_absence():
            caller = self.workers.caller
            return caller.call(self.address, method, self.held.handle, *args, **kwargs).wait()


class Cache:
    """A copy that is fetched again before any use, if the workers have done anything since."""

    values: Tensor

    def __init__(self, reference: Reference, device: torch.device, values: Tensor | None) -> None:
        self.reference = reference
        self.is_local = False
        self._device = device
        self._given = values
        self._epoch: int | None = None
        self._remote_version: int | None = None
        self._local_version = 0
        self._lock = threading.Lock()

    def refresh(self) -> None:
        if self.is_local:
            return
        reference = self.reference
        reference.exports.write_back(reference)
        with self._lock:
            epoch = reference.workers.epoch
            if epoch == self._epoch:
                return
            self.values = self._given = reference.read(self._device, self._given)
            version = reference.version()
            if self._remote_version not in (None, version):  # graphs that saved it must object
                torch.autograd.graph.increment_version(self.values)
            self._epoch, self._remote_version = epoch, version
            self._local_version = compat.version_of(self.values)

    def write_back(self) -> None:
        """A change through `.data` is hidden from autograd on the worker as it is here."""
        if self.is_local:
            return
        reference = self.reference
        with self._lock:
            self._epoch = None  # if the write fails, the next use sees the worker's values
            version, self._local_version = self._local_version, compat.version_of(self.values)
            reference.write(self.values, raises_version=version != self._local_version)
            if version != self._local_version:
                self._remote_version = reference.version()


def _refilled(old: Tensor | None, new: Tensor) -> Tensor:
    """Views of a sparse tensor's values outlive this, unless their number has changed."""
    if old is None or len(compat.sparse_parts(old)[1]) != len(compat.sparse_parts(new)[1]):
        return new
    for target, source in zip(compat.sparse_parts(old), compat.sparse_parts(new), strict=True):
        target.data.copy_(source)
    return compat.mark_uncoalesced(old)
