"""Learns what a batch costs from those that have run, and says which requests pay to merge."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hetero.data.batches import length_of_item

_TERMS = 6
_NOISE_SECONDS = 0.001  # counted as a fixed cost of every batch, so that cheap ones always merge
_TOLERANCE = 0.02  # a larger batch is preferred unless it is this much less efficient
_MEMORY = 0.995  # the weight that earlier batches keep at each fit
_EXPLORATION_PERIOD = 48  # batches
_ALIKE_BATCHES = 4
_RIDGE = 0.001  # what the measurements leave open counts as fixed cost, so that merging is tried


class Size(NamedTuple):
    rows: int
    length: int  # of the longest row, to which the others are taken to be padded


def length_of(inputs: Mapping[str, Any]) -> int:
    """About how many tokens the longest row has. With tensors alone it is 1."""
    length = 1
    for value in inputs.values():
        if type(value) is list:
            length += length_of_item(max(value, key=len))
    return length


class BatchCosts:
    """Seconds as a sum of `_terms`, each with a factor that is fitted, and never negative."""

    def __init__(self) -> None:
        self._factors = [0.0] * _TERMS
        self._products = np.zeros((_TERMS, _TERMS))  # the normal equations of least squares
        self._sums = np.zeros(_TERMS)
        self._unfitted: list[list[float]] = []
        self._unfitted_seconds = 0.0
        self._count = 0
        self._mean_seconds = 0.0
        self._next_exploration = 0
        self._explores_upwards = False
        self._last_choice = 0
        self._alike = 0  # times in a row that it was made, among several requests

    def record(self, size: Size, seconds: float) -> None:
        """Errors count relative to `seconds`, so that one stalled batch has little effect."""
        seconds += _NOISE_SECONDS
        self._unfitted.append([term / seconds for term in _terms(*size)])
        self._unfitted_seconds += seconds
        self._count += 1
        self._mean_seconds += (seconds - self._mean_seconds) / min(self._count, 16)
        if self._count <= 16 or self._unfitted_seconds > 0.5:
            self._fit()

    def seconds(self, rows: int, length: int) -> float:
        fixed, *others = map(float.__mul__, self._factors, _terms(rows, length))
        return max(fixed, _NOISE_SECONDS) + sum(others)

    def how_many(self, sizes: Sequence[Size]) -> int:
        """How many of these, from the first on, save the most time by running as one."""
        alone = {size: self.seconds(*size) for size in set(sizes)}
        rows, length, apart, gains = 0, 0, 0.0, []
        for size in sizes:
            rows, length, apart = rows + size.rows, max(length, size.length), apart + alone[size]
            gains.append(apart / self.seconds(rows, length))
        good_enough = max(gains) * (1 - _TOLERANCE)
        best = max(count for count, gain in enumerate(gains, 1) if gain >= good_enough)
        is_alike = best == self._last_choice and len(sizes) > 1
        self._last_choice, self._alike = best, (self._alike + 1) * is_alike
        if not self._is_time_to_explore():
            return best
        self._explores_upwards = best == 1 or (best < len(sizes) and not self._explores_upwards)
        return min(2 * best, len(sizes)) if self._explores_upwards else max(best // 4, 1)

    def _is_time_to_explore(self) -> bool:
        """Batches that are all of one size do not show what another would cost."""
        is_due = self._count >= self._next_exploration and self._alike >= _ALIKE_BATCHES
        if not is_due or self._mean_seconds < 5 * _NOISE_SECONDS:
            return False
        self._next_exploration = self._count + min(self._count, _EXPLORATION_PERIOD)
        return True

    def _fit(self) -> None:
        samples, self._unfitted, self._unfitted_seconds = np.array(self._unfitted), [], 0.0
        self._products = _MEMORY * self._products + samples.T @ samples
        self._sums = _MEMORY * self._sums + samples.sum(0)
        scales = np.sqrt(self._products.diagonal())
        products = self._products / np.outer(scales, scales) + np.diag(
            [0] + [_RIDGE] * (_TERMS - 1)
        )
        self._factors = (_non_negative_solution(products, self._sums / scales) / scales).tolist()


def _terms(rows: int, length: int) -> tuple[float, ...]:
    """The call; each row; each padded element; attention; and outgrowing the processor's caches."""
    padded = float(rows * length)
    return 1.0, float(rows), padded, padded * length, padded * padded, float(rows * rows)


def _non_negative_solution(products: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Least squares, dropping the most negative factor until none is left."""
    factors, used = np.zeros(len(sums)), list(range(len(sums)))
    while (solution := np.linalg.solve(products[np.ix_(used, used)], sums[used])).min() < 0:
        del used[solution.argmin()]
    factors[used] = solution
    return factors
