"""A transcript's segments as SubRip and WebVTT files."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Segments = Sequence[Mapping[str, Any]]


def to_srt(segments: Segments) -> str:
    cues = enumerate(_cues(segments, ","), 1)
    return "".join(f"{number}\n{span}\n{text}\n\n" for number, (span, text) in cues)


def to_vtt(segments: Segments) -> str:
    cues = (f"{span}\n{html.escape(text, quote=False)}\n\n" for span, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: Segments, mark: str) -> Iterator[tuple[str, str]]:
    """A blank line or an arrow in a text would end its cue."""
    for segment in segments:
        if text := " ".join(segment["text"].split()).replace("-->", "→"):
            yield f"{_time(segment['start'], mark)} --> {_time(segment['end'], mark)}", text


def _time(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
