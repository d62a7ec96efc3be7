"""The state of the caller's thread that decides how a module computes, carried to a worker."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hetero.worker.torch_settings import current_settings


class Modes(NamedTuple):
    has_grad: bool
    is_inference: bool
    default_dtype: torch.dtype
    autocast: dict[str, torch.dtype]  # by the types of device for which it is on
    random_state: bytes
    settings: bytes

    @classmethod
    def current(cls, with_autocast: bool) -> "Modes":
        kinds = ("cpu", "cuda") if with_autocast else ()
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
            {
                kind: torch.get_autocast_dtype(kind)
                for kind in kinds
                if torch.is_autocast_enabled(kind)
            },
            random_state(),
            current_settings(),
        )

    @contextlib.contextmanager
    def in_force(self, device: torch.device) -> Iterator[None]:
        """A caller with no GPU can only autocast "cpu", so either kind counts for any worker.

        Gradients must already be on or off, as `has_grad` says.
        """
        torch.set_default_dtype(self.default_dtype)
        set_random_state(self.random_state)
        with contextlib.ExitStack() as stack:
            if self.is_inference:
                stack.enter_context(torch.inference_mode())
                stack.enter_context(torch.set_grad_enabled(self.has_grad))
            if self.autocast:
                dtype = self.autocast.get(device.type, next(iter(self.autocast.values())))
                stack.enter_context(torch.autocast(device.type, dtype))
            if device.type == "cuda":
                stack.enter_context(_gpu_generator_following(self.random_state, device))
            yield


def random_state() -> bytes:
    """Of torch's CPU generator. Bytes cross and compare faster than its tensor does."""
    with torch._C._DisableFuncTorch():
        return torch.get_rng_state().numpy().tobytes()


def set_random_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def random_state_after(before: bytes | None) -> bytes | None:
    """The state that the caller goes on from, if the call drew random numbers."""
    state = random_state()
    return None if state == before else state


@contextlib.contextmanager
def _gpu_generator_following(state: bytes, device: torch.device) -> Iterator[None]:
    """Seed the GPU from the CPU's state, and move that on if the GPU drew anything."""
    generator = torch.cuda.default_generators[device.index or 0]
    generator.manual_seed(zlib.crc32(state))
    yield
    if generator.get_offset():
        torch.rand((), device="cpu")
