"""The errors for an input that does not fit its declaration."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetero.errors import InputError


class ElementError(InputError):
    """One element is at fault. A file's reader uses `position` to name its row and column."""

    def __init__(self, message: str, field: str, position: tuple[int, ...], fault: str) -> None:
        super().__init__(message, field)
        self.position = position
        self.fault = fault

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, (str(self), self.field)


class NoRows(InputError):
    """A file holds nothing, or only a header."""


def input_error(name: str, fault: str) -> InputError:
    return InputError(f"input '{name}' {fault}", f"inputs.{name}")


def element_error(
    name: str, shape: Sequence[int], flat_index: int, element: Any, reason: str
) -> ElementError:
    position = tuple(int(index) for index in np.unravel_index(flat_index, tuple(shape)))
    return error_at(name, position, f"{reprlib.repr(element)} {reason}")


def error_at(name: str, position: tuple[int, ...], fault: str) -> ElementError:
    place = "".join(f"[{index}]" for index in position)
    return ElementError(f"input '{name}'{place}: {fault}", f"inputs.{name}", position, fault)
