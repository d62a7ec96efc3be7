"""The commonest layers as bare calls of their kernels, into memory that is used again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hetero.wire.frames import elements_of

Function = Callable[[Tensor], Tensor]


class Shortener:
    """What it gives holds while the modules' weights stay the same, and runs one at a time."""

    def __init__(self, most_bytes: int) -> None:
        self._rooms = list(torch.empty(2, most_bytes // 4, dtype=torch.float32, device="cpu"))
        self._transposed: dict[nn.Module, Tensor] = {}
        self._biases: dict[nn.Module, memoryview] = {}  # each repeated to fill a room

    def forget(self) -> None:
        self._transposed.clear()
        self._biases.clear()

    def shorten(
        self, chain: Sequence[nn.Module], input: Tensor, may_round: bool
    ) -> tuple[list[Function], Tensor | None]:
        """A function for each module, and the tensor that the last gives, if it is always the same.

        With `may_round`, results may differ from the modules' own in their last bits.
        """
        functions: list[Function] = []
        value: Tensor | None = input
        rooms = self._rooms.copy()
        for module in chain:
            if type(module) is nn.ReLU and value is not None and value is not input:
                functions.append(torch.relu_)
            elif value is not None and (out := _result_in(rooms[0], module, value)) is not None:
                functions.append(self._linear(module, out, may_round))
                value = out
                rooms.reverse()
            else:
                functions.append(module.forward)
                value = None
        return functions, value

    def _linear(self, linear: Any, out: Tensor, may_round: bool) -> Function:
        """What `addmm` does, but its broadcast of the bias would cost more than a small product."""
        matrix, add_product = self._matrix_of(linear, may_round), out.addmm_
        if linear not in self._biases:
            bias = linear.bias.detach().contiguous()
            most_rows = len(self._rooms[0]) // len(bias)
            self._biases[linear] = memoryview(elements_of(bias).tobytes() * most_rows)
        biases, elements = self._biases[linear][: out.nbytes], elements_of(out)

        def forward(input: Tensor) -> Tensor:
            elements[:] = biases
            return add_product(input, matrix)

        return forward

    def _matrix_of(self, linear: Any, may_round: bool) -> Tensor:
        matrix = linear.weight.detach().t()
        if not may_round:
            return matrix
        if linear not in self._transposed:  # over a few rows, BLAS then takes a third less time
            self._transposed[linear] = matrix.contiguous()
        return self._transposed[linear]


def _result_in(room: Tensor, module: nn.Module, value: Tensor) -> Tensor | None:
    """Where a `Linear` can write its result for a matrix."""
    if type(module) is not nn.Linear or module.bias is None or value.ndim != 2:
        return None
    if module.bias.dtype is not room.dtype or module.bias.shape != (module.out_features,):
        return None
    count = len(value) * module.out_features
    return room[:count].view(len(value), -1) if 0 < count <= len(room) else None
