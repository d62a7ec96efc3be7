"""`hf.Chat`: from conversations to a language model's inputs and labels."""

import contextlib
import json
import re
from datetime import datetime
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hetero.errors import ModuleError, SpecError, summarize
from hetero.modules.hf.loading import configuration, load_tokenizer
from hetero.modules.hf.padding import IGNORED
from hetero.spec.inputs import TOOLS

Conversation = list[dict[str, Any]]

DATE = "_date"
"""In a conversation's first message: the day that its template is to take for today."""

_NO_LIMIT = 1 << 31  # transformers gives a huge number where a tokenizer's files state none
_MOST_CHARACTERS_A_TOKEN = 64  # on average; a longer text is refused without being tokenized
_STAND_IN = "\U0010fffdanswer\U0010fffd"
_TODAY = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


class Chat(nn.Module):
    """Conversations to `input_ids`, `attention_mask` and `labels`, padded at their ends.

    The labels are the tokens of the assistant's turns, each with the token that ends it. Nothing is
    cut: a conversation of more than `max_length` tokens, or than the model takes, is refused.
    """

    # `fit_to_spec` sets these.
    gives_labels = True
    is_learned = False  # a loss reads its labels

    def __init__(
        self, name: str, max_length: int | None = None, revision: str | None = None
    ) -> None:
        super().__init__()
        if max_length is not None and (type(max_length) is not int or max_length < 1):
            raise SpecError(f"max_length is {max_length!r:.60}; give a whole number above 0")
        tokenizer = self.tokenizer = load_tokenizer(name, revision)
        if not tokenizer.chat_template:
            raise SpecError(
                f"{name!r:.100} has no chat template; name a model that was tuned for chat, or "
                "use an hf.Tokenizer on plain text"
            )
        tokenizer.get_chat_template()  # which raises if there are several, and no default
        self.max_length = max_length
        self._limit = max_length or min(int(tokenizer.model_max_length), _positions(name, revision))
        fillers = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        self._filler = next(id for id in fillers if id is not None)
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._end_token = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})|")

    def forward(self, messages: list[Conversation], *, request: Any = None) -> dict[str, Tensor]:
        """A `request` to the chat routes has the keywords of `_prompt`."""
        if not (isinstance(messages, list) and messages and all(map(_is_conversation, messages))):
            raise ModuleError(
                "hf.Chat takes a list of at least one conversation; feed it an input whose dtype "
                "is messages"
            )
        rows = []
        for number, conversation in enumerate(messages):
            try:
                rows.append(
                    self._prompt(conversation, **request) if request else self._encode(conversation)
                )
            except ModuleError as error:
                label = f"the conversation in row {number}" if messages[1:] else "the conversation"
                raise ModuleError(f"{label} {error}") from None
        fillers = {"input_ids": self._filler, "attention_mask": 0, "labels": IGNORED}
        return {
            key: pad_sequence([row[key] for row in rows], True, fillers[key]) for key in rows[0]
        }

    def _prompt(
        self, messages: Conversation, tools: Any = None, is_plain_text: bool = False
    ) -> dict[str, Tensor]:
        """Whoever spoke last, the assistant's turn follows. Plain text gets no template."""
        template = self.tokenizer.get_chat_template(tools=tools or None)
        if tools and "tools" not in template:
            raise ModuleError("has tools, which the model's chat template cannot show; drop them")
        render = partial(self._render, template, messages, prompts=True, tools=tools or None)
        text = messages[0]["content"] if is_plain_text else render()
        if len(text) > self._limit * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long(f"{len(text):,} characters")
        if is_plain_text:
            tokens = self.tokenizer(text, verbose=False)["input_ids"]
        else:
            tokens = render(tokenize=True)
        if len(tokens) > self._limit:
            raise self._too_long(f"{len(tokens):,} tokens")
        ids = torch.tensor(tokens, dtype=torch.long)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _encode(self, messages: Conversation) -> dict[str, Tensor]:
        day = messages[0].get(DATE)
        template = self.tokenizer.get_chat_template(tools=messages[0].get(TOOLS) or None)
        template = _dated(template, datetime.fromisoformat(day) if day else datetime.now())
        text = self._render(template, messages)
        if len(text) > self._limit * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long(f"{len(text):,} characters")
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=self.gives_labels, verbose=False
        )
        tokens = encoded["input_ids"]
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            tokens = self._render(template, messages, tokenize=True)
        if len(tokens) > self._limit:
            raise self._too_long(f"{len(tokens):,} tokens")
        if not tokens:
            raise ModuleError("has no tokens; leave it out")
        ids = torch.tensor(tokens)
        row = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if not self.gives_labels:
            return row
        if tokens != encoded["input_ids"]:
            raise ModuleError("has one of the model's control tokens in its text; remove that")
        starts, ends = torch.tensor(encoded["offset_mapping"]).T
        labels = torch.full_like(ids, IGNORED)
        for turn in self._turns_to_learn(template, messages):
            start, end = self._span(template, messages, turn, text)
            labels = ids.where((ends > start) & (starts < end), labels)
        return row | {"labels": labels}

    def _turns_to_learn(self, template: str, messages: Conversation) -> list[int]:
        turns = [
            turn
            for turn, message in enumerate(messages)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]
        if self.training and self.is_learned:
            calls = any("tool_calls" in messages[turn] for turn in turns)
            if not (calls or any(messages[turn]["content"].strip() for turn in turns)):
                raise ModuleError(
                    "has nothing to learn from; give it an assistant's answer, or leave it out"
                )
        return turns

    def _span(self, template: str, messages: Conversation, turn: int, text: str) -> tuple[int, int]:
        """The characters of one turn: from the generation prompt's end, through the end token.

        Few templates mark them, and many write a conversation's start otherwise once more follows.
        So the turn is found by what stays the same when another answer stands in its place.
        """
        prompt = self._render(template, messages[:turn], prompts=True) if turn else None
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        if start is not None and "tool_calls" in messages[turn]:  # what follows may depend on them
            so_far = self._render(template, messages[: turn + 1]).rstrip()
            if text.startswith(so_far):
                return start, len(so_far)
        other = [*messages]
        other[turn] = {"role": "assistant", "content": _STAND_IN}
        before, found, after = self._render(template, other).partition(_STAND_IN)
        after = self._end_token.sub("", after, count=1)
        if not (found and text.endswith(after)):
            raise ModuleError(
                f"has an answer, message {turn + 1}, that cannot be found in what the model's chat "
                "template writes; give that message `weight: 0`, or end the conversation with it"
            )
        if start is None:
            start = sum(takewhile(bool, map(eq, before, text)))
        return start, len(text) - len(after)

    def _render(
        self,
        template: str,
        messages: Conversation,
        prompts: bool = False,
        tokenize: bool = False,
        tools: Any = None,
    ) -> Any:
        """Only transformers runs a template, which it does in a sandbox."""
        if "tool_calls" not in template and any(each.get("tool_calls") for each in messages):
            raise ModuleError(
                "has tool_calls, which the model's chat template leaves out; write them in "
                "the message's content, as the model is to say them"
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or messages[0].get(TOOLS) or None,
                chat_template=template,
                add_generation_prompt=prompts or messages[-1]["role"] != "assistant",
                tokenize=tokenize,
                return_dict=False,
            )
        except Exception as error:
            raise ModuleError(
                f"is refused by the model's chat template ({summarize(error):.200}); correct it"
            ) from error

    def _too_long(self, size: str) -> ModuleError:
        whose, fix = (
            ("a max_length of", ", or raise that") if self.max_length else ("the model's", "")
        )
        return ModuleError(f"has {size}, more than {whose} {self._limit:,} tokens; shorten it{fix}")


def _is_conversation(row: Any) -> bool:
    return isinstance(row, list) and bool(row) and all(type(item) is dict for item in row)


def _dated(template: str, now: datetime) -> str:
    """With its calls for today's date filled in, so that all it writes for one row agrees."""
    return _TODAY.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)


def _positions(name: str, revision: str | None) -> int:
    with contextlib.suppress(OSError, ValueError):  # a folder may hold a tokenizer alone
        config = configuration(name, revision).get_text_config()
        if "factor" not in (getattr(config, "rope_parameters", None) or {}):
            return max(getattr(config, "max_position_embeddings", 0) or 0, 0) or _NO_LIMIT
    return _NO_LIMIT
