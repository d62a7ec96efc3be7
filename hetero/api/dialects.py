"""Whose conventions a path follows, which decides the form of its errors."""

from typing import Literal

Dialect = Literal["hetero", "triton", "openai"]

_STANDARD = {"models", "embeddings", "rerank", "audio", "chat", "completions", "responses"}


def dialect_of(path: str) -> Dialect:
    match path.split("/")[1:3]:
        case ["v2", *_]:
            return "triton"
        case ["v1", first] if first in _STANDARD:
            return "openai"
    return "hetero"
