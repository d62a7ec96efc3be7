"""Conversations as people write them, in the one form that modules get.

That is a list of messages, each a dict of plain JSON values with a `role` and a text as `content`.
"""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson

from hetero.data.input_errors import error_at
from hetero.errors import suggest
from hetero.spec.inputs import TOOLS

Message = dict[str, Any]
Conversation = list[Message]

ROLES = ("system", "user", "assistant", "tool")
MOST_MESSAGES = 2048

_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant"}
_MOST_LITERAL_CHARACTERS = 1 << 20
_FORM = "write a list of {role, content}"


class _Fault(Exception):
    """The rest of a sentence about one conversation."""


def conversations(name: str, rows: Sequence[Any]) -> list[Conversation]:
    """A row is a list of messages, or that list written as one text."""
    found = []
    for number, row in enumerate(rows):
        try:
            found.append(_conversation(row))
        except _Fault as fault:
            raise error_at(name, (number,), str(fault)) from None
    return found


def add_tools(name: str, rows: Sequence[Conversation], cells: Sequence[Any]) -> None:
    """From their column, where OpenAI's files have them, into each first message."""
    for number, (conversation, cell) in enumerate(zip(rows, cells, strict=True)):
        tools = _parsed(cell) if isinstance(cell, str) else cell
        if not tools:
            continue
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            fault = f"its '{TOOLS}' are {cell!r:.60}; give a list of objects, or rename that column"
            raise error_at(name, (number,), fault)
        if conversation[0].setdefault(TOOLS, tools) != tools:
            fault = f"it has other '{TOOLS}' in its first message than beside it; remove one list"
            raise error_at(name, (number,), fault)


def is_conversation(value: Any) -> bool:
    """Rather than a batch of them, or a ragged row."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _conversation(row: Any) -> Conversation:
    messages = _parsed(row) if isinstance(row, str) else row
    try:
        messages = orjson.loads(orjson.dumps(messages, _plain))
    except orjson.JSONEncodeError as error:
        raise _Fault(f"the conversation is not plain JSON ({error}); {_FORM}") from None
    if not isinstance(messages, list):
        raise _Fault(f"{row!r:.60} is not a conversation; {_FORM}")
    if not 0 < len(messages) <= MOST_MESSAGES:
        raise _Fault(
            f"the conversation has {len(messages):,} messages; give it from 1 to {MOST_MESSAGES:,}"
        )
    return [_message(f"message {at}", message) for at, message in enumerate(messages, 1)]


def _parsed(text: str) -> Any:
    """JSON, or Python's notation, in which pandas writes a list into a CSV file."""
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    if text.startswith("[{") and len(text) <= _MOST_LITERAL_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(text.replace("}\n {", "}, {"))  # as NumPy prints an array
    return text


def _plain(value: Any) -> Any:
    """pandas holds lists as arrays, and OpenAI's client its messages as pydantic models."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def _message(label: str, given: Any) -> Message:
    if not isinstance(given, dict):
        raise _Fault(f"{label} is {given!r:.60}; {_FORM}")
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message.pop("from")
        message["role"] = _SHARE_GPT_ROLES.get(speaker, speaker)
        message["content"] = message.pop("value", None)
    role, content = message.pop("role", None), message.pop("content", None)
    role = "system" if role == "developer" else role  # OpenAI's newer name for it
    if role is None:
        raise _Fault(f"{label} has no role; {_FORM}")
    if role not in ROLES:
        raise _Fault(f"{label} has the unknown role {role!r:.60}{suggest(f'{role!s:.60}', ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise _Fault(f"{label} has the weight {message['weight']!r:.60}; give 0 or 1")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _tool_calls(label, calls)
    elif content is None:
        raise _Fault(f"{label} has no content; give it a text")
    return {"role": role, "content": _text(label, content), **dict(sorted(message.items()))}


def _text(label: str, content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise _Fault(f"{label} has the content {content!r:.60}; give a text, in quotes")
    for part in content:
        is_text = isinstance(part, dict) and part.get("type", "text") == "text"
        if not (is_text and isinstance(part.get("text"), str)):
            raise _Fault(f"{label} has the part {part!r:.60}; give only {{type: text, text}}")
    return "\n".join(part["text"] for part in content)


def _tool_calls(label: str, calls: Any) -> list[dict[str, Any]]:
    """OpenAI writes a call's arguments as a text of JSON, and templates take them as an object."""
    calls = _parsed(calls) if isinstance(calls, str) else calls
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise _Fault(f"{label} has the tool_calls {calls!r:.60}; give a list of objects")
    for function in (call.get("function", call) for call in calls):
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            with suppress(orjson.JSONDecodeError):
                if isinstance(arguments := orjson.loads(function["arguments"]), dict):
                    function["arguments"] = arguments
    return calls
