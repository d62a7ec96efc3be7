"""Copies between the CPU and a GPU through a fixed ring of pinned buffers.

A tensor crosses in pieces: the CPU fills or drains one buffer while the GPU's copy engine works
on the others. So pinned memory stays the same whatever the tensor's size, and since a result is
always a tensor of its own, no later copy can change it.
"""

import functools
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hetero.adapters.layout import in_memory_order, without_gaps

BUFFER_BYTES = 4 << 20
BUFFER_COUNT = 4


class CopyStream:
    """A GPU's stream for copies, on which uploads overlap with computation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def allocate_pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def allocate_like(self, tensor: Tensor) -> Tensor:
        # Memory from the compute stream's pool may still be in use by kernels queued there.
        with torch.cuda.stream(self._stream):
            return torch.empty_like(tensor, device=self._device)

    def start_copy(self, target: Tensor, source: Tensor) -> torch.cuda.Event:
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait_for_compute(self) -> None:
        """Make later copies wait for what the caller has queued on its own stream."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def hand_to_compute(self, tensor: Tensor) -> None:
        """Make the caller's stream wait for the copies into `tensor`, and own its memory."""
        compute_stream = torch.cuda.current_stream(self._device)
        compute_stream.wait_stream(self._stream)
        tensor.record_stream(compute_stream)


@dataclass
class _Buffer:
    memory: Tensor
    last_copy: torch.cuda.Event | None = None

    def once_idle(self, like: Tensor) -> Tensor:
        """The buffer in the size and type of `like`, once the GPU has finished with it."""
        if self.last_copy is not None:
            self.last_copy.synchronize()
        return self.memory[: like.nbytes].view(like.dtype)


class Staging:
    """The pinned buffers of one GPU. Threads take turns with them."""

    def __init__(self, stream: CopyStream, buffer_bytes: int = BUFFER_BYTES) -> None:
        self._stream = stream
        self._buffer_bytes = buffer_bytes
        self._lock = threading.Lock()
        # A tensor made in inference mode could never be written outside it.
        with torch.inference_mode(False):
            self._buffers = deque(
                _Buffer(stream.allocate_pinned(buffer_bytes)) for _ in range(BUFFER_COUNT)
            )

    def upload(self, source: Tensor) -> Tensor:
        """A copy on the GPU. `source` has been read in full by the time that this returns."""
        source = without_gaps(source.detach())
        target = self._stream.allocate_like(source)
        with self._lock:
            for source_piece, target_piece in self._pieces(source, target):
                buffer = self._next_buffer()
                pinned = buffer.once_idle(source_piece).copy_(source_piece)
                buffer.last_copy = self._stream.start_copy(target_piece, pinned)
            self._stream.hand_to_compute(target)
        return target

    def download(self, source: Tensor) -> Tensor:
        """A copy in ordinary CPU memory, complete by the time that this returns."""
        source = without_gaps(source.detach())
        target = torch.empty_like(source, device="cpu")
        arriving: deque[tuple[_Buffer, Tensor]] = deque()

        def drain_oldest() -> None:
            buffer, piece = arriving.popleft()
            piece.copy_(buffer.once_idle(piece))

        with self._lock:
            self._stream.wait_for_compute()
            for source_piece, target_piece in self._pieces(source, target):
                if len(arriving) == BUFFER_COUNT:
                    drain_oldest()
                buffer = self._next_buffer()
                pinned = buffer.once_idle(source_piece)
                buffer.last_copy = self._stream.start_copy(pinned, source_piece)
                arriving.append((buffer, target_piece))
            while arriving:
                drain_oldest()
        return target

    def _next_buffer(self) -> _Buffer:
        self._buffers.rotate()
        return self._buffers[0]

    def _pieces(self, source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching runs of memory, each at most a buffer long, of two tensors with one layout."""
        length = self._buffer_bytes // source.element_size()
        return zip(
            in_memory_order(source).split(length),
            in_memory_order(target).split(length),
            strict=True,
        )


@functools.cache
def staging_for(device: torch.device) -> Staging:
    return Staging(CopyStream(device))
