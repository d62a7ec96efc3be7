"""CUDA's streams, events and page locks for the stand-in device, with all work as late as can be.

A kernel or a copy runs only when something waits for it, and its result holds NaN until then. So a
missing wait gives a wrong answer. Importing this changes the process's accelerator.
"""

import contextlib
import ctypes
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

from hetero.transport import buffers
from tests.adapters.stand_in import StandInTensor

run_at_once = StandInTensor.__torch_dispatch__


class Stream:
    def __init__(self, device=None):
        self.queue, self.finished = deque(), 0

    def record_event(self):
        return Event(self, self.finished + len(self.queue))

    def wait_event(self, event):
        self.queue.append(lambda: event.stream.run_until(event.place))

    def wait_stream(self, other):
        Stream.wait_event(self, other.record_event())

    def synchronize(self):
        self.run_until(self.finished + len(self.queue))

    def run_until(self, place):
        while self.finished < place:
            with torch.no_grad():
                self.queue.popleft()()
            self.finished += 1


class Event:
    def __init__(self, stream, place):
        self.stream, self.place = stream, place

    def query(self):
        return self.stream.finished >= self.place

    def synchronize(self):
        self.stream.run_until(self.place)


class Card:
    """`log` tells when each copy to or from locked memory was queued and done."""

    def __init__(self, monkeypatch):
        self.current = self.compute = Stream()
        self.locked = {}  # sizes by address
        self.log = []
        self.can_lock = True
        runtime = SimpleNamespace(cudaHostRegister=self._lock, cudaHostUnregister=self._unlock)
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "stream", self._using)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
        monkeypatch.setattr(StandInTensor, "__torch_dispatch__", classmethod(self._dispatch))
        self._free = buffers._madvise
        monkeypatch.setattr(buffers, "_madvise", self._free_unless_locked)

    @contextlib.contextmanager
    def _using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def _lock(self, address, size, flags):
        assert not any(at < address + size and address < at + n for at, n in self.locked.items())
        if self.can_lock:
            self.locked[address] = size
        return 0 if self.can_lock else 2

    def _unlock(self, address):
        del self.locked[address]
        return 0

    def _check_locked(self, address, size):
        assert any(at <= address and address + size <= at + n for at, n in self.locked.items())

    def _free_unless_locked(self, address, size, advice):
        """Each side maps a buffer at an address of its own, so this goes by the mapped file."""
        assert _place_of(address) not in map(_place_of, self.locked), "locked pages were freed"
        return self._free(address, size, advice)

    def _dispatch(self, cls, operator, types, args=(), kwargs=None):
        def run():
            return run_at_once(operator, types, args, kwargs)

        is_copy = operator is torch.ops.aten.copy_.default
        has_host_side = is_copy and any(each.is_cpu for each in args[:2])
        if operator.is_view:
            return run()
        if has_host_side and args[2:] == (True,):
            return self._copy_later(*args[:2])
        if operator._schema.is_mutable and not has_host_side:
            self.current.queue.append(run)
            return args[0]
        result = None if has_host_side else run()
        if not all(isinstance(each, cls) for each in tree_leaves([result])):  # the host reads it
            self.current.synchronize()
            return run()
        for each in tree_leaves(result):
            each.stored.fill_(torch.nan if each.is_floating_point() else 0)

        def compute():
            for target, value in zip(tree_leaves(result), tree_leaves(run()), strict=True):
                target.stored.copy_(value.stored)

        self.current.queue.append(compute)
        return result

    def _copy_later(self, target, source):
        """Like a copy engine, it knows the host's side by its address alone."""
        direction = "down" if target.is_cpu else "up"
        host, stored = (target, source.stored) if target.is_cpu else (source, target.stored)
        address, size = host.data_ptr(), host.nbytes
        self._check_locked(address, size)

        def copy():
            self._check_locked(address, size)
            ends = (address, stored.data_ptr())
            ctypes.memmove(*ends[:: 1 if direction == "down" else -1], size)
            self.log.append(f"{direction} done")

        self.log.append(f"{direction} queued")
        self.current.queue.append(copy)
        return target


def _place_of(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, offset, _, inode, *_ = line.split()
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= address < end:
                return inode, int(offset, 16) + address - start
    raise AssertionError("locked memory was unmapped")
