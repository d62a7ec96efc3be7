"""Which rows a trial uses. Rows that are alike would pass it, however a module mixes them.

A trait is a way in which rows can differ. A trial vouches only for the traits of its rows, so the
first batch to show another gets a trial of its own.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetero.adapters import ragged
from hetero.data.batches import Batch, count_rows, has_rows, take_rows
from hetero.data.conversations import is_conversation
from hetero.data.jsonable import to_array, to_jsonable

Trait = tuple[str, float | None]
"""An input whose rows differ: in any way, or in how often they hold this value."""

# The usual marks of padding, and of targets to be ignored.
_MARKS = (0, -1, -100, 255)
_LENGTH = math.inf  # in the place of a mark: how many items a ragged row has
_SHORT_TEXT = 16  # characters


def possible_traits(
    batch: Batch, read_by_losses: Collection[str], ignored: Collection[int]
) -> set[Trait]:
    """`ignored` are the targets that the model's own modules say they ignore."""
    traits: set[Trait] = set()
    for name, value in batch.items():
        if has_rows(value):
            traits.add((name, None))
            if _is_ragged(value):
                traits.add((name, _LENGTH))
            is_dense = isinstance(value, Tensor) and not value.is_nested
            if is_dense and (name in read_by_losses or not _is_floating(value)):
                marks = (*_MARKS, math.nan) if _is_floating(value) else (*_MARKS, *ignored)
                traits.update((name, mark) for mark in marks)
    return traits


def traits_shown(batch: Batch, among: Iterable[Trait]) -> dict[Trait, tuple[int, int]]:
    """Each with two rows that differ in it."""
    return {
        trait: (int(counts.argmin()), int(counts.argmax()))
        for trait, counts in _counts(batch, among)
        if np.ptp(counts)
    }


def _counts(batch: Batch, among: Iterable[Trait]) -> Iterator[tuple[Trait, np.ndarray]]:
    """How much of each trait each row has, where any has some."""
    tables = {}
    for trait in among:
        name, mark = trait
        if mark == _LENGTH:
            yield trait, np.array(list(map(len, to_jsonable(batch[name]))))
            continue
        if name not in tables:
            tables[name] = _as_table(batch[name])
        table = tables[name]
        hits = table != table[:1] if mark is None else table == mark
        if mark is not None and math.isnan(mark):
            hits = np.isnan(table)
        if hits.any():
            yield trait, hits.sum(1)


def two_parts(
    batch: Batch, shown: Mapping[Trait, tuple[int, int]], least: int, total: int
) -> tuple[Batch, Batch]:
    """Rows that differ in these traits: at least `least` in each part, and about `total` in all."""
    rows = range(count_rows(batch))
    firsts = _filled({row for row, _ in shown.values()}, rows, least)
    size = max(total - len(firsts), least + (least > 1))  # unequal parts show a wrong weighing
    seconds = _filled({row for _, row in shown.values()}, rows[::-1], size)
    marks = dict(_counts(batch, (trait for trait in shown if trait[1] is not None)))
    for _ in range(len(marks)):  # in parts that have as much of a mark, a wrong weighing is right
        if even := [t for t, own in marks.items() if own[firsts].mean() == own[seconds].mean()]:
            seconds.append(shown[even[0]][1])
    return take_rows(batch, torch.tensor(firsts)), take_rows(batch, torch.tensor(seconds))


def altered(part: Batch) -> Batch:
    """Like rows, with other numbers and texts of other lengths. Ids and files cannot be made up."""
    generator = torch.Generator().manual_seed(0)

    def alter(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(_of_another_length, value))
        if not (has_rows(value) and _is_floating(value) and value.layout is torch.strided):
            return value
        noise = torch.rand(value.shape, generator=generator, device="cpu").to(value.dtype)
        return value / 2 + noise / 4  # what lay between 0 and 1 still does

    return {name: alter(value) for name, value in part.items()}


def _of_another_length(row: Any) -> Any:
    if is_conversation(row):
        return [turn | {"content": _of_another_length(turn["content"])} for turn in row]
    if type(row) is not str:
        return row
    return row[: len(row) // 4] if len(row) > _SHORT_TEXT else f"{row} and a few more words"


def _filled(chosen: set[int], others: range, size: int) -> list[int]:
    unused = [row for row in others[: size + len(chosen)] if row not in chosen] or others
    return [*sorted(chosen), *islice(cycle(unused), max(size - len(chosen), 0))]


def _is_ragged(value: Any) -> bool:
    return ragged.is_jagged(value) or (isinstance(value, list) and list in map(type, value[:1]))


def _as_table(value: Any) -> np.ndarray:
    if _is_ragged(value):
        value = list(map(repr, to_jsonable(value)))
    array = np.array(value, object) if isinstance(value, list) else to_array(value)
    return array.reshape(len(array), array.size // len(array))


def _is_floating(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()
