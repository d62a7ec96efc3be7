"""Continuous batching: prompts join a running generation, and leave it one by one.

transformers' own paged cache, scheduler and batches do the work. But its loop is not started: the
worker takes each step on its own thread, between its other tasks. And each sequence chooses its
tokens by itself, with what `generate` would use for it alone, so that all keywords keep working.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hetero.modules.hf.generation_plans import MOST_SEQUENCES, PAGE_TOKENS, STEP_TOKENS
from hetero.modules.hf.loading import import_transformers
from hetero.modules.hf.padding import positions_of

_ROW_BY_ROW = "hetero_row_by_row"


class Sequence:
    """One prompt and its new tokens. `on_token` is told each, and gives True to end it."""

    def __init__(
        self,
        model: Any,
        prompt: Tensor,
        keywords: Mapping[str, Any],
        seed: int,
        on_token: Callable[[int], bool] | None,
    ) -> None:
        keywords = {**keywords, "use_cache": False, "cache_implementation": None}
        if strings := keywords.get("stop_strings", model.generation_config.stop_strings):
            transformers = import_transformers()  # it would not hand the tokenizer on
            criterion = transformers.StopStringCriteria(keywords.pop("tokenizer"), strings)
            keywords |= {"stop_strings": None, "stopping_criteria": [criterion]}
        self._process, self._is_over, samples = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), custom_generate=_prepared, **keywords
        )
        self._generator = torch.Generator(prompt.device).manual_seed(seed) if samples else None
        self._on_token = on_token
        self.ids = prompt
        self.start = prompt.shape[1]
        self.has_ended = False

    def extend(self, logits: Tensor) -> int:
        scores = self._process(self.ids, logits)
        if self._generator is None:
            chosen = scores.argmax(1, keepdim=True)
        else:
            chosen = torch.multinomial(scores.softmax(1), 1, generator=self._generator)
        self.ids, token = torch.cat([self.ids, chosen], 1), int(chosen)
        is_stopped = self._on_token is not None and self._on_token(token)
        self.has_ended = is_stopped or bool(self._is_over(self.ids, scores))
        return token


def _prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> tuple[Any, Any, bool]:
    """In the place of `generate`'s loop."""
    return logits_processor, stopping_criteria, generation_config.do_sample


@dataclass(eq=False)
class Generation:
    """The rows of one call of an hf.Generate, which gives this in the place of its `result`."""

    engine: "Engine"
    sequences: list[Sequence]
    report: Callable[[], None]  # after each step that it took part in
    result: Callable[[], Tensor]
    error: Exception | None = None
    names: list[str] = field(default_factory=list)  # of its sequences, in the engine

    @property
    def has_ended(self) -> bool:
        return self.error is not None or all(row.has_ended for row in self.sequences)


class Engine:
    """Its cache is made on first use. It keeps nothing of a sequence that has left."""

    def __init__(self, model: Any, cache_tokens: int) -> None:
        self.cache_tokens = cache_tokens
        self._model = model
        self._manager: Any = None
        self._attention = ""
        self._running: dict[str, tuple[Generation, Sequence]] = {}
        self._numbers = itertools.count()

    def add(self, generation: Generation) -> None:
        if self._manager is None:
            self._start()
        for sequence in generation.sequences:
            generation.names.append(name := str(next(self._numbers)))
            self._running[name] = generation, sequence
            self._manager.add_request(sequence.ids[0].tolist(), name)

    def remove(self, generation: Generation) -> None:
        for name in generation.names:
            self._remove(name)

    def step(self) -> list[Generation]:
        """One forward, and the generations that took part. An error becomes theirs."""
        try:
            with torch.inference_mode():
                return self._step()
        except Exception as error:  # the cache may be half written
            generations = [generation for generation, _ in self._running.values()]
            self._manager, self._running = None, {}
            for generation in generations:
                generation.error = error
            return list(dict.fromkeys(generations))

    def _step(self) -> list[Generation]:
        processor = self._manager.batch_processor
        if not processor.prepare_next_batch():
            raise RuntimeError("transformers' scheduler chose none of the waiting prompts")
        batch = processor.inputs_and_outputs
        members = [self._running[entry.state.request_id] for entry in batch.requests_in_batch]
        is_due = [entry.has_new_token for entry in batch.requests_in_batch]
        due = list(itertools.compress(members, is_due))
        logits = self._forward(batch.get_model_kwargs(), len(due))
        tokens = [0] * len(due)
        for row, (generation, sequence) in enumerate(due):
            try:
                tokens[row] = sequence.extend(logits[row : row + 1])
            except Exception as error:
                generation.error = error
        batch.output_ids[0, : len(due)] = torch.tensor(tokens)
        processor.update_batch()
        for name, (generation, sequence) in list(self._running.items()):
            if sequence.has_ended or generation.error is not None:
                self._remove(name)
        return list(dict.fromkeys(generation for generation, _ in members))

    def _forward(self, inputs: dict[str, Any], count: int) -> Tensor:
        """The logits of the sequences that are due a token."""
        places = inputs["logits_indices"][: max(count, 1)].long()
        inputs |= {key: inputs[key].long() for key in ("input_ids", "position_ids")}
        is_shared = len(inputs["cu_seq_lens_q"]) > 2
        by_rows = is_shared and self._attention == "sdpa" and places.is_cpu
        with self._attending_by(_ROW_BY_ROW if by_rows else self._attention):
            if self._model._supports_logits_to_keep():
                return self._model(**inputs, logits_to_keep=places).logits[0].float()
            return self._model(**inputs).logits[0, places].float()

    def _remove(self, name: str) -> None:
        if self._running.pop(name, None) is not None:
            self._manager.cancel_request(name)
            # After a full cache, transformers admits no more until it ends a sequence itself.
            self._manager.batch_processor.scheduler.block_new_requests = False

    def _start(self) -> None:
        transformers, model = import_transformers(), self._model
        step_tokens = min(STEP_TOKENS, positions_of(model, "decoder") or STEP_TOKENS)
        config = transformers.ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=self.cache_tokens // PAGE_TOKENS,
            max_batch_tokens=max(step_tokens, MOST_SEQUENCES),
            max_requests_per_batch=MOST_SEQUENCES,
            allow_block_sharing=False,  # shared pages would outlive their weights
            auto_switch_to_flash=False,  # which may fetch code from the hub
            use_cuda_graph=False,
            use_async_batching=False,
        )
        endless = transformers.GenerationConfig(eos_token_id=-1, do_sample=False)
        gpus = [model.device] if model.device.type == "cuda" else []
        with self._attending_by(model.config._attn_implementation), torch.random.fork_rng(gpus):
            manager = model.init_continuous_batching(endless, config)
            manager.batch_processor = manager._get_batch_processor()
            self._attention = model.config._attn_implementation
        transformers.AttentionInterface.register(_ROW_BY_ROW, _attend_row_by_row)
        self._manager = manager

    @contextlib.contextmanager
    def _attending_by(self, implementation: str) -> Iterator[None]:
        """Between steps the model stays fit for `generate`."""
        config = self._model.config
        before, config._attn_implementation_internal = config._attn_implementation, implementation
        try:
            yield
        finally:
            config._attn_implementation_internal = before


def _attend_row_by_row(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **keywords: Any
) -> tuple[Tensor, None]:
    """transformers has each token attend to all sequences, under a mask, which a CPU pays for."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend

    queries, keys = (
        itertools.starmap(slice, itertools.pairwise(keywords[ends].tolist()))
        for ends in ("cu_seq_lens_q", "cu_seq_lens_k")
    )
    parts = []
    for own, seen in zip(queries, keys, strict=True):
        tensors = query[:, :, own], key[:, :, seen], value[:, :, seen]
        parts.append(attend(module, *tensors, attention_mask[..., own, seen], **keywords)[0])
    return torch.cat(parts, 1), None
