"""What a stage does next with the micro-batches of one run: one forward, one backward."""

from collections.abc import Container
from typing import Literal

Direction = Literal["forward", "backward"]


def next_direction(
    forwards_begun: int,
    backwards_begun: int,
    ready_forward: Container[int],
    ready_backward: Container[int],
    most_held: int,
) -> Direction | None:
    """Prefer backward, which frees activations, and hold at most `most_held` micro-batches.

    Each direction goes strictly in number order, whatever the order of arrival, so that
    gradients and running statistics have the same bits every time.
    """
    if backwards_begun in ready_backward:
        return "backward"
    if forwards_begun in ready_forward and forwards_begun - backwards_begun < most_held:
        return "forward"
    return None
