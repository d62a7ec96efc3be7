"""Orders a window's rows by their length, so that a batch needs little padding."""

import contextlib

import torch

from hetero.data.batches import Batch, length_of_item, take_rows
from hetero.pipeline.pipeline import Pipeline

_COUNTED_AT_ONCE = 128


def shortest_first(pipeline: Pipeline, inputs: Batch) -> torch.Tensor | None:
    """The rows' places. Their tokens are counted where that pays, and else guessed.

    None if nothing would pad them, as for texts that are only hashed.
    """
    modules = pipeline.spec.modules
    padded = {each for module in modules if module.type != "Hash" for each in module.references}
    lists = [each for name, each in inputs.items() if isinstance(each, list) and name in padded]
    if not lists:
        return None
    guesses = [sum(map(length_of_item, items)) for items in zip(*lists, strict=True)]
    order = torch.tensor(guesses).argsort(stable=True)
    is_long = len(order) > _COUNTED_AT_ONCE
    if is_long and (tokens := _count_tokens(pipeline, inputs, order)) is not None:
        order = order[tokens.argsort(stable=True)]
    return order


def _count_tokens(pipeline: Pipeline, inputs: Batch, order: torch.Tensor) -> torch.Tensor | None:
    """A guess leaves a tenth to a half more padding, but counting tokenizes every text twice.

    That is little beside a model on the CPU. Beside one on a GPU, the tokenizer may set the pace.
    """
    spec, counts = pipeline.spec, []
    needed = spec.needed(spec.outputs)
    names = [e.name for e in spec.modules if e.type == "hf.Tokenizer" and e.name in needed]
    if not names or any(worker.device != "cpu" for worker in pipeline.plan.workers):
        return None
    parts = (take_rows(inputs, rows) for rows in order.split(_COUNTED_AT_ONCE))
    masks = tuple(f"{name}.attention_mask" for name in names)
    with contextlib.closing(pipeline.stream(parts, masks)) as results:
        for _, future in results:
            if future.exception() is not None:  # which the rows' own run will report
                return None
            counts.append(torch.stack([mask.sum(1) for mask in future.result().values()]).sum(0))
    return torch.cat(counts)
