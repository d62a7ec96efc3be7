"""What cannot cross to a worker, of autograd and of shared memory: each is noticed, and refused."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hetero import compat
from hetero.errors import ModuleError
from hetero.worker.state.weights import is_plain

_FIX = "leave the module in the caller, or call hetero.gather(model) first"


def refuse_transforms(tensors: Iterable[Tensor | None], label: str) -> None:
    """These keep a part of a tensor beside its values, and only the values would be sent."""
    for tensor in tensors:
        if tensor is not None and (transform := compat.transform_of(tensor)):
            raise ModuleError(f"{transform} does not cross to the worker of {label}; {_FIX}")


def refuse_saved_tensor_hooks(label: str) -> None:
    """torch's own checkpoint and `save_on_cpu` change no value, so they need not cross."""
    hooks = compat.saved_tensor_hooks()
    if hooks is None or getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        return
    if not getattr(hooks[0], "__qualname__", "").startswith("save_on_cpu."):
        raise ModuleError(
            f"saved_tensors_hooks do not cross to the worker of {label}; enter them inside its "
            "forward instead"
        )


class SoleUse:
    """A forward hooked this argument, and that hook sees only the module's part of the gradient."""

    def __init__(self, argument: Tensor, label: str) -> None:
        self.gradient: Tensor | None = None
        self._label = label
        self.handle: RemovableHandle = argument.register_hook(self._check)

    def _check(self, total: Tensor | None) -> None:
        own, self.gradient = self.gradient, None
        if total is not None and (own is None or not _are_equal(own, total)):
            raise ModuleError(
                f"{self._label} put a hook on an argument that is also used outside it, and a hook "
                "on its worker would miss that gradient; register the hook in the caller"
            )


def refuse_overlap(arguments: Sequence[Tensor], written: int, label: str) -> None:
    """The forward has changed the argument in that place, and did not see this in the others."""
    own = arguments[written]
    for other in arguments if is_plain(own) else ():
        if other is not own and is_plain(other) and _share_a_byte(own, other):
            raise ModuleError(
                f"{label} changed an argument in place that overlaps another, which its worker has "
                "as a separate tensor; pass one of them as a clone()"
            )


def _share_a_byte(one: Tensor, other: Tensor) -> bool:
    if one.untyped_storage() is not other.untyped_storage():
        return False
    marks = torch.zeros(one.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(tensor: Tensor) -> Tensor:
        size = tensor.itemsize
        strides = [*(stride * size for stride in tensor.stride()), 1]
        return marks.as_strided([*tensor.shape, size], strides, tensor.storage_offset() * size)

    bytes_of(one).fill_(True)
    return bool(bytes_of(other).any())


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.to_dense(), other.to_dense(), rtol=0, atol=0, equal_nan=True)
