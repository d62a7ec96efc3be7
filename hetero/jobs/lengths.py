"""Cuts a window's rows into batches of like length, so that they need little padding."""

import contextlib
import math
from collections.abc import Iterator

import torch

from hetero.data.batches import Batch, count_rows, take_rows
from hetero.data.padding import CPU_BUDGET, count_within, guess_lengths
from hetero.modules.hf.padding import TOKENIZERS
from hetero.pipeline.pipeline import Pipeline

_COUNTED_AT_ONCE = 128


def cut_by_length(pipeline: Pipeline, inputs: Batch, size: int) -> Iterator[slice | torch.Tensor]:
    """The rows of each batch of up to `size`. The shortest come first, so that a trial is quick."""
    count, modules = count_rows(inputs), pipeline.spec.modules
    padded = {name for module in modules if module.type != "Hash" for name in module.references}
    texts = {name: value for name, value in inputs.items() if name in padded}
    if size == 1 or count <= size or not (lengths := guess_lengths(texts)):
        yield from (slice(start, start + size) for start in range(0, count, size))
        return
    order, budget = sorted(range(count), key=lengths.__getitem__), math.inf
    if count > _COUNTED_AT_ONCE and (counted := _count_tokens(pipeline, inputs, order)):
        lengths, budget = counted, CPU_BUDGET
        order.sort(key=lengths.__getitem__)
    start = 0
    while start < count:
        rows = [(1, lengths[row]) for row in order[start : start + size]]
        stop = start + count_within(budget, rows)
        yield torch.tensor(order[start:stop])
        start = stop


def _count_tokens(pipeline: Pipeline, inputs: Batch, order: list[int]) -> list[int] | None:
    """A guess leaves a tenth to a half more padding, but counting tokenizes every text twice.

    That is little beside a model on the CPU. Beside one on a GPU, the tokenizer may set the pace.
    """
    spec, needed = pipeline.spec, pipeline.spec.needed(pipeline.spec.outputs)
    tokenizers = [module.name for module in spec.modules if module.type in TOKENIZERS]
    masks = tuple(f"{name}.attention_mask" for name in tokenizers if name in needed)
    if not masks or any(worker.device != "cpu" for worker in pipeline.plan.workers):
        return None
    lengths = torch.zeros(len(order), dtype=torch.int64)
    parts = torch.tensor(order).split(_COUNTED_AT_ONCE)
    batches = (take_rows(inputs, rows) for rows in parts)
    with contextlib.closing(pipeline.stream(batches, masks)) as results:
        for rows, (_, future) in zip(parts, results, strict=True):
            if future.exception() is not None:  # which the rows' own run will report
                return None
            for mask in future.result().values():
                lengths[rows] += mask.sum(1)
    return lengths.tolist()
