"""From floats to 8 bits and back. Quantizing what was dequantized gives the same bits again."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from hetero import compat
from hetero.errors import ModuleError

ROW_END = 8  # the bytes of a table's row after its values

_AT_ONCE = 1 << 18  # elements, which as floats stay in a core's cache
_LEAST_FLOAT16 = 2.0**-24
_WRITTEN = "it writes to a weight that is held in 8 bits; drop quantize"
_ARRIVING = "_hetero_arriving"


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Its values, and for each row along the last axis a scale in the weight's own type."""
    values = torch.empty(weight.shape, dtype=torch.int8)
    count, scales = max(_AT_ONCE // prod(weight.shape[1:]), 1), []
    for rows, target in zip(weight.split(count), values.split(count), strict=True):
        wide = rows.to("cpu", torch.promote_types(weight.dtype, torch.float32))
        scale = wide.abs().amax(-1, keepdim=True) / 127
        # Below the type's normal numbers, only a power of two is held exactly.
        power = scale.clamp(min=_LEAST_FLOAT16).log2().ceil().exp2()
        scale = scale.where(scale >= torch.finfo(weight.dtype).tiny, power).to(weight.dtype)
        target.copy_((wide / scale).round_())
        scales.append(scale.squeeze(-1))
    return values, torch.cat(scales)


def dequantize(values: Tensor, scale: Tensor, is_transposed: bool = False) -> Tensor:
    weight = signed(values).to(scale.dtype).mul_(scale.unsqueeze(-1))
    return weight.mT.contiguous() if is_transposed else weight


def quantize_as_tables(stack: Tensor) -> tuple[Tensor, Tensor]:
    """In the form of torch's 8-bit `embedding_bag`: for each input, its outputs' values plus 128.

    After them come a scale and an offset in float32, which here only take the 128 off again.
    """
    count, outputs, inputs = stack.shape
    tables = torch.empty(count, inputs, outputs + ROW_END, dtype=torch.uint8)
    tables[..., outputs:] = torch.tensor([1.0, -128.0], dtype=torch.float32).view(torch.uint8)
    scales = torch.empty(count, outputs, dtype=stack.dtype)
    for number, matrix in enumerate(stack):
        values, scales[number] = quantize(matrix)
        tables[number, :, :outputs] = values.view(torch.uint8).bitwise_xor_(128).T.contiguous()
    return tables, scales


def is_table(values: Tensor) -> bool:
    return values.dtype is torch.uint8


def signed(values: Tensor) -> Tensor:
    """As `quantize` gave them."""
    return (values[..., :-ROW_END] ^ 128).view(torch.int8).mT if is_table(values) else values


def sizes_of(values: Tensor) -> tuple[int, int]:
    """Outputs and inputs."""
    rows, columns = values.shape[-2:]
    return (columns - ROW_END, rows) if is_table(values) else (rows, columns)


class _ReadOnly(Tensor):
    """Its floats are a copy, so a write to it or to a view of it would be lost, and is refused."""

    is_stand_in = True  # it has no memory of its own, so a clone must cross in its place
    _floats: Tensor

    __torch_function__ = compat.no_torch_function

    def floats(self) -> Tensor:
        return self._floats

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default and isinstance(args[0], Int8Weight):
            return Int8Weight(args[0].int8, args[0].scale, args[0].is_transposed)
        if any(isinstance(leaf, _ReadOnly) for leaf in compat.written_by(func, args, kwargs)):
            raise ModuleError(_WRITTEN)
        args, kwargs = compat.tree_map_only(_ReadOnly, lambda w: w.floats(), (args, kwargs))
        result = func(*args, **kwargs)
        if not func.is_view:
            return result
        viewed = compat.storage_id(args[0])  # `to` and `reshape` may copy
        return compat.tree_map_only(
            Tensor, lambda t: _read_only(t) if compat.storage_id(t) == viewed else t, result
        )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        raise ModuleError(_WRITTEN)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.floats().tolist()


def _read_only(floats: Tensor) -> Tensor:
    view = compat.make_wrapper_subclass(
        _ReadOnly, floats.shape, floats.stride(), dtype=floats.dtype, device=floats.device
    )
    view._floats = floats
    return view


class Int8Weight(_ReadOnly):
    """The float weight that 8-bit values stand for. It is dequantized only for an operator."""

    int8: Tensor
    scale: Tensor
    is_transposed: bool

    def __new__(cls, values: Tensor, scale: Tensor, is_transposed: bool) -> "Int8Weight":
        shape = (*values.shape[:-2], *sizes_of(values)[:: -1 if is_transposed else 1])
        weight = compat.make_wrapper_subclass(cls, shape, dtype=scale.dtype, device=scale.device)
        weight.int8, weight.scale, weight.is_transposed = values, scale, is_transposed
        return weight

    def floats(self) -> Tensor:
        return dequantize(self.int8, self.scale, self.is_transposed)

    def untyped_storage(self) -> torch.UntypedStorage:
        """By which tied weights are known."""
        return self.int8.untyped_storage()

    def read(self, start: int, stop: int) -> Tensor:
        """These of its elements, in row-major order."""
        width = prod(self.shape[1:])
        part = slice(start // width, -(-stop // width))
        if self.is_transposed and self.ndim == 2:
            rows = dequantize(self.int8[:, part], self.scale, True)
        else:
            rows = dequantize(self.int8[part], self.scale[part], self.is_transposed)
        return rows.reshape(-1)[start % width :][: stop - start]

    def write(self, start: int, stop: int, elements: Tensor) -> None:
        """The pieces must come in order. A scale needs a whole row, so the last one sets all."""
        if start == 0:
            vars(self.int8)[_ARRIVING] = torch.empty(self.numel(), dtype=self.dtype)
        vars(self.int8)[_ARRIVING][start:stop] = elements
        if stop == self.numel():
            whole = vars(self.int8).pop(_ARRIVING).view(self.shape)
            convert = quantize_as_tables if is_table(self.int8) else quantize
            values, scale = convert(whole.mT if self.is_transposed else whole)
            self.int8.copy_(values)
            self.scale.copy_(scale)
