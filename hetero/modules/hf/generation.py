"""`hf.Generate`: new tokens for each row, whatever other rows share its batch.

Where it can, it hands its rows to `continuous.py`. Otherwise it batches in the plain way, by
transformers' `generate`, and a batch lasts as long as its longest row.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hetero.errors import ModuleError, SpecError, did_you_mean
from hetero.modules.hf import continuous
from hetero.modules.hf.answers import Answer, CallReader, ChatSettings, Tell, TextReader
from hetero.modules.hf.generation_calls import Call, Keywords
from hetero.modules.hf.loading import find_tokenizer, generating_task
from hetero.modules.hf.model import Model
from hetero.modules.hf.padding import IGNORED, check_length, positions_of, with_padding_moved
from hetero.modules.hf.transcription import Transcriber, TranscriptionSettings, window_frames
from hetero.modules.hf.uneven import is_uneven, joined, rows_of

_DEFAULT_NEW_TOKENS = 20  # as in transformers
_LIMITS = {"max_new_tokens": 1 << 17, "max_length": 1 << 17, "num_beams": 64}
_LIMITS |= {"cache_tokens": 1 << 22}
# These look at the prompt's tokens or its length, and would take padding for a part of it.
# Each has the value at which it does nothing.
_SEEING_PADDING = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"], 0),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "forced_bos_token_id"]),
}
_NEVER_BATCHED = ("rwkv", "recurrent_gemma")  # their state mixes rows, or takes padding in
# On a GPU only the prompt's ids are checked.
_TOKENS_FED = ("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id")
KEYWORDS = (
    *("max_new_tokens", "max_length", "num_beams"),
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
    engine: continuous.Engine | None = None  # `fit_to_spec` gives it one, if it can use one

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        adapter: str | None = None,
        cache_tokens: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> None:
        check_arguments(keywords | {"cache_tokens": cache_tokens})
        task = generating_task(name, revision)
        super().__init__(name, task, revision=revision, adapter=adapter, dtype=dtype)
        if not self.model.can_generate():
            raise SpecError(f"{type(self.model).__name__} cannot generate; name a model that can")
        self._is_seq2seq = self.model.config.is_encoder_decoder
        self._is_whisper = self.model.config.model_type == "whisper"
        # Whisper keeps within its positions itself.
        self._room = None if self._is_whisper else positions_of(self.model, "decoder")
        usual = {"use_cache": True, "num_return_sequences": 1}
        self._keywords = Keywords(usual | keywords, self.model.generation_config)
        if not (self._keywords["max_new_tokens"] or self._keywords["max_length"]):
            self._keywords["max_new_tokens"] = _DEFAULT_NEW_TOKENS
        elif self._room and not (self._keywords["max_new_tokens"] or "max_length" in keywords):
            self._keywords["max_length"] = min(self._keywords["max_length"], self._room)
        self._tokenizer = tokenizer = find_tokenizer(name, revision)
        if self._keywords["stop_strings"]:
            if tokenizer is None:
                raise SpecError(f"stop_strings needs a tokenizer; save one in {name!r:.100}")
            self._keywords["tokenizer"] = tokenizer
        self._vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        for key in _TOKENS_FED:
            if not all(0 <= id < self._vocabulary for id in _listed(keywords.get(key))):
                raise SpecError(f"{key} is {keywords[key]}; give 0 to {self._vocabulary - 1}")
        self._ends = _listed(self._keywords["eos_token_id"])
        self._filler = self._token_that_decodes_to_nothing(tokenizer)
        self._keywords["pad_token_id"] = max(self._filler, 0)  # which a finished row is fed
        self._seed = int(torch.randint(1 << 31, (), device="cpu"))  # follows the spec's seed

    def forward(
        self,
        *args: Any,
        transcribe: Any = None,
        chat: Any = None,
        tell: Tell = lambda pieces, is_last: None,
        may_wait: bool = False,
        **kwargs: Any,
    ) -> Any:
        """It takes a tokenizer's or a processor's result, or the model's inputs by keyword.

        `transcribe` and `chat` are a request's settings, and it will `tell` of a chat's answers.
        If its caller `may_wait`, it may return a `Generation`, whose engine is to be stepped.
        """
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
        call = Call(self._keywords, len(next(iter(inputs.values()))), tell)
        if chat is not None:
            self._follow_chat(call, inputs, msgspec.convert(chat, ChatSettings))
        if may_wait and self.engine and inputs.keys() == {"input_ids", "attention_mask"}:
            return self._join(self.engine, call, inputs)
        made: dict[int, Tensor] = {}
        for rows in self._groups(call, inputs):
            own = _unpadded({key: value[rows] for key, value in inputs.items()})
            made.update(zip(rows, self._generate(call, rows, own), strict=True))
        return self._result(call, [made[row] for row in sorted(made)])

    def _follow_chat(self, call: Call, inputs: dict[str, Tensor], chat: ChatSettings) -> None:
        if "input_ids" not in inputs or (self._tokenizer is None and (chat.stop or chat.tools)):
            raise ModuleError("the chat routes need a model that takes text, and its tokenizer")
        if not all(0 <= token < self._vocabulary for token in chat.logit_bias):
            raise ModuleError(f"logit_bias has an unknown token; give 0 to {self._vocabulary - 1}")
        keywords = self._keywords.changed(chat.sampling(self._keywords["top_k"] is not None))
        call.chat = chat
        for row, prompt in enumerate(_prompts(inputs)):
            ids, start = prompt.tolist(), 1 if self._is_seq2seq else len(prompt)
            limit = keywords["max_new_tokens"] or keywords["max_length"] - start
            if "max_new_tokens" not in chat.keywords:  # then as many as there is room for
                limit = max(min([limit, *(room - start for room in self._rooms())]), 1)
            call.keywords[row] = keywords.changed({"max_new_tokens": limit, "max_length": None})
            self._check_room(call.keywords[row], start, not self._is_seq2seq, is_chat=True)
            reader: TextReader | CallReader = TextReader(self._tokenizer)
            if chat.tools:
                reader = CallReader(self._tokenizer, self.model.config, ids, chat.tools)
            call.answers.append(Answer(row, ids, limit, self._ends, chat, reader))

    def _join(
        self, engine: continuous.Engine, call: Call, inputs: dict[str, Tensor]
    ) -> continuous.Generation:
        sequences = []
        for row, prompt in enumerate(_prompts(inputs)):
            self._check_room(call.keywords[row], len(prompt), has_prompt=True)
            if not 0 <= prompt.min() <= prompt.max() < self._vocabulary:  # or all rows would fail
                raise ModuleError(f"a prompt has an unknown id; give 0 to {self._vocabulary - 1}")
            keywords = call.keywords[row] | call.chat.penalties(len(prompt))
            seed = self._seed_of(call, row, prompt)
            on_token = call.answers[row].add if call.answers else None
            sequences.append(
                continuous.Sequence(self.model, prompt[None], keywords, seed, on_token)
            )

        def result() -> Tensor:
            return self._result(call, [row.ids[0, row.start :] for row in sequences])

        generation = continuous.Generation(engine, sequences, call.report, result)
        engine.add(generation)
        return generation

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

    def _token_that_decodes_to_nothing(self, tokenizer: Any) -> int:
        """Any token may be given as the end or the padding, but hf.Decode shows ordinary ones."""
        ids = _listed(self._keywords["pad_token_id"])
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
            start = self._keywords["bos_token_id"]  # stands for an empty prompt
            ids = nn.functional.pad(
                ids, (1, 0), value=self._keywords["pad_token_id"] if start is None else start
            )
            mask = torch.cat([mask.sum(1, keepdim=True) == 0, mask], 1)
        inputs = inputs | {"input_ids": ids, "attention_mask": mask}
        return with_padding_moved(inputs, to_front=not self._is_seq2seq)

    def _groups(self, call: Call, inputs: dict[str, Tensor]) -> list[list[int]]:
        """The rows that can be generated together."""
        rows, keywords = range(len(call.keywords)), call.keywords[0]
        is_recurrent = self.model.config.model_type in _NEVER_BATCHED
        lacks_mask = self._is_long_sound(inputs) and "attention_mask" not in inputs
        if self._samples(keywords) or is_recurrent or lacks_mask or self._overruns_stops(call):
            return [[row] for row in rows]
        if "input_ids" not in inputs:
            return [list(rows)]
        minds_padding = self._minds_padding(keywords)
        groups = defaultdict(list)
        for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
            groups[length * minds_padding, call.keywords[row]["max_new_tokens"]].append(row)
        return list(groups.values())

    def _samples(self, keywords: Keywords) -> bool:
        """Whisper samples at any temperature that it is given, and at none else."""
        return bool(keywords.get("temperature") if self._is_whisper else keywords["do_sample"])

    def _seed_of(self, call: Call, row: int, prompt: Tensor) -> int:
        if call.answers:
            return call.chat.seed_of(row)
        return zlib.crc32(prompt.cpu().flatten().view(torch.uint8).numpy().data, self._seed)

    def _overruns_stops(self, call: Call) -> bool:
        """Only a greedy search with an end token pads a row that has met a stop string."""
        pads = self._ends and self._filler != IGNORED and self._keywords["num_beams"] in (None, 1)
        if self._keywords["stop_strings"] and call.answers:  # which would count the padding
            return True
        return bool(self._keywords["stop_strings"] or call.chat.stop) and not pads

    def _minds_padding(self, keywords: Keywords) -> bool:
        keys = [k for k in _SEEING_PADDING if k.startswith("encoder") or not self._is_seq2seq]
        if any(keywords[key] not in (None, _SEEING_PADDING[key]) for key in keys):
            return True
        if self._is_seq2seq:
            return False
        return not (keywords["max_new_tokens"] and "position_ids" in self._parameters_in_order)

    def _generate(self, call: Call, rows: list[int], inputs: dict[str, Tensor]) -> list[Tensor]:
        keywords = call.keywords[rows[0]]
        has_prompt = "input_ids" in inputs and not self._is_seq2seq
        start = inputs["input_ids"].shape[1] if has_prompt else 1
        if self._is_seq2seq:
            check_length(inputs.get("input_ids"), self._positions)
        self._check_room(keywords, start, has_prompt)
        further = call.chat.penalties(start)
        if self._is_long_sound(inputs):  # by its timestamps Whisper knows where a window begins
            further["return_timestamps"] = True
        has_beams = keywords["num_beams"] not in (None, 1)
        if call.answers:
            further["stopping_criteria"] = [call.follower([] if has_beams else rows)]
        device = self.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if self._samples(keywords):
                torch.manual_seed(self._seed_of(call, rows[0], inputs[self.model.main_input_name]))
            result = self.model.generate(**inputs, **keywords | further)
        tokens = result if isinstance(result, Tensor) else result["sequences"]
        if self._is_whisper:  # it has taken its own start and end off already
            return list(tokens)
        tokens = tokens[:, start:]
        for row, made in zip(rows, tokens.tolist(), strict=True) if call.answers else ():
            if has_beams:  # which one wins is known only now
                any(map(call.answers[row].add, made))
        is_end = torch.isin(tokens, tokens.new_tensor(self._ends)).long()
        return list(tokens.masked_fill(is_end.cumsum(1) > is_end, self._filler))

    def _rooms(self) -> list[int]:
        """For a prompt and its new tokens, of which the last is never read."""
        positions = [] if self._room is None else [self._room + 1]
        return positions + ([self.engine.cache_tokens - 1] if self.engine else [])

    def _check_room(
        self, keywords: Keywords, start: int, has_prompt: bool, is_chat: bool = False
    ) -> None:
        key = "max_new_tokens" if keywords["max_new_tokens"] else "max_length"
        total = keywords[key] + (start if key == "max_new_tokens" else 0)
        if all(total <= room for room in self._rooms()):
            return
        subject, fix = f"a {key} of {keywords[key]:,} needs", f"lower {key}"
        if has_prompt and key == "max_new_tokens":
            subject = f"a prompt of {start:,} tokens and {total - start:,} new ones need"
            fix = f"shorten it, as an hf.Tokenizer with a max_length does, or {fix}"
        if is_chat:
            fix = "shorten the prompt, or lower max_tokens"
        if self.engine and (self._room is None or total <= self._room + 1):
            size = f"the cache's {self.engine.cache_tokens:,} tokens"
            raise ModuleError(f"{subject} more than {size}; {fix}, or raise cache_tokens")
        raise ModuleError(f"{subject} more than the model's {self._room:,} positions; {fix}")

    def _result(self, call: Call, rows: Sequence[Tensor]) -> Any:
        """Whisper's limit is for one window, so its rows may be longer."""
        call.finish()
        width = max(own["max_new_tokens"] or own["max_length"] for own in call.keywords)
        padded = []
        for row in rows:
            if len(row) > width:
                row = row[: max(int((row != self._filler).cumsum(0).argmax()) + 1, width)]
            padded.append(nn.functional.pad(row, (0, max(width - len(row), 0)), value=self._filler))
        return joined([row[None] for row in padded])


def _prompts(inputs: Mapping[str, Tensor]) -> list[Tensor]:
    pairs = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    return [ids[mask != 0] for ids, mask in pairs]


def _listed(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def check_arguments(arguments: Mapping[str, Any]) -> None:
    for key, value in arguments.items():
        if key in ("name", "revision", "adapter") or (key, value) == ("cache_tokens", None):
            continue
        if key not in (*KEYWORDS, "cache_tokens"):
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
