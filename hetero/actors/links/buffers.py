"""Shared buffers that one process fills and another reads in place.

A buffer is a memfd, so nothing outlives the two processes. Its first byte says whether it is
lent: the sender sets it, and the receiver clears it when the last tensor that views the buffer
dies. So a buffer is reused without a message, and never under a tensor that someone holds.
"""

import contextlib
import os
import weakref
from functools import partial

import numpy as np
import torch

from hetero.errors import StorageError, summarize
from hetero.wire.frames import ALIGNMENT, Frame, write_into

SLOTS = 16


def _map(descriptor: int) -> np.ndarray:
    # Python's mmap keeps a descriptor open, and a caller may hold thousands of results.
    size = os.fstat(descriptor).st_size
    path = f"/proc/self/fd/{descriptor}"
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()


def _create(capacity: int) -> tuple[int, memoryview]:
    try:
        with contextlib.ExitStack() as on_failure:
            descriptor = os.memfd_create("hetero")
            on_failure.callback(os.close, descriptor)
            os.ftruncate(descriptor, capacity)
            buffer = _map(descriptor)
            on_failure.pop_all()
    except (OSError, RuntimeError) as error:
        raise StorageError(
            f"cannot make a shared buffer of {capacity:,} bytes ({summarize(error)}); "
            "raise this process's limits on memory, open files and file size"
        ) from error
    return descriptor, buffer.data


class BufferPool:
    """The sender's side: at most `SLOTS` buffers, least recently used first."""

    def __init__(self) -> None:
        self._buffers: dict[int, memoryview] = {}

    def fill(self, frame: Frame, size: int) -> tuple[int, int | None]:
        """Write a frame. Returns its slot, and a descriptor to pass on if the buffer is new."""
        capacity = 1 << (size + ALIGNMENT - 1).bit_length()  # untouched pages cost nothing
        descriptor = None
        for slot, buffer in reversed(self._buffers.items()):
            if len(buffer) == capacity and not buffer[0]:
                del self._buffers[slot]
                break
        else:
            descriptor, buffer = _create(capacity)
            slot = self._vacate()
        self._buffers[slot] = buffer
        buffer[0] = 1
        write_into(buffer[ALIGNMENT:], frame)
        return slot, descriptor

    def _vacate(self) -> int:
        """An empty slot. A lent buffer that loses its slot lives on with the receiver's tensors."""
        if len(self._buffers) < SLOTS:
            return len(self._buffers)
        slot = min(self._buffers, key=lambda slot: self._buffers[slot][0])
        del self._buffers[slot]
        return slot


class BorrowedBuffers:
    """The receiver's side."""

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}
        self._loans: dict[int, weakref.ref] = {}  # a buffer that lost its slot is not wanted back
        self._pid = os.getpid()

    def borrow(self, slot: int, size: int, descriptor: int | None) -> np.ndarray:
        """The frame in a slot. The buffer goes back to the sender when this array dies."""
        if descriptor is not None:
            try:
                self._buffers[slot] = _map(descriptor)
            finally:
                os.close(descriptor)
        buffer = self._buffers[slot]
        frame = buffer[ALIGNMENT : ALIGNMENT + size]
        self._loans[slot] = weakref.ref(frame, partial(_give_back, buffer, self._pid))
        return frame


def _give_back(buffer: np.ndarray, borrower: int, _: object) -> None:
    if os.getpid() == borrower:  # a forked child shares the flag, but not the loan
        buffer[0] = 0
