"""The parameters of the two routes that generate. Each is honoured, harmless or refused."""

import re
import secrets
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw

from hetero.api.codecs.json_bodies import decode_body
from hetero.api.request import Request
from hetero.api.standard.bodies import decode_rows
from hetero.data.conversations import Conversation, conversations
from hetero.data.input_errors import ElementError
from hetero.errors import InputError
from hetero.modules.hf.answers import ChatSettings

MOST_CHOICES = 128  # over all of a request's prompts
MOST_TOKENS = 32_768  # new ones, for each choice
MOST_PROMPT_BYTES = 8 << 20  # counted once for each choice
_MOST_STOPS, _MOST_STOP_CHARACTERS, _MOST_TOOLS, _MOST_BIASES = 16, 256, 128, 1024

_ABSENT = Raw(b"null")
_NAMED = re.compile(r"at `\$\.(\w+)|unknown field `(\w{1,100})`")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Each has the values at which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tool_choice": ("auto", "none"),
    "best_of": (1,),
    "suffix": ("",),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    **dict.fromkeys(["functions", "function_call", "reasoning_effort", "audio"], ()),
    **dict.fromkeys(["verbosity", "prediction", "web_search_options"], ()),
}

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Tokens = Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
Stop = Annotated[str, Meta(max_length=_MOST_STOP_CHARACTERS)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Body(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    max_tokens: Tokens | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=_MOST_BIASES)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=_MOST_STOPS)] | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | int | None = None
    min_tokens: Any = None
    ignore_eos: Any = None
    user: str | None = None  # it has no effect on the answer

    @property
    def choices(self) -> int:
        return self.n or 1

    def settings(self, tools: list[dict[str, Any]]) -> ChatSettings:
        """A seed is drawn here, so that a run which is repeated gives the same text."""
        given = {key: getattr(self, key) for key in _SAMPLING} | {"max_new_tokens": self.max_tokens}
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        seed = secrets.randbits(63) if self.seed is None else self.seed
        return ChatSettings(
            keywords={key: value for key, value in given.items() if value is not None},
            seed=0 if self.temperature == 0 else seed,  # equal requests can be merged
            choices=self.choices,
            stop=[string for string in stops if string],
            tools=tools,
            frequency_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            logit_bias=self.logit_bias or {},
        )


class ChatBody(Body):
    messages: Raw = _ABSENT
    max_completion_tokens: Tokens | None = None
    tools: Raw = _ABSENT
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    top_logprobs: Any = None
    response_format: Any = None
    modalities: Any = None
    functions: Any = None
    function_call: Any = None
    reasoning_effort: Any = None
    audio: Any = None
    verbosity: Any = None
    prediction: Any = None
    web_search_options: Any = None
    # These have no effect on the answer.
    metadata: Any = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None


class CompletionBody(Body):
    prompt: Raw = _ABSENT
    echo: bool | None = None
    best_of: Any = None
    suffix: Any = None


class _Function(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: _Function


Kind = TypeVar("Kind", bound=Body)

_CHAT, _COMPLETION = msgspec.json.Decoder(ChatBody), msgspec.json.Decoder(CompletionBody)


def decode_chat(
    request: Request, content: bytearray
) -> tuple[ChatBody, Conversation, list[dict[str, Any]]]:
    body = _decode(content, _CHAT)
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise InputError("max_tokens and max_completion_tokens differ; give one", "max_tokens")
        body.max_tokens = body.max_completion_tokens
    _check_size("messages", len(body.messages) + len(body.tools), body.choices)
    wanted = "a list of {role, content}"
    messages = decode_rows(request, "messages", body.messages, list[dict[str, Any]], wanted)
    try:
        (conversation,) = conversations("messages", [messages])
    except ElementError as error:
        raise InputError(f"in 'messages', {error.fault}", "messages") from None
    return body, conversation, _tools(request, body)


def decode_completion(request: Request, content: bytearray) -> tuple[CompletionBody, list[str]]:
    body = _decode(content, _COMPLETION)
    _check_size("prompt", len(body.prompt), body.choices)
    wanted = "a text or a list of texts, rather than token ids"
    prompts = decode_rows(request, "prompt", body.prompt, str | list[str], wanted)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not 0 < len(prompts) * body.choices <= MOST_CHOICES:
        raise InputError(
            f"{len(prompts):,} prompts with n of {body.choices} ask for "
            f"{len(prompts) * body.choices:,} choices; ask for 1 to {MOST_CHOICES}",
            "prompt",
        )
    return body, prompts


def _decode(content: bytearray, decoder: "msgspec.json.Decoder[Kind]") -> Kind:
    try:
        body = decode_body(content, decoder)
    except InputError as error:
        named = _NAMED.search(str(error))
        raise InputError(str(error), named and (named[1] or named[2])) from None
    for key, harmless in _UNSUPPORTED.items():
        value = getattr(body, key, None)
        if value is not None and _in_json(value) not in map(_in_json, harmless):
            fix = f"give {' or '.join(map(_in_json, harmless))}, or " if harmless else ""
            raise InputError(f"this server cannot honour that '{key}'; {fix}leave it out", key)
    return body


def _in_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _check_size(field: str, size: int, choices: int) -> None:
    if size * choices > MOST_PROMPT_BYTES:
        raise InputError(
            f"'{field}' has {size:,} bytes for each of {choices} choice(s), over the limit of "
            f"{MOST_PROMPT_BYTES:,} in all; shorten it",
            field,
        )


def _tools(request: Request, body: ChatBody) -> list[dict[str, Any]]:
    """As they were sent, since a template writes them out."""
    kind = Annotated[list[_Tool], Meta(max_length=_MOST_TOOLS)] | None
    wanted = f"a list of up to {_MOST_TOOLS} {{type: function, function: {{name, parameters}}}}"
    tools = decode_rows(request, "tools", body.tools, kind, wanted)
    if not tools or body.tool_choice == "none":
        return []
    if not all(isinstance(tool, _Tool) and not tool.function.strict for tool in tools):
        raise InputError("a model cannot be held to a tool's schema here; drop `strict`", "tools")
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(msgspec.json.decode(body.tools)))
    except (OverflowError, RecursionError, msgspec.MsgspecError):
        raise InputError("'tools' has too large a number, or nests too deeply", "tools") from None
