"""The text of the files that people hand in: specs and data."""

import json
from pathlib import Path
from typing import Any

from hetero.errors import UnreadableError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: Exception) -> UnreadableError:
    cause = getattr(error, "strerror", None) or error
    return UnreadableError(f"{path}: cannot be read ({cause}); check the path")


def decode(data: bytes, place: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise not_text(place, error) from None


def not_text(place: str, error: UnicodeDecodeError, lines_before: int = 0) -> UnreadableError:
    line = lines_before + error.object.count(b"\n", 0, error.start) + 1
    return UnreadableError(
        f"{place}, line {line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8"
    )


class RepeatedKey(Exception):
    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key!r:.100} is repeated; keep one of the two")
        self.key = key


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would otherwise keep the last of two values without a word."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise RepeatedKey(key)
        mapping[key] = value
    return mapping
