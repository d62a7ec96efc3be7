"""`hf.Generate`: new tokens for each row, whatever other rows share its batch."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hetero.errors import ModuleError, SpecError, did_you_mean
from hetero.modules.hf.loading import find_tokenizer, generating_task
from hetero.modules.hf.model import Model
from hetero.modules.hf.padding import IGNORED, check_length, positions_of, with_padding_moved
from hetero.modules.hf.transcription import Transcriber, TranscriptionSettings, window_frames
from hetero.modules.hf.uneven import is_uneven, joined, rows_of

_DEFAULT_NEW_TOKENS = 20  # as in transformers
_LIMITS = {"max_new_tokens": 1 << 17, "max_length": 1 << 17, "num_beams": 64}
# These look at the prompt's tokens or its length, and would take padding for a part of it.
# Each has the value at which it does nothing.
_SEEING_PADDING = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"], 0),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "forced_bos_token_id"]),
}
# On a GPU only the prompt's ids are checked.
_TOKENS_FED = ("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")
KEYWORDS = (
    *_LIMITS,
    *_SEEING_PADDING,
    *("min_new_tokens", "early_stopping", "length_penalty", "stop_strings", "use_cache"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "renormalize_logits", "remove_invalid_values"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("language", "task", "return_timestamps"),  # Whisper's
)


class Generate(Model):
    """Every row is padded to the most new tokens allowed, so that its shape is its own too."""

    model: Any

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        adapter: str | None = None,
        *,
        dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> None:
        _check_keywords(keywords)
        task = generating_task(name, revision)
        super().__init__(name, task, revision=revision, adapter=adapter, dtype=dtype)
        if not self.model.can_generate():
            raise SpecError(f"{type(self.model).__name__} cannot generate; name a model that can")
        self._is_seq2seq = self.model.config.is_encoder_decoder
        self._is_whisper = self.model.config.model_type == "whisper"
        # Whisper keeps within its positions itself.
        self._room = None if self._is_whisper else positions_of(self.model, "decoder")
        self._keywords = {"use_cache": True, "num_return_sequences": 1, **keywords}
        if not (self._setting("max_new_tokens") or self._setting("max_length")):
            self._keywords["max_new_tokens"] = _DEFAULT_NEW_TOKENS
        elif self._room and not (self._setting("max_new_tokens") or "max_length" in keywords):
            self._keywords["max_length"] = min(self._setting("max_length"), self._room)
        self._tokenizer = tokenizer = find_tokenizer(name, revision)
        if self._setting("stop_strings"):
            if tokenizer is None:
                raise SpecError(f"stop_strings needs a tokenizer; save one in {name!r:.100}")
            self._keywords["tokenizer"] = tokenizer
        self._vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        for key in _TOKENS_FED:
            if not all(0 <= id < self._vocabulary for id in _listed(keywords.get(key))):
                raise SpecError(f"{key} is {keywords[key]}; give 0 to {self._vocabulary - 1}")
        self._ends = _listed(self._setting("eos_token_id"))
        self._filler = self._token_that_decodes_to_nothing(tokenizer)
        self._keywords["pad_token_id"] = max(self._filler, 0)  # which a finished row is fed
        # Whisper samples at any temperature that it is given, and at none else.
        self._samples = bool(
            keywords.get("temperature") if self._is_whisper else self._setting("do_sample")
        )
        self._seed = int(torch.randint(1 << 31, (), device="cpu"))  # follows the spec's seed

    def forward(self, *args: Any, transcribe: Any = None, **kwargs: Any) -> Any:
        """It takes a tokenizer's or a processor's result, or the model's inputs by keyword."""
        if transcribe is not None:
            return self._transcribe(dict(args[0]), TranscriptionSettings(**transcribe))
        if args and isinstance(args[0], Mapping):
            inputs = {**args[0], **kwargs}
        else:
            inputs = dict(zip((self.model.main_input_name, "attention_mask"), args, strict=False))
            inputs |= kwargs
        if any(map(is_uneven, inputs.values())):
            return joined([self.forward(row) for row in rows_of(inputs)])
        if not inputs or not all(isinstance(value, Tensor) for value in inputs.values()):
            raise ModuleError("hf.Generate takes the result of an hf.Tokenizer or an hf.Processor")
        inputs.pop("token_type_ids", None)
        inputs.pop("labels", None)  # an hf.Chat's
        if "input_ids" in inputs:
            inputs = self._aligned(inputs)
        made: dict[int, Tensor] = {}
        for rows in self._groups(inputs):
            tokens = self._generate(_unpadded({key: value[rows] for key, value in inputs.items()}))
            made.update(zip(rows, self._padded(tokens), strict=True))
        return joined([made[row] for row in sorted(made)])

    def _transcribe(self, inputs: dict[str, Any], settings: TranscriptionSettings) -> Any:
        """For the transcription route: the `input_ids`, and `transcripts` with more of each row."""
        seconds = inputs.pop("seconds")
        if not (self._is_whisper and self._tokenizer):
            if settings != TranscriptionSettings():
                raise ModuleError(
                    "only Whisper takes a language, a prompt or a temperature, or gives "
                    "timestamps; leave those out, and ask for json or text"
                )
            transcripts = [{"seconds": length} for length in seconds]
            return {"input_ids": self.forward(inputs), "transcripts": transcripts}
        features = inputs["input_features"]
        rows = features if isinstance(features, list) else features.split(1)
        transcriber = Transcriber(self.model, self._tokenizer, self._keywords, settings)
        made = transcriber.transcribe(rows, seconds, self._seed)
        tokens = pad_sequence([ids for ids, _ in made], batch_first=True, padding_value=IGNORED)
        return {"input_ids": tokens, "transcripts": [transcript for _, transcript in made]}

    def _is_long_sound(self, inputs: dict[str, Tensor]) -> bool:
        features = inputs.get("input_features") if self._is_whisper else None
        return features is not None and features.shape[-1] > window_frames(self.model.config)

    def _setting(self, key: str) -> Any:
        return self._keywords.get(key, getattr(self.model.generation_config, key, None))

    def _token_that_decodes_to_nothing(self, tokenizer: Any) -> int:
        """Any token may be given as the end or the padding, but hf.Decode shows ordinary ones."""
        ids = _listed(self._setting("pad_token_id"))
        ids += _listed(self.model.generation_config.eos_token_id)
        if tokenizer is not None:
            added = tokenizer.added_tokens_decoder
            special = [*tokenizer.all_special_ids, *(id for id in added if added[id].special)]
            ids = [id for id in ids if id in special] + special
        return next((id for id in ids if 0 <= id < self._vocabulary), IGNORED)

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
        inputs = inputs | {"input_ids": ids, "attention_mask": mask}
        return with_padding_moved(inputs, to_front=not self._is_seq2seq)

    def _groups(self, inputs: dict[str, Tensor]) -> list[list[int]]:
        """The rows that can be generated together."""
        rows = range(len(next(iter(inputs.values()))))
        is_recurrent = self.model.config.model_type == "rwkv"  # its cache mixes a batch's rows
        lacks_mask = self._is_long_sound(inputs) and "attention_mask" not in inputs
        if self._samples or is_recurrent or lacks_mask or self._overruns_stop_strings():
            return [[row] for row in rows]
        if "input_ids" not in inputs or not self._minds_padding():
            return [list(rows)]
        by_length = defaultdict(list)
        for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
            by_length[length].append(row)
        return list(by_length.values())

    def _overruns_stop_strings(self) -> bool:
        """Only a greedy search with an end token pads a row that has met one."""
        pads = self._ends and self._filler != IGNORED and self._setting("num_beams") in (None, 1)
        return bool(self._setting("stop_strings")) and not pads

    def _minds_padding(self) -> bool:
        keys = [k for k in _SEEING_PADDING if k.startswith("encoder") or not self._is_seq2seq]
        if any(self._setting(key) not in (None, _SEEING_PADDING[key]) for key in keys):
            return True
        if self._is_seq2seq:
            return False
        return not (self._setting("max_new_tokens") and "position_ids" in self._parameters_in_order)

    def _generate(self, inputs: dict[str, Tensor]) -> Tensor:
        has_prompt = "input_ids" in inputs and not self._is_seq2seq
        start = inputs["input_ids"].shape[1] if has_prompt else 1
        if self._is_seq2seq:
            check_length(inputs.get("input_ids"), self._positions)
        self._check_room(start, has_prompt)
        device = self.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if self._samples:
                prompt = inputs[self.model.main_input_name].cpu().flatten().view(torch.uint8)
                torch.manual_seed(zlib.crc32(prompt.numpy().data, self._seed))
            # By its timestamps Whisper knows where the next window begins.
            needed = {"return_timestamps": True} if self._is_long_sound(inputs) else {}
            result = self.model.generate(**inputs, **self._keywords | needed)
        tokens = result if isinstance(result, Tensor) else result["sequences"]
        if self._is_whisper:  # it has taken its own start and end off already
            return tokens
        tokens = tokens[:, start:]
        is_end = torch.isin(tokens, tokens.new_tensor(self._ends)).long()
        return tokens.masked_fill(is_end.cumsum(1) > is_end, self._filler)

    def _check_room(self, start: int, has_prompt: bool) -> None:
        key = "max_new_tokens" if self._setting("max_new_tokens") else "max_length"
        total = self._setting(key) + (start if key == "max_new_tokens" else 0)
        if self._room is None or total - 1 <= self._room:  # the last token is never read
            return
        subject, fix = f"a {key} of {self._setting(key):,} needs", f"lower {key}"
        if has_prompt and key == "max_new_tokens":
            subject = f"a prompt of {start:,} tokens and {total - start:,} new ones need"
            fix = f"give the hf.Tokenizer a max_length that leaves room, or {fix}"
        raise ModuleError(f"{subject} more than the model's {self._room:,} positions; {fix}")

    def _padded(self, tokens: Tensor) -> Sequence[Tensor]:
        """Each row by itself. Whisper's limit is for one window, so its rows may be longer."""
        width = self._setting("max_new_tokens") or self._setting("max_length")
        if tokens.shape[1] <= width:
            tokens = nn.functional.pad(tokens, (0, width - tokens.shape[1]), value=self._filler)
            return tokens.split(1)
        lengths = (tokens != self._filler).cumsum(1).argmax(1).add(1).clamp(min=width)
        return [row[None, :length] for row, length in zip(tokens, lengths.tolist(), strict=True)]


def _listed(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    for key, value in keywords.items():
        if key not in KEYWORDS:
            hint = did_you_mean(key, KEYWORDS) or "; the manual lists those that it takes"
            raise SpecError(f"hf.Generate has no argument {key!r:.60}{hint}")
        if key in _LIMITS and not (type(value) is int and 0 < value <= _LIMITS[key]):
            raise SpecError(f"{key} is {value!r:.60}; give a number from 1 to {_LIMITS[key]:,}")
        if key == "return_timestamps" and not isinstance(value, bool | None):
            raise SpecError(f"{key} is {value!r:.60}; give true, for each segment's, or false")


def _unpadded(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the columns that are padding in every row."""
    if "input_ids" not in inputs:
        return inputs
    used = inputs["attention_mask"].bool().any(0)
    return inputs | {key: inputs[key][:, used] for key in ("input_ids", "attention_mask")}
