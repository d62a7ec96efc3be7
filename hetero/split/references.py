"""Tensors that a worker holds on the caller's behalf, and the caller's cached copies of them.

A reference follows the memory, not the name: once a gradient is cleared or a buffer replaced, it
goes on giving the old one, as a kept tensor does in one process.
"""

import threading
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hetero.actors.weights import Shelf
from hetero.adapters import adapt
from hetero.engine.shelves import loads
from hetero.split.calls import Held

if TYPE_CHECKING:
    from hetero.split.store import Store


class Reference:
    """The worker lets go of the tensor when this object dies."""

    def __init__(self, store: "Store", name: str, held: Held) -> None:
        self.store = store
        self.name = name
        self.held = held
        self.caches: weakref.WeakValueDictionary[torch.device, Cache]
        self.caches = weakref.WeakValueDictionary()
        self._local: list[Cache] = []
        self._lock = threading.Lock()
        weakref.finalize(self, store.team.release_later(), (store.address, held.key))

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
        key, info, layout, _ = self.held
        with torch.inference_mode(False), torch.no_grad():
            if layout is not torch.strided:
                return _refilled(into, adapt(self.store.look("held.whole", key), device))
            values = torch.empty(info[1], dtype=info[0], device=device) if into is None else into
            for load in loads({key: info}):
                Shelf({key: values.data}).write(load, self.store.look("held.read", load))
            return values

    def write(self, values: Tensor, raises_version: bool) -> None:
        key, info, layout, _ = self.held
        try:
            if layout is not torch.strided:
                self.store.look("held.write_whole", key, values)
                return
            for load in loads({key: info}):
                self.store.look("held.write", load, Shelf({key: values}).read(load), raises_version)
        finally:
            self.store.team.note_change()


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
        reference, store = self.reference, self.reference.store
        store.exports.write_back(reference)
        with self._lock:
            epoch = store.team.epoch
            if epoch == self._epoch:
                return
            self.values = self._given = reference.read(self._device, self._given)
            version = store.look("held.version", reference.held.key)
            if self._remote_version not in (None, version):  # graphs that saved it must object
                torch.autograd.graph.increment_version(self.values)
            self._epoch, self._remote_version = epoch, version
            self._local_version = self.values._version

    def write_back(self) -> None:
        """A change through `.data` is hidden from autograd on the worker as it is here."""
        if self.is_local:
            return
        reference = self.reference
        with self._lock:
            self._epoch = None  # if the write fails, the next use sees the worker's values
            version, self._local_version = self._local_version, self.values._version
            reference.write(self.values, raises_version=version != self._local_version)
            if version != self._local_version:
                self._remote_version = reference.store.look("held.version", reference.held.key)


def _refilled(old: Tensor | None, new: Tensor) -> Tensor:
    """Views of a sparse tensor's values outlive this, unless their number has changed."""
    if old is None or old._nnz() != new._nnz():
        return new
    old._indices().data.copy_(new._indices())
    old._values().data.copy_(new._values())
    return old._coalesced_(False)
