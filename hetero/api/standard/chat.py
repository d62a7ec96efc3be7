"""`POST /v1/chat/completions` and `/v1/completions`, whole or as server-sent events."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hetero.actors.autoscaling import shutting_down
from hetero.api.errors import CLIENT_LEFT, explain
from hetero.api.openapi import OBJECT, TEXT, described, json_content, list_of, object_schema
from hetero.api.replies import json_reply
from hetero.api.request import Request
from hetero.api.routing import Operation, Routes, Schema
from hetero.api.standard.bodies import read
from hetero.api.standard.chat_bodies import (
    MOST_CHOICES,
    MOST_TOKENS,
    Body,
    ChatBody,
    decode_chat,
    decode_completion,
)
from hetero.api.standard.choices import Choice, Choices
from hetero.api.standard.models import TAG, find_model
from hetero.data import dump_json
from hetero.errors import InputError, UnavailableError
from hetero.spec import PipelineSpec
from hetero.spec.tasks import readers_of, task_inputs, task_modules

Fields = dict[str, Any]
Result = TypeVar("Result")

_EVENT_STREAM = "text/event-stream"
_NUMBER, _INTEGER, _BOOLEAN = {"type": "number"}, {"type": "integer"}, {"type": "boolean"}
_TEXTS = {"anyOf": [TEXT, list_of(TEXT)]}


def _operation(required: Schema, example: Fields, **own: Schema) -> Operation:
    body = object_schema(
        {"model": TEXT} | required,
        max_tokens=_INTEGER | {"minimum": 1, "maximum": MOST_TOKENS},
        temperature=described(_NUMBER, "0 takes the likeliest token. By default, as in the spec."),
        **dict.fromkeys(["top_p", "min_p", "frequency_penalty", "presence_penalty"], _NUMBER),
        repetition_penalty=_NUMBER,
        top_k=_INTEGER,
        logit_bias=OBJECT,
        seed=_INTEGER,
        stop=_TEXTS,
        n=_INTEGER | {"minimum": 1, "maximum": MOST_CHOICES},
        stream=_BOOLEAN,
        stream_options=object_schema({}, include_usage=_BOOLEAN),
        **own,
    )
    answer = object_schema({"choices": list_of(OBJECT), "model": TEXT, "usage": OBJECT})
    return Operation(
        TAG,
        json_content(answer) | {_EVENT_STREAM: {"schema": TEXT}},
        errors=(404, 503, 504),
        body=json_content(body, example={"model": "SmolLM2-135M-Instruct"} | example),
    )


_CHAT = _operation(
    {"messages": list_of(OBJECT)},
    {"messages": [{"role": "user", "content": "Who purrs?"}]},
    tools=list_of(OBJECT),
    tool_choice={"enum": ["auto", "none"]},
)
_COMPLETE = _operation({"prompt": _TEXTS}, {"prompt": "Once upon a time"}, echo=_BOOLEAN)

routes = Routes()


@routes.add("POST", "/v1/chat/completions", _CHAT)
async def chat(request: Request) -> Response:
    """The assistant's next turn in a conversation, from a pipeline with `task: chat`."""
    body, conversation, tools = await read(request, decode_chat)
    served = find_model(request, body.model, "chat")
    chats = task_modules(served.spec, "hf.Chat")
    if not _takes_messages(served.spec):
        raise InputError(
            f"model {body.model!r:.200} takes plain text, as it has no chat template; "
            "send a prompt to /v1/completions",
            "model",
        )
    if tools and not chats:
        raise InputError(f"pipeline '{served.name}' has no hf.Chat to show it tools", "tools")
    keywords = {module.name: {"request": {"tools": tools}} for module in chats}
    choices = Choices(request, served, [conversation], body.settings(tools), keywords)
    return await _answer(request, choices, _ChatFormat(body))


@routes.add("POST", "/v1/completions", _COMPLETE)
async def complete(request: Request) -> Response:
    """The text that follows each prompt, from a pipeline with `task: chat`."""
    body, prompts = await read(request, decode_completion)
    served = find_model(request, body.model, "chat")
    rows: list[Any] = prompts
    keywords = {}
    if _takes_messages(served.spec):
        readers = readers_of(served.spec, task_inputs(served.spec)[0])
        if [module.type for module in readers] != ["hf.Chat"]:
            raise InputError(
                f"pipeline '{served.name}' has steps of its own that take conversations; "
                "send one to /v1/chat/completions",
                "model",
            )
        rows = [[{"role": "user", "content": prompt}] for prompt in prompts]
        keywords = {readers[0].name: {"request": {"is_plain_text": True}}}
    choices = Choices(request, served, rows, body.settings([]), keywords)
    return await _answer(request, choices, _Format(body, prompts if body.echo else []))


def _takes_messages(spec: PipelineSpec) -> bool:
    return spec.inputs[task_inputs(spec)[0]].dtype == "messages"


class _Format:
    """A completion's choices, whole and in parts."""

    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Body, echoed: list[str]) -> None:
        self.body = body
        self._echoed = echoed
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time())}

    def envelope(self, choices: list[Fields]) -> Fields:
        kind = self.chunk_kind if self.body.stream else self.kind
        choices = [{"logprobs": None, "finish_reason": None} | choice for choice in choices]
        return self._head | {"object": kind, "model": self.body.model, "choices": choices}

    def whole(self, index: int, choice: Choice) -> Fields:
        return {"text": self._echo(index) + choice.text}

    def opening(self, index: int) -> Iterator[Fields]:
        if self._echoed:
            yield self.part(self._echo(index))

    def part(self, text: str) -> Fields:
        return {"text": text}

    def closing(self, choice: Choice) -> Iterator[Fields]:
        yield {"text": "", "finish_reason": choice.latest.finish_reason}

    def _echo(self, index: int) -> str:
        return self._echoed[index // self.body.choices] if self._echoed else ""


class _ChatFormat(_Format):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        super().__init__(body, [])
        self._most_calls = 1 if body.parallel_tool_calls is False else None

    def whole(self, index: int, choice: Choice) -> Fields:
        content = choice.text or (None if choice.latest.tool_calls else "")
        return {"message": {"role": "assistant", "content": content} | self._beside_text(choice)}

    def opening(self, index: int) -> Iterator[Fields]:
        yield {"delta": {"role": "assistant", "content": ""}}

    def part(self, text: str) -> Fields:
        return {"delta": {"content": text}}

    def closing(self, choice: Choice) -> Iterator[Fields]:
        if delta := self._beside_text(choice):
            for index, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = index
            yield {"delta": delta}
        yield {"delta": {}, "finish_reason": choice.latest.finish_reason}

    def _beside_text(self, choice: Choice) -> Fields:
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for name, arguments in choice.latest.tool_calls[: self._most_calls]
        ]
        fields = {"tool_calls": calls, "reasoning_content": choice.latest.reasoning}
        return {key: value for key, value in fields.items() if value}


async def _answer(request: Request, choices: Choices, form: _Format) -> Response:
    """A stream begins with the first token, so that a refusal still has its own status."""
    with contextlib.ExitStack() as stack:
        stack.callback(choices.close)
        has_ended = await _while_wanted(request, choices.wait_for_news())
        if form.body.stream:
            stack.pop_all()
            return _EventStream(request, choices, form, has_ended)
        await _while_wanted(request, choices.wait_for_end())
    whole = [
        {"index": index, "finish_reason": choice.latest.finish_reason} | form.whole(index, choice)
        for index, choice in enumerate(choices.choices)
    ]
    return json_reply(form.envelope(whole) | {"usage": choices.usage})


async def _while_wanted(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """A generation's deadline is for each token, so it may outlast the server's wait to stop."""
    try:
        return await request.unless_client_leaves(work)
    except asyncio.CancelledError:
        if not shutting_down.is_set():
            raise
        raise UnavailableError("the server stopped before the answer ended; call again") from None


class _EventStream(Response):
    """If it ends with an error event, its `status_code` becomes that error's, for the log."""

    def __init__(self, request: Request, choices: Choices, form: _Format, has_ended: bool) -> None:
        self.status_code = 200
        self.raw_headers = [
            (b"content-type", f"{_EVENT_STREAM}; charset=utf-8".encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
        ]
        self._request, self._choices, self._form = request, choices, form
        self._has_ended = has_ended
        options = form.body.stream_options
        self._usage = {"usage": None} if options and options.include_usage else {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.closing(self._choices):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await _while_wanted(self._request, self._send_chunks(send))
                last = b"data: [DONE]\n\n"
            except ClientDisconnect:
                self.status_code = CLIENT_LEFT
                return
            except Exception as error:
                self.status_code, body = explain(error, self._request)
                last = _event(body)
        await send({"type": "http.response.body", "body": last})

    async def _send_chunks(self, send: Send) -> None:
        form, choices = self._form, list(enumerate(self._choices.choices))

        async def send_events(events: list[Fields]) -> None:
            body = b"".join(map(_event, events))
            if body:
                await send({"type": "http.response.body", "body": body, "more_body": True})

        async def send_parts(parts: list[tuple[int, Fields]]) -> None:
            chunks = [form.envelope([{"index": index} | part]) for index, part in parts]
            await send_events([chunk | self._usage for chunk in chunks])

        await send_parts([(index, part) for index, _ in choices for part in form.opening(index)])
        while True:
            texts = [(index, choice.take_new_text(self._has_ended)) for index, choice in choices]
            await send_parts([(index, form.part(text)) for index, text in texts if text])
            if self._has_ended:
                break
            self._has_ended = await self._choices.wait_for_news()
        await send_parts([(at, part) for at, choice in choices for part in form.closing(choice)])
        if self._usage:
            await send_events([form.envelope([]) | {"usage": self._choices.usage}])


def _event(fields: Fields) -> bytes:
    return b"data: %b\n\n" % dump_json(fields)
