"""Parses a request's head (its first line and headers), if it is simple enough for the lane."""

from dataclasses import dataclass

import httptools

from hetero.service.settings import SMALL_BYTES

HEAD_END = b"\r\n\r\n"
MOST_HEAD_BYTES = 4096

_NOT_PLAIN = (b"transfer-encoding", b"content-encoding", b"expect", b"upgrade")


@dataclass(frozen=True)
class Head:
    path: str
    headers: dict[bytes, bytes]
    body_length: int

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")


def plain_head(text: bytes) -> Head | None:
    """None unless it is a keep-alive HTTP/1.1 POST with no query and a small, sized body."""
    events = _ParserEvents()
    try:
        events.parser.feed_data(text)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    finally:
        del events.parser  # they refer to each other
    headers = dict(events.headers)
    length = int(headers.get(b"content-length", 0))
    if (
        events.is_plain
        and len(headers) == len(events.headers)
        and not any(name in headers for name in _NOT_PLAIN)
        and 0 < length <= SMALL_BYTES
        and b"?" not in events.url
    ):
        return Head(events.url.decode("latin-1"), headers, length)
    return None


class _ParserEvents:
    """Collects the callbacks of httptools, the parser that uvicorn uses too."""

    def __init__(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_plain = False

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.is_plain = (
            self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
            and self.parser.should_keep_alive()
        )

    def on_body(self, body: bytes) -> None:
        self.is_plain = False
