"""What a request to the chat routes asks of an `hf.Generate`, and its answer as that grows."""

import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from hetero.errors import ModuleError
from hetero.modules.hf.loading import import_transformers

_WINDOW_TOKENS, _CONTEXT_TOKENS = 48, 16  # decoded for each new token: at most, and at least
_UNSETTLED_CHARACTERS = 8  # a tokenizer that cleans up spaces may still change so many
_LEAST_TEMPERATURE = 1e-5  # below it the logits could overflow


class ChatSettings(msgspec.Struct, omit_defaults=True):
    """What is left out stays as the spec and the model have it."""

    keywords: dict[str, Any] = {}  # for transformers' `generate`
    seed: int = 0
    choices: int = 1  # so many rows in a row have one prompt
    prompts: int = 1  # of one request, with whose rows those of an equal request may be joined
    stop: list[str] = []
    tools: list[dict[str, Any]] = []
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}

    def seed_of(self, row: int) -> int:
        return zlib.crc32(f"{self.seed}/{row % (self.prompts * self.choices)}".encode())

    def sampling(self, has_top_k: bool) -> dict[str, Any]:
        """Its keywords, and whether to sample. transformers' `top_k` of 50 is no model's wish."""
        keywords = dict(self.keywords)
        if keywords.get("temperature", 1) < _LEAST_TEMPERATURE:
            unused = dict.fromkeys(["temperature", "top_p", "top_k", "min_p"])
            return keywords | unused | {"do_sample": False}
        if self.choices > 1 or keywords.keys() & {"temperature", "top_p", "top_k", "min_p"}:
            keywords["do_sample"] = True
        return keywords if has_top_k else {"top_k": None} | keywords

    def penalties(self, start: int) -> dict[str, Any]:
        """As keywords for `generate`, whose new tokens begin at this column."""
        if not (self.frequency_penalty or self.presence_penalty or self.logit_bias):
            return {}
        biased, biases = torch.tensor([*self.logit_bias]), torch.tensor([*self.logit_bias.values()])

        def penalize(ids: Tensor, scores: Tensor) -> Tensor:
            new = ids[:, start:]
            counts = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
            scores = scores - self.frequency_penalty * counts - self.presence_penalty * (counts > 0)
            scores[:, biased.long().to(scores.device)] += biases.to(scores)
            return scores

        return {"logits_processor": import_transformers().LogitsProcessorList([penalize])}


class Piece(NamedTuple):
    """News of one row. A run that is repeated starts again, with an `offset` of 0."""

    row: int
    offset: int  # of `text` in the whole answer
    text: str
    prompt_tokens: int
    tokens: int  # so far
    finish_reason: str | None = None
    reasoning: str = ""  # these two only at the end, and only with tools
    tool_calls: Sequence[tuple[str, str]] = ()  # each one's name, and its arguments in JSON


Tell = Callable[[list[Piece], bool], None]
"""Sends pieces to the caller, and says whether they are the last. It raises if that has left."""


def before_stop(text: str, stop: Sequence[str]) -> str:
    places = (text.find(string) for string in stop)
    return text[: min((place for place in places if place >= 0), default=None)]


class Answer:
    """One row's text, token by token. A piece holds only what no later token can change."""

    def __init__(
        self,
        row: int,
        prompt: list[int],
        limit: int,
        ends: Sequence[int],
        settings: ChatSettings,
        reader: "TextReader | CallReader",
    ) -> None:
        self._row = row
        self._prompt_tokens = len(prompt)
        self._limit = limit
        self._ends = ends
        self._stop = settings.stop
        self._reader = reader
        self._tokens = 0
        self._text = ""
        self._told = ""
        self._is_stopped = False
        self.has_ended = False

    def add(self, token: int) -> bool:
        """True once it has ended, after which it ignores tokens."""
        if not self.has_ended:
            self._tokens += 1
            self._take(self._reader.add(token).rstrip("\ufffd"))  # a character that lacks bytes
            self._is_stopped |= token in self._ends
            self.has_ended = self._is_stopped or self._tokens >= self._limit
        return self.has_ended

    def piece(self) -> Piece:
        text = self._reader.settled(self._text)
        held = max((_overlap(text, string) for string in self._stop), default=0)
        return self._piece_to(text[: len(text) - held])

    def last_piece(self) -> Piece:
        text, reasoning, calls = self._reader.finish()
        self._take(text)
        is_cut = self._tokens >= self._limit and not self._is_stopped
        reason = "length" if is_cut else "tool_calls" if calls else "stop"
        piece = self._piece_to(self._text)
        return piece._replace(finish_reason=reason, reasoning=reasoning, tool_calls=calls)

    def _take(self, text: str) -> None:
        self._text = before_stop(text, self._stop)
        self._is_stopped |= len(self._text) < len(text)

    def _piece_to(self, text: str) -> Piece:
        offset = len(self._told)
        new = text[offset:] if text.startswith(self._told) else ""
        self._told += new
        return Piece(self._row, offset, new, self._prompt_tokens, self._tokens)


def _overlap(text: str, string: str) -> int:
    """How much of the text's end could be the string's start."""
    tail = text[-len(string) :]
    places = (place for place in range(len(tail)) if string.startswith(tail[place:]))
    return len(tail) - next(places, len(tail))


class TextReader:
    """Gives the text as hf.Decode would, but decodes only the latest tokens for each new one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._text = ""
        self._before, self._skipped = "", 0  # the text before the window's, and their overlap

    def add(self, token: int) -> str:
        if self._tokenizer is None:
            return ""
        self._window.append(token)
        self._text = self._before + self._decode(self._window)[self._skipped :]
        if len(self._window) >= _WINDOW_TOKENS:
            context = self._decode(self._window[-_CONTEXT_TOKENS:])
            end = context[-_UNSETTLED_CHARACTERS:]
            if len(context) > len(end) and self._text.endswith(end) and "\ufffd" not in end:
                self._before, self._skipped = self._text[: -len(end)], len(context) - len(end)
                del self._window[:-_CONTEXT_TOKENS]
        return self._text

    def settled(self, text: str) -> str:
        """Without a character that lacks bytes, or a space that may yet be cleaned up."""
        text = text.rstrip("\ufffd")
        if getattr(self._tokenizer, "clean_up_tokenization_spaces", False):
            space = text.find(" ", -_UNSETTLED_CHARACTERS // 2)
            return text if space < 0 else text[:space]
        return text

    def finish(self) -> tuple[str, str, list[tuple[str, str]]]:
        return self._text, "", []

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)


class CallReader:
    """Parts the text from calls of tools, with transformers' parser."""

    def __init__(
        self, tokenizer: Any, config: Any, prompt: list[int], tools: list[dict[str, Any]]
    ) -> None:
        from transformers.cli.serving.utils import get_response_template

        template = get_response_template(tokenizer, config)
        if not (template and "tool_calls" in template["fields"]):
            raise ModuleError(
                "transformers cannot parse this model's calls of tools, as its tokenizer has no "
                "response_template for them; leave `tools` out"
            )
        self._parser = tokenizer.get_response_parser(
            template, prefix=prompt, tools=tools, token_ids=True
        )
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._text = ""
        self._calls: list[tuple[str, str]] = []
        self._unread = 0  # where the tokens begin that have given nothing yet
        self._has_failed = False

    def add(self, token: int) -> str:
        self._ids.append(token)
        self._read(lambda: self._parser.feed([token]))
        return self._text.strip()

    def settled(self, text: str) -> str:
        return text

    def finish(self) -> tuple[str, str, list[tuple[str, str]]]:
        """A call that is malformed or cut short is given as text, with all that follows it."""
        message: dict[str, Any] = {}

        def finalize() -> list[dict[str, Any]]:
            parsed, events = self._parser.finalize()
            message.update(parsed)
            return events

        self._read(finalize)
        if self._has_failed:
            rest = self._ids[self._unread :]
            self._text += self._tokenizer.decode(rest, skip_special_tokens=True)
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return self._text.strip(), reasoning, self._calls

    def _read(self, parse: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            for event in () if self._has_failed else parse():
                kind = event["type"], event["field"]
                if kind == ("region_chunk", "content"):
                    self._text += event["text"]
                elif kind == ("region_close", "tool_calls"):
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    self._calls += [_call(call["function"]) for call in calls]
                if event["type"] == ("region_chunk" if kind[1] == "content" else "region_close"):
                    self._unread = len(self._ids)
        except (ValueError, LookupError, TypeError):
            self._has_failed = True


def _call(function: Any) -> tuple[str, str]:
    name, arguments = function["name"], function.get("arguments", {})
    if not isinstance(name, str):
        raise TypeError(name)
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments)
