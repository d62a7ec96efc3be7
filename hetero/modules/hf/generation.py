"""`hf.Generate`: new tokens for each row, whatever other rows share its batch."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hetero.errors import ModuleError, SpecError, did_you_mean
from hetero.modules.hf.loading import generating_task, load_tokenizer
from hetero.modules.hf.model import Model

_DEFAULT_NEW_TOKENS = 20  # as in transformers
_LIMITS = {"max_new_tokens": 1 << 17, "max_length": 1 << 17, "num_beams": 64}
# These look at the prompt's tokens or its length, and would take padding for a part of it.
_SEEING_PADDING = (
    *("repetition_penalty", "no_repeat_ngram_size", "min_length", "bad_words_ids"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "sequence_bias"),
)
_KEYWORDS = (
    *_LIMITS,
    *_SEEING_PADDING,
    *("min_new_tokens", "early_stopping", "length_penalty", "stop_strings", "use_cache"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "renormalize_logits", "remove_invalid_values"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("language", "task", "return_timestamps"),  # Whisper's
)


class Generate(Model):
    """Every row is padded to the most new tokens allowed, so that its shape is its own too."""

    model: Any

    def __init__(self, name: str, *, dtype: torch.dtype | None = None, **keywords: Any) -> None:
        _check_keywords(keywords)
        super().__init__(name, generating_task(name), dtype=dtype)
        if not self.model.can_generate():
            raise SpecError(f"{type(self.model).__name__} cannot generate; name a model that can")
        self._is_seq2seq = self.model.config.is_encoder_decoder
        self._keywords = {"use_cache": True, "num_return_sequences": 1, **keywords}
        if not (self._setting("max_new_tokens") or self._setting("max_length")):
            self._keywords["max_new_tokens"] = _DEFAULT_NEW_TOKENS
        if self._setting("stop_strings"):
            self._keywords["tokenizer"] = load_tokenizer(name)
        if self._setting("pad_token_id") is None:
            end = self._setting("eos_token_id")
            self._keywords["pad_token_id"] = (end[0] if isinstance(end, list) else end) or 0
        self._seed = int(torch.randint(1 << 31, (), device="cpu"))  # follows the spec's seed

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """It takes a tokenizer's or a processor's result, or the model's inputs by keyword."""
        if args and isinstance(args[0], Mapping):
            inputs = {**args[0], **kwargs}
        else:
            inputs = dict(zip((self.model.main_input_name, "attention_mask"), args, strict=False))
            inputs |= kwargs
        if not inputs or not all(isinstance(each, Tensor) for each in inputs.values()):
            raise ModuleError("hf.Generate takes the result of an hf.Tokenizer or an hf.Processor")
        inputs.pop("token_type_ids", None)
        if "input_ids" in inputs:
            inputs = self._aligned(inputs)
        first = next(iter(inputs.values()))
        width = self._setting("max_new_tokens") or self._setting("max_length")
        result = first.new_full(
            (len(first), width), self._setting("pad_token_id"), dtype=torch.long
        )
        for rows in self._groups(inputs):
            tokens = self._generate(_unpadded({key: each[rows] for key, each in inputs.items()}))
            result[rows, : tokens.shape[1]] = tokens[:, :width]
        return result

    def _setting(self, key: str) -> Any:
        return self._keywords.get(key, getattr(self.model.generation_config, key, None))

    def _aligned(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A model without an encoder goes on from the last column, so its padding must lead."""
        ids = inputs["input_ids"].long()
        mask = inputs.get("attention_mask", torch.ones_like(ids)).long()
        if not self._is_seq2seq:
            start = self._setting("bos_token_id")  # stands for an empty prompt
            ids = nn.functional.pad(
                ids, (1, 0), value=self._setting("pad_token_id") if start is None else start
            )
            mask = torch.cat([mask.sum(1, keepdim=True) == 0, mask], 1)
            order = mask.argsort(dim=1, stable=True)
            ids, mask = ids.gather(1, order), mask.gather(1, order)
        return inputs | {"input_ids": ids, "attention_mask": mask}

    def _groups(self, inputs: dict[str, Tensor]) -> list[list[int]]:
        """The rows that can be generated together."""
        rows = range(len(next(iter(inputs.values()))))
        if self._setting("do_sample"):
            return [[row] for row in rows]
        if "input_ids" not in inputs or not self._minds_padding():
            return [list(rows)]
        by_length = defaultdict(list)
        for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
            by_length[length].append(row)
        return list(by_length.values())

    def _minds_padding(self) -> bool:
        keys = [k for k in _SEEING_PADDING if k.startswith("encoder") or not self._is_seq2seq]
        if any(self._setting(key) not in (None, 0, 1 if "penalty" in key else 0) for key in keys):
            return True
        return not (self._is_seq2seq or self._setting("max_new_tokens"))

    def _generate(self, inputs: dict[str, Tensor]) -> Tensor:
        device = self.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if self._setting("do_sample"):
                prompt = inputs[self.model.main_input_name].cpu().contiguous().view(torch.uint8)
                torch.manual_seed(zlib.crc32(prompt.numpy().data, self._seed))
            result = self.model.generate(**inputs, **self._keywords)
        tokens = result if isinstance(result, Tensor) else result["sequences"]
        if not self._is_seq2seq:
            return tokens[:, inputs["input_ids"].shape[1] :]
        # Whisper has taken its own start off already.
        is_started = "input_ids" in inputs or self.model.config.model_type != "whisper"
        return tokens[:, 1:] if is_started else tokens


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    for key, value in keywords.items():
        if key not in _KEYWORDS:
            hint = did_you_mean(key, _KEYWORDS) or "; the manual lists those that it takes"
            raise SpecError(f"hf.Generate has no argument {key!r:.60}{hint}")
        if key in _LIMITS and not (type(value) is int and 0 < value <= _LIMITS[key]):
            raise SpecError(f"{key} is {value!r:.60}; give a number from 1 to {_LIMITS[key]:,}")


def _unpadded(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the columns that are padding in every row."""
    if "input_ids" not in inputs:
        return inputs
    used = inputs["attention_mask"].any(0)
    return inputs | {key: inputs[key][:, used] for key in ("input_ids", "attention_mask")}
