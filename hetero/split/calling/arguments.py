"""A call's tensors on the worker: those that were sent, kept here, or kept on another worker."""

import ctypes
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import adapt
from hetero.compat import version_of
from hetero.errors import ModuleError
from hetero.split.calling.messages import Forward
from hetero.split.results.held import HeldTensors
from hetero.split.results.kept_tensors import Kept, KeptTensor, Source, is_unread
from hetero.split.weights.hosted import FROM_CALLER

_shape = attrgetter("shape")
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class Arguments:
    """By place: the call's tensors, and after them those of its mirror.

    The module gets a copy of each, so that any change can be seen and sent back. Without gradients
    that is needless for a kept tensor: this worker's own is given as it is, and another's is
    fetched only if the module uses it.
    """

    def __init__(
        self,
        call: Forward,
        given: Sequence[Tensor | Kept],
        mirrored: list[Tensor],
        held: HeldTensors,
        device: torch.device,
    ) -> None:
        self.leaves: list[Tensor] = []  # at which gradients arrive
        self.tensors: list[Tensor] = []  # what the module gets
        self.came_by_handle = [isinstance(value, Kept) for value in given]
        self._copies: dict[int, _Copy] = {}
        for place, value in enumerate(given):
            tensor = _uncopied(value, call, held, device) if isinstance(value, Kept) else None
            leaf = _detached(value, held) if tensor is None else tensor
            if tensor is None:
                self._copies[place] = _Copy(leaf, device, call.dtype)
                tensor = self._copies[place].tensor
            self.leaves.append(leaf)
            self.tensors.append(tensor)
        self.tensors += mirrored
        self._shapes = list(map(_shape, self.tensors))

    def check(self, label: Callable[[], str]) -> None:
        """After the forward: refuse what it did to them that the caller could not repeat."""
        for copy in self._copies.values():
            if copy.leaf.grad is not None:
                raise ModuleError(
                    f"{label()} called backward() in its forward, which cannot reach the caller's "
                    "graph; detach its arguments first, or return the loss"
                )
        if self._shapes != list(map(_shape, self.tensors)):
            raise ModuleError(
                f"{label()} changed the shape of an argument in place, which cannot be copied "
                "back; return the reshaped tensor instead"
            )

    def unfrozen(self) -> list[int]:
        """The places of those that now require a gradient. They become leaves themselves."""
        places = []
        for place, copy in self._copies.items():
            if copy.tensor.requires_grad and copy.tensor.is_leaf and not copy.leaf.requires_grad:
                self.leaves[place], copy.tensor.grad = copy.tensor, None
                places.append(place)
        return places

    def overwritten(self) -> dict[int, Tensor]:
        """Those whose changes the caller must repeat."""
        copies = dict(self._copies)
        for place, tensor in enumerate(self.tensors):
            source = tensor.source if type(tensor) is KeptTensor else None
            if type(source) is _OnPeer and source.copy is not None:
                copies[place] = source.copy
        return {place: copy.tensor for place, copy in copies.items() if copy.is_overwritten()}

    def staying(self, results: Sequence[Tensor], answered: Sequence[Any]) -> set[int]:
        """The ids of the tensors, of these and of the results, that the caller has handles for."""
        own = {
            id(tensor)
            for place, tensor in enumerate(self.tensors)
            if place not in self._copies and (type(tensor) is Tensor or is_unread(tensor))
        }
        pairs = zip(results, answered, strict=True)
        return own | {id(result) for result, answer in pairs if answer is not result}


class _Copy:
    def __init__(self, leaf: Tensor, device: torch.device, dtype: torch.dtype | None) -> None:
        if leaf.requires_grad:
            setattr(leaf, FROM_CALLER, True)
        self.leaf = leaf
        self._before = adapt(leaf, device, dtype)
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


def _uncopied(kept: Kept, call: Forward, held: HeldTensors, device: torch.device) -> Tensor | None:
    if call.has_grad or call.dtype is not None:
        return None
    if kept.address != held.address:
        return KeptTensor.of(_OnPeer(kept, device, held.fetch))
    tensor = held.whole(kept.handle)
    return None if tensor.is_inference() and not call.in_inference_mode else tensor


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
    return torch.equal(*(t.detach().reshape(-1).view(torch.uint8) for t in (one, other)))
