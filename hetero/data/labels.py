"""An input with `classes`: each label becomes its position among them."""

import math
from typing import Any

from torch import Tensor

from hetero.data.input_errors import element_error
from hetero.data.nested import flatten, from_nested
from hetero.spec import InputSpec

_MOST_LISTED = 30


def positions_of(name: str, declared: InputSpec, value: Any, dtype: Any) -> Tensor:
    """A tensor holds positions already. So do other numbers, unless some class is a number."""
    classes = declared.classes or []
    if isinstance(value, Tensor):
        _check_positions(name, declared, value)
        return value
    known: dict[Any, Any] = {label: position for position, label in enumerate(classes)}
    numbers = {float(each): known[each] for each in classes if _is_number(each)}
    known |= numbers or {position: position for position in range(len(classes))}
    if declared.missing is not None:
        fill = known[declared.missing] if isinstance(declared.missing, str) else declared.missing
        known = {"": fill, None: fill} | ({} if numbers else {fill: fill}) | known
    shape, labels, _ = flatten(name, [value] if isinstance(value, str) else value)
    positions = []
    for index, label in enumerate(labels):
        if (position := _look_up(label, known)) is None:
            raise element_error(name, shape, index, label, _reason(classes, label))
        positions.append(position)
    return from_nested(name, positions, dtype).reshape(shape)


def _look_up(label: Any, known: dict[Any, Any]) -> Any:
    """Spaces around a label, and `1.0` for `1`, are a table's doing."""
    if isinstance(label, bool):
        spellings: list[Any] = [str(label), str(label).lower(), label]
    elif isinstance(label, str) and label not in known:
        spellings = [label.strip()]
        if _is_number(label) and any(type(each) is float for each in known):
            spellings.append(float(label))
    elif isinstance(label, float) and math.isnan(label):  # pandas' null
        spellings = [None]
    else:
        spellings = [label] if label is None or isinstance(label, str | int | float) else []
    return next((known[each] for each in spellings if each in known), None)


def _check_positions(name: str, declared: InputSpec, tensor: Tensor) -> None:
    count, values = len(declared.classes or []), tensor.detach().flatten().double()
    wrong = ~((values >= 0) & (values < count))
    if isinstance(declared.missing, int):
        wrong &= values != declared.missing
    if wrong.any():
        index = int(wrong.nonzero()[0])
        reason = f"is not a position among its classes, {_listed(declared.classes or [])}"
        raise element_error(name, tensor.shape, index, tensor.flatten()[index].item(), reason)


def _reason(classes: list[str], label: Any) -> str:
    fix = "give the input a `missing` value" if label in ("", None) else "correct it, or add it"
    return f"is not one of the classes {_listed(classes)}; {fix}"


def _listed(classes: list[str]) -> str:
    more = f" and {len(classes) - _MOST_LISTED:,} more" if len(classes) > _MOST_LISTED else ""
    return ", ".join(f"{each!r:.60}" for each in classes[:_MOST_LISTED]) + more


def _is_number(text: str) -> bool:
    return text.strip().removeprefix("-").removeprefix("+").replace(".", "", 1).isdecimal()
