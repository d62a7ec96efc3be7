"""Arguments that share memory arrive on a worker as separate tensors, so none may be written to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hetero.errors import ModuleError
from hetero.worker.state.weights import is_plain


def refuse_overlap(arguments: Sequence[Tensor], written: int, label: str) -> None:
    """The forward has changed the argument in that place, and did not see this in the others."""
    own = arguments[written]
    for other in (e for e in arguments if e is not own and is_plain(e) and is_plain(own)):
        if other.untyped_storage() is own.untyped_storage() and _share_a_byte(own, other):
            raise ModuleError(
                f"{label} changed an argument in place that overlaps another, which its worker has "
                "as a separate tensor; pass one of them as a clone()"
            )


def _share_a_byte(one: Tensor, other: Tensor) -> bool:
    marks = torch.zeros(one.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(tensor: Tensor) -> Tensor:
        size = tensor.itemsize
        strides = [*(stride * size for stride in tensor.stride()), 1]
        return marks.as_strided([*tensor.shape, size], strides, tensor.storage_offset() * size)

    bytes_of(one).fill_(True)
    return bool(bytes_of(other).any())
