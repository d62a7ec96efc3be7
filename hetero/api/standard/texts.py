"""Computes a row of numbers for each of a request's texts, and counts their tokens."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hetero.data.padding import guess_lengths
from hetero.errors import HeteroError, InputError, ModuleError, suggest
from hetero.pipeline.running.inference import Extras
from hetero.service.served_pipeline import ServedPipeline
from hetero.spec import BatchingSpec, PipelineSpec
from hetero.spec.tasks import task_inputs, task_modules

Keywords = dict[str, dict[str, Any]]


def prompt_keywords(spec: PipelineSpec, prompt_name: str | None) -> Keywords:
    """For the modules that go by a prompt's name."""
    if prompt_name is None:
        return {}
    tokenizers = [own for own in task_modules(spec, "hf.Tokenizer") if own.args.get("prompts")]
    pools = [own for own in task_modules(spec, "hf.Pool") if own.args.get("prompt_lengths")]
    for prompts in [own.args["prompts"] for own in tokenizers] or [{}]:
        if prompt_name not in prompts:
            hint = suggest(prompt_name, prompts) if prompts else "; it has none, so leave that out"
            raise InputError(f"the model has no prompt {prompt_name!r:.60}{hint}", "prompt_name")
    return {module.name: {"prompt_name": prompt_name} for module in tokenizers + pools}


async def compute_rows(
    served: ServedPipeline, columns: list[list[str]], keywords: Keywords
) -> tuple[Tensor, int]:
    """The first output as a matrix, for a column of texts for each input; and the tokens read."""
    spec, started = served.spec, time.monotonic()
    inputs, output = dict(zip(task_inputs(spec), columns, strict=True)), spec.outputs[0]
    masks = [f"{module.name}.attention_mask" for module in task_modules(spec, "hf.Tokenizer")]
    extras = Extras.of(masks, keywords)

    async def compute(batch: Mapping[str, list[str]]) -> tuple[Tensor, int]:
        results = await served.infer_admitted(dict(batch), (output,), started, extras)
        matrix = _as_matrix(spec, results[output], len(next(iter(batch.values()))))
        return matrix, sum(int(results[mask].count_nonzero()) for mask in masks)

    size = (spec.batching or BatchingSpec()).max_size
    with served.admitted():
        if len(columns[0]) <= size or spec.unbatched_class([output]):
            return await compute(inputs)
        lengths = await asyncio.to_thread(guess_lengths, inputs)
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        done: dict[int, tuple[Tensor, int]] = {}

        async def take_batches(starts: Iterator[int]) -> None:
            for start in starts:
                rows = order[start : start + size]
                batch = {name: [texts[row] for row in rows] for name, texts in inputs.items()}
                try:
                    done[start] = await compute(batch)
                except ModuleError as error:
                    raise error.reworded(f"in the batch of the texts {rows}, {error}") from None

        # Enough batches to keep every worker busy, and no more, so that other requests get a turn.
        starts = iter(range(0, len(order), size))
        actors = sum(map(len, served.require_pipeline().driver.replicas))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(actors + 1):
                    group.create_task(take_batches(starts))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    matrices, tokens = zip(*(done[start] for start in sorted(done)), strict=True)
    return torch.cat(matrices)[torch.tensor(order).argsort()], sum(tokens)


def misfit(spec: PipelineSpec, fault: str) -> HeteroError:
    """For an output that planning could not judge."""
    return HeteroError(
        f"pipeline '{spec.name}' has task: {spec.task}, but its output '{spec.outputs[0]}' "
        f"{fault}; mend its spec or its modules"
    )


def _as_matrix(spec: PipelineSpec, value: Any, rows: int) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point() and not value.is_nested):
        raise misfit(spec, "is not a tensor of floating numbers")
    is_score = value.shape in ((rows,), (rows, 1))
    if not (is_score if spec.task == "rerank" else value.ndim == 2 and len(value) == rows):
        raise misfit(spec, f"has the shape {list(value.shape)} for {rows} text(s)")
    if not value.isfinite().all():
        raise misfit(spec, "has values that are not finite")
    return value.reshape(rows, -1)
