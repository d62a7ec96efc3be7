"""Batching by length. Every row is padded to the longest of its batch, and padding costs time.

So a batch has a budget of padding tokens: as many as cost about half of what a further call would.
"""

import math
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hetero.data.conversations import is_conversation

CPU_BUDGET = 32  # suits a transformer on a CPU

_TOKEN = re.compile(r"[A-Za-z0-9]{1,12}|\S")
_SAMPLE_CHARACTERS = 2048
_BYTES_FOR_A_TOKEN = 1024
_TOKENS_AROUND_A_MESSAGE = 5
_BATCHES_KEPT, _BATCHES_BETWEEN_FITS = 128, 8
_LEAST_CALL_SECONDS = 0.001  # so that a model which takes less always merges


def guess_lengths(batch: Mapping[str, Any]) -> list[int]:
    """About how many tokens each row has. Empty if the batch holds only tensors."""
    columns = [map(_guess_tokens, value) for value in batch.values() if type(value) is list]
    return list(map(sum, zip(*columns, strict=True)))


def count_within(budget: float, groups: Iterable[tuple[int, int]]) -> int:
    """How many of these groups, from the first on, make a batch. It has at least one.

    A group is a number of rows that stay together, and their length.
    """
    count = rows = longest = tokens = 0
    for group_rows, length in groups:
        rows += group_rows
        tokens += group_rows * length
        longest = max(longest, length)
        if rows * longest - tokens > budget:
            break
        count += 1
    return count


class MeasuredBudget:
    """For one pipeline, from a line through its recent batches' times: a call, plus the tokens.

    It is small on a CPU, and large on a GPU or wherever a text's length costs little.
    """

    def __init__(self) -> None:
        self.tokens: float = CPU_BUDGET
        self._recent: deque[tuple[int, float]] = deque(maxlen=_BATCHES_KEPT)
        self._count = 0

    def record(self, padded_tokens: int, seconds: float) -> None:
        self._recent.append((padded_tokens, seconds + _LEAST_CALL_SECONDS))
        self._count += 1
        if self._count % _BATCHES_BETWEEN_FITS == 0:
            tokens, times = np.array(self._recent).T
            if np.ptp(tokens):
                # Errors count relative to the time, so that one stalled batch has little effect.
                token, call = np.polyfit(tokens, times, 1, w=1 / times).tolist()
                self.tokens = max(call, _LEAST_CALL_SECONDS) / token / 2 if token > 0 else math.inf


def _guess_tokens(item: Any) -> int:
    """A text's words and marks tell twice as well as its characters."""
    if is_conversation(item):
        return sum(_TOKENS_AROUND_A_MESSAGE + _guess_tokens(turn["content"]) for turn in item)
    if isinstance(item, list):
        return 0  # a ragged row, which nothing pads
    if isinstance(item, bytes) or not item:
        return len(item) // _BYTES_FOR_A_TOKEN
    sample = item[:_SAMPLE_CHARACTERS]
    return len(_TOKEN.findall(sample)) * len(item) // len(sample)
