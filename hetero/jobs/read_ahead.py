"""Makes an iterator's next item in a thread, while its consumer works on the last."""

import sys
from collections.abc import Generator, Iterator
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

Item = TypeVar("Item")

# Parsing holds the GIL, and by default the consumer would wait 5 ms for it after each operator.
_SWITCH_SECONDS = 0.0002
_END = object()


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """An error comes in its own turn. The thread is a daemon, so that Ctrl-C need not wait."""
    ready: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

    def read() -> None:
        try:
            ready.put((next(items, _END), None))
        except Exception as error:
            ready.put((None, error))

    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        read()
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            Thread(target=read, name="hetero-read-ahead", daemon=True).start()
            yield item
    finally:
        sys.setswitchinterval(usual)
