"""Looks for the best batch size with few measurements."""

from collections.abc import Callable

from hetero.tuning.prediction import WORTH_A_CHANGE

MOST_ROWS = 4096


def best_batch_size(
    start: int, rate: float, most: int, rate_at: Callable[[int], float | None]
) -> tuple[int, float]:
    """A size and its rate. It climbs by factors of four, and then of two, while the rate rises.

    `rate_at` gives None for a size that may not be used, or when the time is up.
    """
    rates: dict[int, float | None] = {start: rate}
    best = start
    for factor in (4, 2):
        for step in (factor, 1 / factor):
            while (size := min(max(int(best * step), 1), most)) not in rates:
                rates[size] = found = rate_at(size)
                if found is None or found < rate * WORTH_A_CHANGE:
                    break
                best, rate = size, found
    return best, rate
