"""A call's tensors on the worker: those that were sent, kept here, or kept on another worker."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import adapt
from hetero.split.calling.messages import Call
from hetero.split.results.held import HeldTensors
from hetero.split.results.kept_tensors import Kept, KeptTensor, Source, is_unread
from hetero.split.sharing.changes import version_of

FROM_CALLER = "_hetero_from_caller"  # marks a leaf whose gradient belongs in the caller's graph
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class Arguments:
    """By place: the call's tensors, and after them those of its mirror.

    The module gets a copy of each, so that any change can be seen and sent back. Without gradients
    that is needless for a kept tensor: this worker's own is given as it is, and another's is
    fetched only if the module uses it.
    """

    def __init__(
        self, call: Call, mirrored: Sequence[Tensor], held: HeldTensors, device: torch.device
    ) -> None:
        self.received: list[Tensor] = []  # the leaves at which gradients arrive
        self.tensors: list[Tensor] = []  # what the module gets
        self._copies: dict[int, _Copy] = {}
        self.may_stay = not call.modes.has_grad and call.dtype is None
        for place, given in enumerate(call.tensors):
            tensor = self._uncopied(given, call, held, device)
            received = _detached(given, held) if tensor is None else tensor
            if tensor is None:
                self._copies[place] = _Copy(received, device, call.dtype)
                tensor = self._copies[place].tensor
            self.received.append(received)
            self.tensors.append(tensor)
        self.tensors += mirrored
        self._shapes = [each.shape for each in self.tensors]

    def has_reshaped(self) -> bool:
        return self._shapes != [each.shape for each in self.tensors]

    def overwritten(self) -> dict[int, Tensor]:
        """Those whose changes the caller must repeat."""
        copies = self._copies | {
            place: tensor.source.copy
            for place, tensor in enumerate(self.tensors)
            if type(tensor) is KeptTensor
            and isinstance(tensor.source, _OnPeer)
            and tensor.source.copy is not None
        }
        return {place: copy.tensor for place, copy in copies.items() if copy.is_overwritten()}

    def staying(self) -> set[int]:
        """The ids of those that are still the very tensors which the caller has handles for."""
        return {
            id(tensor)
            for place, tensor in enumerate(self.tensors)
            if place not in self._copies and (type(tensor) is Tensor or is_unread(tensor))
        }

    def _uncopied(
        self, given: Tensor | Kept, call: Call, held: HeldTensors, device: torch.device
    ) -> Tensor | None:
        if not (self.may_stay and isinstance(given, Kept)):
            return None
        if given.address != held.address:
            return KeptTensor.of(_OnPeer(given, device, held.fetch))
        tensor = held.whole(given.handle)
        return None if tensor.is_inference() and not call.modes.is_inference else tensor


class _Copy:
    def __init__(self, received: Tensor, device: torch.device, dtype: torch.dtype | None) -> None:
        if received.requires_grad:
            setattr(received, FROM_CALLER, True)
        self._before = adapt(received, device, dtype)
        self.tensor = self._before.clone()
        self._version = version_of(self.tensor)

    def is_overwritten(self) -> bool:
        if version_of(self.tensor) != self._version:
            return True
        # Writes through `.data` or NumPy, and batch norm's own, leave the version as it was.
        return not self.tensor.is_sparse and not _have_same_bytes(self.tensor, self._before)


class _OnPeer(Source):
    def __init__(self, kept: Kept, device: torch.device, fetch: Callable[[Kept], Tensor]) -> None:
        super().__init__(kept, device)
        self.copy: _Copy | None = None
        self._fetch_kept = fetch

    def _fetch(self) -> Tensor:
        self.copy = _Copy(self._fetch_kept(self.kept).detach(), self.device, None)
        return self.copy.tensor


def fetch_direct(arguments: Sequence[Any]) -> None:
    """A tensor that is itself an argument will be used, and a C++ extension could not fetch it."""
    for argument in arguments:
        if type(argument) is KeptTensor:
            argument.read()


def _detached(given: Tensor | Kept, held: HeldTensors) -> Tensor:
    """As if it had crossed."""
    if not isinstance(given, Kept):
        return given
    tensor = held.fetch(given).detach().resolve_conj().resolve_neg().contiguous()
    return (tensor.clone() if tensor.is_inference() else tensor).requires_grad_(given.requires_grad)


def _have_same_bytes(one: Tensor, other: Tensor) -> bool:
    size = one.nbytes
    if one.is_cpu and size == other.nbytes and one.is_contiguous() and other.is_contiguous():
        return not _memcmp(one.data_ptr(), other.data_ptr(), size)
    return torch.equal(*(each.detach().reshape(-1).view(torch.uint8) for each in (one, other)))
