"""Arithmetic, casts and shape operations as modules, so that a spec can place them on a worker.

Arguments have PyTorch's names. Where PyTorch or NumPy has several for one thing, any one will do.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from hetero.adapters import convert, dtype_of
from hetero.errors import ModuleError, SpecError

Integers = int | Sequence[int]


class _Operation(nn.Module):
    """A module with no weights, whose public attributes are its arguments."""

    def __init__(self) -> None:
        """Unlike `nn.Module`'s, its signature shows that it takes no args."""
        super().__init__()

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={value}"
            for name, value in vars(self).items()
            if not name.startswith("_") and name != "training"
        )

    def _one_of(self, **alternatives: Any) -> tuple[str, Any]:
        """The name and value of the one alternative that was given."""
        given = [(name, value) for name, value in alternatives.items() if value is not None]
        if not given:
            raise SpecError(
                f"{type(self).__name__} needs the argument '{next(iter(alternatives))}'"
            )
        if len(given) > 1:
            raise SpecError(
                f"{type(self).__name__} got both '{given[0][0]}' and '{given[1][0]}', "
                "which mean the same; keep one"
            )
        return given[0]

    def _integer(self, name: str, value: Any, least: int | None = None) -> int:
        is_integer = isinstance(value, int) and not isinstance(value, bool)
        if not is_integer or (least is not None and value < least):
            bound = "" if least is None else f" of at least {least}"
            raise SpecError(
                f"{type(self).__name__}'s '{name}' takes whole numbers{bound}, not {value!r}"
            )
        return value

    def _integers(self, name: str, value: Any, least: int | None = None) -> tuple[int, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(self._integer(name, item, least) for item in items)

    def _operands(self, inputs: tuple[Any, ...], named: dict[str, Tensor]) -> list[Tensor]:
        """The tensors to combine: given one by one, by name, or as a tuple such as Split's."""
        operands = [
            operand
            for value in (*inputs, *named.values())
            for operand in (value if isinstance(value, list | tuple) else [value])
        ]
        if not operands:
            raise ModuleError(f"{type(self).__name__} got no input; give it at least one tensor")
        return operands


class Scale(_Operation):
    """Multiplies by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        if isinstance(factor, bool) or not isinstance(factor, float | Real):
            raise SpecError(f"Scale's 'factor' must be a number, not {factor!r}")
        self.factor = factor

    def forward(self, input: Tensor) -> Tensor:
        return input * self.factor


class Add(_Operation):
    """The sum of its inputs, with broadcasting."""

    def forward(self, *inputs: Any, **named: Tensor) -> Tensor:
        return reduce(operator.add, self._operands(inputs, named))


class Mul(_Operation):
    """The product of its inputs, with broadcasting."""

    def forward(self, *inputs: Any, **named: Tensor) -> Tensor:
        return reduce(operator.mul, self._operands(inputs, named))


class Concat(_Operation):
    """Joins its inputs along `dim`, which is 0 by default, as in `torch.cat`."""

    def __init__(self, dim: int = 0) -> None:
        super().__init__()
        self.dim = self._integer("dim", dim)

    def forward(self, *inputs: Any, **named: Tensor) -> Tensor:
        return torch.cat(self._operands(inputs, named), self.dim)


class Cast(_Operation):
    """Changes the type of its input, integers included. The worker decides the device."""

    def __init__(
        self, dtype: torch.dtype | str | None = None, *, to: torch.dtype | str | None = None
    ) -> None:
        super().__init__()
        _, name = self._one_of(dtype=dtype, to=to)
        self.dtype = dtype_of(name)

    def forward(self, input: Any) -> Any:
        return convert(input, self.dtype)


class _ToSize(_Operation):
    def __init__(
        self,
        size: Integers | None = None,
        *,
        shape: Integers | None = None,
        sizes: Integers | None = None,
    ) -> None:
        super().__init__()
        self.size = self._integers(*self._one_of(size=size, shape=shape, sizes=sizes), least=-1)


class Expand(_ToSize):
    """`Tensor.expand`: stretches dimensions of size 1. A size of -1 stays as it is."""

    def forward(self, input: Tensor) -> Tensor:
        return input.expand(self.size)


class ExpandAs(_Operation):
    """Expands its first input to the shape of its second."""

    def forward(self, input: Tensor, other: Tensor) -> Tensor:
        return input.expand(other.shape)


class View(_ToSize):
    """`Tensor.view`, but it copies where the strides allow no view.

    A link changes strides, so otherwise a spec would work under one placement and not another.
    """

    def forward(self, input: Tensor) -> Tensor:
        return input.reshape(self.size)


class ViewAs(_Operation):
    """Gives its first input the shape of its second, as View does."""

    def forward(self, input: Tensor, other: Tensor) -> Tensor:
        return input.reshape(other.shape)


class Repeat(_Operation):
    """`Tensor.repeat`: tiles its input so many times along each dimension."""

    def __init__(
        self,
        repeats: Integers | None = None,
        *,
        sizes: Integers | None = None,
        size: Integers | None = None,
    ) -> None:
        super().__init__()
        given = self._one_of(repeats=repeats, sizes=sizes, size=size)
        self.repeats = self._integers(*given, least=0)

    def forward(self, input: Tensor) -> Tensor:
        return input.repeat(self.repeats)


class Permute(_Operation):
    """`Tensor.permute`: reorders dimensions."""

    def __init__(self, dims: Integers | None = None, *, axes: Integers | None = None) -> None:
        super().__init__()
        self.dims = self._integers(*self._one_of(dims=dims, axes=axes))

    def forward(self, input: Tensor) -> Tensor:
        return input.permute(self.dims)


class Split(_Operation):
    """`torch.split`: a tuple of pieces, of one size or of the sizes listed."""

    def __init__(
        self,
        split_size: Integers | None = None,
        dim: int = 0,
        *,
        split_size_or_sections: Integers | None = None,
        size: Integers | None = None,
        sizes: Integers | None = None,
        sections: Integers | None = None,
    ) -> None:
        super().__init__()
        name, value = self._one_of(
            split_size=split_size,
            split_size_or_sections=split_size_or_sections,
            size=size,
            sizes=sizes,
            sections=sections,
        )
        self.split_size: int | list[int] = (
            list(self._integers(name, value, least=0))
            if isinstance(value, list | tuple)
            else self._integer(name, value, least=1)
        )
        self.dim = self._integer("dim", dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return torch.split(input, self.split_size, self.dim)


class Chunk(_Operation):
    """`torch.chunk`: a tuple of at most `chunks` pieces."""

    def __init__(self, chunks: int, dim: int = 0) -> None:
        super().__init__()
        self.chunks = self._integer("chunks", chunks, least=1)
        self.dim = self._integer("dim", dim)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return input.chunk(self.chunks, self.dim)
