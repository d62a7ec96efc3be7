"""Counting, joining and splitting the rows of a batch: tensors, and lists of texts or files."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor

from hetero.adapters import ragged, tensors_in
from hetero.errors import InputError

Batch = dict[str, Any]


def has_rows(value: Any) -> bool:
    """A scalar input has none, and goes to every part of a batch whole."""
    return not isinstance(value, Tensor) or value.dim() > 0


def count_rows(batch: Mapping[str, Any]) -> int:
    """The length that all inputs share."""
    rows = {name: len(value) for name, value in batch.items() if has_rows(value)}
    first = next(iter(rows), None)
    for name, count in rows.items():
        if first is not None and count != rows[first]:
            raise InputError(
                f"input '{name}' has {count} rows but '{first}' has {rows[first]}; "
                "a batch needs the same number in each",
                field=f"inputs.{name}",
            )
        if count == 0:
            raise InputError(f"input '{name}' has no rows to train on", field=f"inputs.{name}")
    return 1 if first is None else rows[first]


def shape_of(value: Any) -> tuple[int, ...]:
    """As far as all rows share it: a list's is its length, and a jagged tensor's lacks an axis."""
    if not isinstance(value, Tensor):
        return (len(value),)
    return (value.size(0), *value.shape[2:]) if value.is_nested else tuple(value.shape)


def size_in_bytes(value: Any) -> int:
    """Of the tensors, texts and files in a batch or a result."""
    if isinstance(value, Tensor):
        return value.numel() * value.itemsize
    if type(value) is list and (kinds := {*map(type, value)}) <= {str, bytes, list}:
        if kinds == {list}:
            return size_in_bytes(list(chain.from_iterable(value)))
        if list not in kinds:
            return sum(map(len, value))
    if isinstance(value, dict | list | tuple):
        return sum(map(size_in_bytes, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


def take_rows(batch: Mapping[str, Any], rows: slice | Tensor) -> Batch:
    """`rows` is a range of rows, or their numbers."""

    def take(value: Any) -> Any:
        if ragged.is_jagged(value):
            return ragged.take(value, rows)
        if isinstance(rows, slice):
            return value[rows]
        if isinstance(value, Tensor):
            return value.index_select(0, rows)
        return list(map(value.__getitem__, rows.tolist()))

    return {name: take(value) if has_rows(value) else value for name, value in batch.items()}


def join_rows(parts: Sequence[Batch]) -> Batch:
    joined = dict(parts[0])
    for name, first in joined.items():
        if has_rows(first):
            values = [part[name] for part in parts]
            joined[name] = [*chain(*values)] if isinstance(first, list) else _joined(values)
    return joined


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return ragged.join(tensors) if tensors[0].is_nested else torch.cat(list(tensors))


def split_rows(outputs: Batch, sizes: list[int]) -> list[Batch] | None:
    """Each part's rows of every output, or None if some output does not have those rows."""
    try:
        return _split(outputs, sizes, sum(sizes))
    except _HasNoRows:
        return None


def is_list_of_rows(value: Any) -> bool:
    """As texts are. A list that holds tensors is a structure, like a tuple."""
    return type(value) is list and not any(True for _ in tensors_in(value))


def join_results(parts: Sequence[Any]) -> Any:
    """The inverse of `split_rows`. Raises `ValueError` if they differ in more than their rows."""
    first = parts[0]
    if isinstance(first, Tensor):
        if len({shape_of(part)[1:] for part in parts}) > 1:
            raise ValueError("their rows have different shapes")
        return _joined(parts)
    if is_list_of_rows(first):
        return [*chain(*parts)]
    if isinstance(first, dict):
        return {key: join_results([part[key] for part in parts]) for key in first}
    if isinstance(first, list | tuple):
        return _like(first, [join_results(each) for each in zip(*parts, strict=True)])
    return first


def reordered(results: Any, order: Tensor) -> Any:
    """Outputs with their rows in that order."""
    if isinstance(results, Tensor) or is_list_of_rows(results):
        return take_rows({"": results}, order)[""]
    if isinstance(results, dict):
        return {key: reordered(each, order) for key, each in results.items()}
    return _like(results, [reordered(each, order) for each in results])


class _HasNoRows(Exception):
    pass


def _split(value: Any, sizes: list[int], count: int) -> Any:
    """A value with no rows, such as a number, might tell one caller about another's."""
    if isinstance(value, Tensor):
        if value.is_nested:
            if value.size(0) == count:
                bounds = pairwise(accumulate(sizes, initial=0))
                return [ragged.take(value, slice(*each)) for each in bounds]
        elif value.shape[:1] == (count,) and value.layout == torch.strided:
            return value.split_with_sizes(sizes)
    elif isinstance(value, dict) and value:
        shares = zip(*[_split(each, sizes, count) for each in value.values()], strict=True)
        return [dict(zip(value, share, strict=True)) for share in shares]
    elif is_list_of_rows(value):
        if len(value) == count:
            return [value[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
    elif isinstance(value, list | tuple) and value:
        shares = zip(*[_split(each, sizes, count) for each in value], strict=True)
        return [_like(value, share) for share in shares]
    raise _HasNoRows


def _like(original: Any, items: Sequence[Any]) -> Any:
    return original._make(items) if hasattr(original, "_make") else type(original)(items)
