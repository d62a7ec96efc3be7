"""Copies straight between a GPU and a link's shared buffers, so that a crossing is one copy.

An upload runs on a stream of its own while the GPU computes something else, and an event makes the
compute stream wait for it. Its slot stays lent until it has finished. A download is complete before
its frame is announced. Only the worker's compute thread may use these classes.
"""

import contextlib
import mmap
import os
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hetero.errors import ResourceError, SpecError, WireError
from hetero.transport.buffers import TRIM_EVERY, BorrowedBuffers, BufferPool, Slot, slot_at
from hetero.transport.frames import LARGE, decode, encode, size_of
from hetero.transport.messages import Reply
from hetero.transport.values import FlatValue, pack

SETTING = "HETERO_DIRECT_COPIES"
MOST_LOCKED_BYTES = 2 << 30


def is_switched_on() -> bool:
    """Off by default, until it has passed `scripts/gpu-tests` on a real GPU."""
    value = os.environ.get(SETTING) or "0"
    if value not in ("0", "1"):
        raise SpecError(f"{SETTING} is {value!r:.60}; set it to 1 or 0", SETTING)
    return value == "1"


@dataclass
class _Lock:
    size: int
    last_use: int = 0  # by the count of copies
    last_copy: torch.cuda.Event | None = None


class PageLocks:
    """The slots that the GPU may copy from and to. Each keeps its buffer mapped.

    Locking touches every page, so only the part of a slot that frames have reached is locked.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._locks: OrderedDict[Slot, _Lock] = OrderedDict()  # least recently used first
        self._copies = 0

    def covering(self, host: Tensor, slot: Slot) -> _Lock:
        """The lock of the slot that `host` lies in. Note on it the event that ends the copy."""
        needed = host.data_ptr() + host.nbytes - slot.address
        if slot in self._locks and self._locks[slot].size < needed:
            self._unlock(slot)
        if slot not in self._locks:
            step = max(slot.capacity // 8, mmap.PAGESIZE)
            self._lock(slot, -(-needed // step) * step)
        self._locks.move_to_end(slot)
        self._copies += 1
        self._locks[slot].last_use = self._copies
        while len(self._locks) > 1 and self._has_too_many():
            self._unlock(next(iter(self._locks)))
        return self._locks[slot]

    def unlock_all(self) -> None:
        for slot in list(self._locks):
            self._unlock(slot)

    def _has_too_many(self) -> bool:
        is_idle = next(iter(self._locks.values())).last_use + TRIM_EVERY < self._copies
        return is_idle or sum(lock.size for lock in self._locks.values()) > MOST_LOCKED_BYTES

    def _lock(self, slot: Slot, size: int) -> None:
        slot.mark_locked(True)
        if status := int(torch.cuda.cudart().cudaHostRegister(slot.address, size, 0)):
            slot.mark_locked(False)
            with contextlib.suppress(RuntimeError):  # CUDA repeats the error at the next launch
                torch.ones(1, device=self._device)
            raise ResourceError(
                f"cannot page-lock {size:,} bytes for the GPU (CUDA error {status}); free some "
                f"memory, or unset {SETTING}"
            )
        self._locks[slot] = _Lock(size)

    def _unlock(self, slot: Slot) -> None:
        if (last_copy := self._locks[slot].last_copy) is not None:
            last_copy.synchronize()
        torch.cuda.cudart().cudaHostUnregister(slot.address)
        del self._locks[slot]
        slot.mark_locked(False)


class _Upload(NamedTuple):
    """Neither end's memory may be used for anything else until `done`."""

    done: torch.cuda.Event
    source: Tensor
    target: Tensor


class DirectCopies:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._locks = PageLocks(device)
        # Two streams, so that a result does not queue behind the next batch's upload.
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._uploads: deque[_Upload] = deque()

    def start_upload(self, payload: FlatValue) -> None:
        """Replace its tensors that lie in a link's buffer by ones on the GPU, yet to be filled."""
        tensors = payload.tensors = list(payload.tensors)
        for place, tensor in enumerate(tensors):
            if tensor.is_cpu and _is_large(tensor) and (slot := slot_at(tensor.data_ptr())):
                upload = self._upload(tensor.detach(), slot)
                tensors[place] = upload.target.detach().requires_grad_(tensor.requires_grad)
                payload.arrival = upload.done  # the stream's earlier copies end before it

    def finish_upload(self, payload: FlatValue) -> None:
        """Whatever is computed from now on sees the payload's tensors whole."""
        self.start_upload(payload)
        if payload.arrival is not None:
            self._compute().wait_event(payload.arrival)

    def wait_for_compute(self) -> None:
        """Not for the whole device, on which the next batch may be arriving."""
        self._compute().synchronize()
        while self._uploads and self._uploads[0].done.query():
            self._uploads.popleft()

    def can_download(self, tensor: Tensor) -> bool:
        return tensor.device == self._device and _is_large(tensor)

    def download(self, tensor: Tensor, destination: memoryview) -> None:
        """Write a contiguous tensor's elements into a part of a slot."""
        host = torch.frombuffer(destination, dtype=tensor.dtype).view(tensor.shape)
        slot = slot_at(host.data_ptr())
        assert slot is not None
        self._copy(host, tensor, self._down, self._locks.covering(host, slot)).synchronize()

    def check(self) -> None:
        """Send a pattern from the GPU through a shared buffer and back, and compare both ways."""
        pattern = torch.arange(LARGE, dtype=torch.int32)
        frame = encode(Reply(0), pack([pattern.to(self._device) * 3]), self)
        size, pool, borrowed = size_of(frame), BufferPool(), BorrowedBuffers()
        slot, descriptor = pool.fill(frame, size)
        borrowed.replace(size, descriptor)
        data = borrowed.borrow(slot, size)
        assert data is not None
        _, payload = decode(data)
        has_come_down = torch.equal(payload.tensors[0], pattern * 3)
        self._locks.unlock_all()  # a process otherwise never locks one page under two addresses
        self.finish_upload(payload)
        has_gone_up = torch.equal((payload.tensors[0] + 1).cpu(), pattern * 3 + 1)
        self.wait_for_compute()
        self._locks.unlock_all()
        if not (has_come_down and has_gone_up):
            raise WireError(
                f"a test pattern changed on its way {'to' if has_come_down else 'from'} the GPU; "
                f"unset {SETTING}, and report it with the output of `hetero doctor`"
            )

    def _upload(self, source: Tensor, slot: Slot) -> _Upload:
        target = torch.empty(source.shape, dtype=source.dtype, device=self._device)
        done = self._copy(target, source, self._up, self._locks.covering(source, slot))
        self._uploads.append(_Upload(done, source, target))
        return self._uploads[-1]

    def _copy(
        self, target: Tensor, source: Tensor, stream: torch.cuda.Stream, lock: _Lock
    ) -> torch.cuda.Event:
        # Queued kernels may be writing a download's source, or using an upload's recycled memory.
        stream.wait_stream(self._compute())
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        done = lock.last_copy = stream.record_event()
        return done

    def _compute(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)


def _is_large(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.nbytes >= LARGE
