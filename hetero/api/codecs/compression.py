"""gzip and deflate, for bodies and for answers."""

import re
import zlib
from collections.abc import Iterator, Sequence

from hetero.errors import UnreadableError

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_INFLATED_PIECE_BYTES = 2**20
_REFUSED = re.compile(r"q=0(\.0*)?")


def choose_encoding(accepted: str) -> str | None:
    """The first encoding in an Accept-Encoding header that this server has."""
    for offer in accepted.lower().replace(" ", "").split(","):
        encoding, _, quality = offer.partition(";")
        if encoding in _WINDOW_BITS and not _REFUSED.fullmatch(quality):
            return encoding
    return None


def compress(parts: Sequence[bytes | memoryview], encoding: str) -> list[bytes]:
    # Tensors gain next to nothing from the slower levels.
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[encoding])
    return [*map(stream.compress, parts), stream.flush()]


class Inflater:
    """Gives a bounded piece at a time, so that a decompression bomb is caught while small."""

    def __init__(self, encoding: str) -> None:
        if encoding not in _WINDOW_BITS:
            raise UnreadableError(
                f"Content-Encoding '{encoding}' is not supported; use gzip, deflate or none"
            )
        self._encoding = encoding
        self._stream = zlib.decompressobj(_WINDOW_BITS[encoding])

    def inflate(self, data: bytes) -> Iterator[bytes]:
        try:
            while piece := self._stream.decompress(data, _INFLATED_PIECE_BYTES):
                yield piece
                data = self._stream.unconsumed_tail
        except zlib.error as error:
            raise self._broken(str(error)) from None
        if self._stream.unused_data:
            raise self._broken("other data follows it")

    def finish(self) -> None:
        if not self._stream.eof:
            raise self._broken("it ends early")

    def _broken(self, cause: str) -> UnreadableError:
        return UnreadableError(
            f"the body is not a valid {self._encoding} stream ({cause}); compress it again"
        )
