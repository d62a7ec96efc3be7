"""A worker draws the random numbers that its caller would have drawn."""

import contextlib
import ctypes
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from hetero import compat


def random_state() -> bytes:
    """Of torch's CPU generator. Bytes cross and compare faster than its tensor does."""
    with compat.outside_transforms():
        state = torch.default_generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.nbytes)


def set_random_state(state: bytes) -> None:
    torch.default_generator.set_state(_as_tensor(state))


class CallersGenerator:
    """On a worker: the state that the caller last sent, from which every forward starts."""

    def __init__(self) -> None:
        self.follow(random_state())

    def follow(self, state: bytes) -> None:
        self._state, self._tensor = state, _as_tensor(state)

    def start(self) -> None:
        torch.default_generator.set_state(self._tensor)

    def new_state(self) -> bytes | None:
        """The state that the caller goes on from, if numbers were drawn since the start."""
        state = random_state()
        return None if state == self._state else state

    @contextlib.contextmanager
    def on_gpu(self, device: torch.device) -> Iterator[None]:
        """Seed the GPU from the CPU's state, and move that on if the GPU drew anything."""
        generator = torch.cuda.default_generators[device.index or 0]
        generator.manual_seed(zlib.crc32(self._state))
        yield
        if generator.get_offset():
            torch.rand((), device="cpu")


def _as_tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
