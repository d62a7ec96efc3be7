"""Shared buffers that one process fills and another reads in place.

A buffer is a memfd, so nothing outlives the two processes. A link has one for each size of frame
that it carries, in powers of two, cut into slots; only pages that are written cost memory. A flag
at the buffer's start says whether a slot is lent: the sender sets it, and the receiver clears it
when the last tensor that views the slot dies. So a slot is reused without a message, and never
under a tensor that someone holds.

Each side has a further flag for a slot that it has page-locked for its GPU. Such a slot's memory is
never given back to the system: the GPU would keep the old pages, and the other side get new ones.
"""

import contextlib
import ctypes
import mmap
import os
import resource
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from hetero.errors import ResourceError, summarize
from hetero.transport.frames import Frame, write_into

SLOTS = 64  # as many as there may be runs under way
TRIM_EVERY = 256  # frames

_libc, _pointer, _size, _int = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_madvise, _mmap, _mremap, _munmap = _libc.madvise, _libc.mmap, _libc.mremap, _libc.munmap
_madvise.argtypes, _munmap.argtypes = (_pointer, _size, _int), (_pointer, _size)
_mmap.argtypes, _mmap.restype = (_pointer, _size, _int, _int, _int, ctypes.c_long), ctypes.c_ssize_t
_mremap.argtypes, _mremap.restype = (_pointer, _size, _size, _int, _pointer), ctypes.c_ssize_t
_MAY_MOVE, _FIXED = 1, 2


class _Buffer:
    """One process's mapping: a page of flags, and then the slots."""

    def __init__(self, descriptor: int, capacity: int, is_sender: bool) -> None:
        # Python's mmap keeps a descriptor open, and a caller may hold thousands of results.
        path, size = f"/proc/self/fd/{descriptor}", os.fstat(descriptor).st_size
        mapped = torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")
        memory, self.address = mapped.numpy(), mapped.data_ptr() + mmap.PAGESIZE
        self.slots = memory[mmap.PAGESIZE :].reshape(-1, capacity)
        self.flags = memory[: len(self.slots)].data
        self._locks = memory[SLOTS : 3 * SLOTS].reshape(2, SLOTS)
        self.own_locks = self._locks[int(is_sender)]
        # The sender's: how many slots it has used since the last trim, and had before it.
        self.used_lately = self.used_before = 0
        self.is_retired = False  # the receiver's: nothing more will come in it
        self.private: set[int] = set()  # the receiver's: slots that it keeps for good
        _buffers[self.address] = self

    def is_in_use(self, slot: int) -> bool:
        """In this order, since the receiver locks a slot only while it is lent."""
        return bool(self.flags[slot] or self._locks[:, slot].any())

    def free_memory(self, slots: range) -> None:
        """Of those among these slots that are not in use."""
        capacity = self.slots.shape[1]
        for slot in slots:
            if not self.is_in_use(slot):
                _madvise(self.address + slot * capacity, capacity, mmap.MADV_REMOVE)

    def make_private(self, slot: int, size: int) -> None:
        """Put a copy in a lent slot's place, at the same address, and free its shared pages."""
        address, size = self.address + slot * self.slots.shape[1], size + -size % mmap.PAGESIZE
        if slot in self.private or self._locks[:, slot].any():
            return
        access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        if (copy := _mmap(None, size, access, kind, -1, 0)) == -1:
            raise MemoryError("there is no room to give a forked process its own results")
        ctypes.memmove(copy, address, size)
        shared = _mremap(address, 0, size, _MAY_MOVE, None)
        _mremap(copy, size, size, _MAY_MOVE | _FIXED, address)
        self.private.add(slot)
        if shared != -1:
            _madvise(shared, size, mmap.MADV_REMOVE)
            _munmap(shared, size)


# By their own ids, each with its buffer, slot and size. A loan may outlast its link.
_loans: dict[int, tuple[weakref.ref, _Buffer, int, int]] = {}
_buffers: weakref.WeakValueDictionary[int, _Buffer] = weakref.WeakValueDictionary()  # by address


class Slot(NamedTuple):
    """It keeps its buffer mapped."""

    buffer: _Buffer
    number: int

    @property
    def capacity(self) -> int:
        return self.buffer.slots.shape[1]

    @property
    def address(self) -> int:
        return self.buffer.address + self.number * self.capacity

    def mark_locked(self, is_locked: bool) -> None:
        self.buffer.own_locks[self.number] = is_locked
        if self.buffer.is_retired:
            self.buffer.free_memory(range(self.number, self.number + 1))


def slot_at(address: int) -> Slot | None:
    """The slot that holds this address, if one does."""
    for reference in _buffers.valuerefs():
        buffer = reference()
        if buffer is not None and 0 <= address - buffer.address < buffer.slots.size:
            return Slot(buffer, (address - buffer.address) // buffer.slots.shape[1])
    return None


class BufferPool:
    """The sender's side."""

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}  # by capacity
        self._frames = 0

    def fill(self, frame: Frame, size: int) -> tuple[int, int | None]:
        """Write a frame. Returns its slot, and a descriptor to pass on if the buffer is new."""
        capacity, descriptor = _capacity_for(size), None
        buffer = self._buffers.get(capacity)
        slot = -1 if buffer is None else buffer.flags.tobytes().find(0)
        if buffer is None or slot < 0:  # a full one lives on with the receiver's tensors
            descriptor, buffer = _create(capacity)
            self._buffers[capacity], slot = buffer, 0
        buffer.flags[slot] = 1
        buffer.used_lately = max(buffer.used_lately, slot + 1)
        try:
            write_into(buffer.slots[slot].data, frame)
        except BaseException:  # a GPU's copy can fail, and the receiver then hears of nothing
            buffer.flags[slot] = 0
            if descriptor is not None:
                os.close(descriptor)
                del self._buffers[capacity]
            raise
        self._frames += 1
        if self._frames % TRIM_EVERY == 0:
            self._trim()
        return slot, descriptor

    def _trim(self) -> None:
        """Give back the memory that only an earlier burst needed."""
        for buffer in self._buffers.values():
            ever_used = range(max(buffer.used_lately, buffer.used_before))
            still_used = max(filter(buffer.is_in_use, ever_used), default=-1) + 1
            buffer.free_memory(range(buffer.used_lately, buffer.used_before))
            buffer.used_before, buffer.used_lately = max(buffer.used_lately, still_used), 0


class BorrowedBuffers:
    """The receiver's side."""

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}
        self._pid = os.getpid()

    def replace(self, size: int, descriptor: int | None) -> None:
        """Frames of this size now come in another buffer, whose descriptor may not have arrived."""
        capacity = _capacity_for(size)
        self._retire(capacity)
        if descriptor is not None:
            with contextlib.suppress(OSError, RuntimeError):  # `borrow` then finds no buffer
                self._buffers[capacity] = _Buffer(descriptor, capacity, is_sender=False)
            os.close(descriptor)

    def borrow(self, slot: int, size: int) -> np.ndarray | None:
        """The frame in a slot. The slot goes back to the sender when this array dies.

        None if this process could not map the buffer.
        """
        buffer = self._buffers.get(_capacity_for(size))
        if buffer is None:
            return None
        frame = buffer.slots[slot, :size]
        loan = weakref.ref(frame, partial(_give_back, buffer, slot, self._pid))
        _loans[id(loan)] = loan, buffer, slot, size
        return frame

    def close(self) -> None:
        for capacity in list(self._buffers):
            self._retire(capacity)

    def _retire(self, capacity: int) -> None:
        """From now on a tensor that is kept holds the memory of its own slot alone."""
        if (buffer := self._buffers.pop(capacity, None)) is not None:
            buffer.is_retired = True
            buffer.free_memory(range(len(buffer.slots)))


def _give_back(buffer: _Buffer, slot: int, borrower: int, loan: weakref.ref) -> None:
    *_, size = _loans.pop(id(loan))
    if slot in buffer.private:
        _madvise(buffer.address + slot * buffer.slots.shape[1], size, mmap.MADV_DONTNEED)
    elif os.getpid() == borrower:  # a forked child shares the flag, but not the loan
        buffer.flags[slot] = 0
        if buffer.is_retired:
            buffer.free_memory(range(slot, slot + 1))


def _before_fork() -> None:
    """A child, such as a `DataLoader`'s, must get a copy of each result, as of any tensor."""
    for loan, buffer, slot, size in list(_loans.values()):
        if (frame := loan()) is not None:  # and so it stays lent meanwhile
            buffer.make_private(slot, size)
            del frame


os.register_at_fork(before=_before_fork)


def _capacity_for(size: int) -> int:
    return max(1 << (size - 1).bit_length(), mmap.PAGESIZE)


def _size_of_buffer(capacity: int) -> int:
    """With fewer slots under a limit on the size of files, which holds for a memfd too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    fitting = SLOTS if limit == resource.RLIM_INFINITY else (limit - mmap.PAGESIZE) // capacity
    return mmap.PAGESIZE + max(1, min(fitting, SLOTS)) * capacity


def _create(capacity: int) -> tuple[int, _Buffer]:
    size = _size_of_buffer(capacity)
    try:
        with contextlib.ExitStack() as on_failure:
            descriptor = os.memfd_create("hetero")
            on_failure.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            buffer = _Buffer(descriptor, capacity, is_sender=True)
            on_failure.pop_all()
    except (OSError, RuntimeError) as error:
        raise ResourceError(
            f"cannot make a shared buffer of {size:,} bytes ({summarize(error)}); "
            "raise this process's limits on memory, open files and file size"
        ) from error
    return descriptor, buffer
