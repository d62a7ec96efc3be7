"""Makes an iterator's next item in a thread, while its consumer works on the last."""

from collections.abc import Generator, Iterator
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

Item = TypeVar("Item")

_END = object()


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """An error comes in its own turn. The thread is a daemon, so that Ctrl-C need not wait."""
    wanted: SimpleQueue[bool] = SimpleQueue()
    ready: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

    def read() -> None:
        while wanted.get():
            try:
                ready.put((next(items, _END), None))
            except Exception as error:
                ready.put((None, error))

    Thread(target=read, name="hetero-read-ahead", daemon=True).start()
    try:
        wanted.put(True)
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            wanted.put(True)
            yield item
    finally:
        wanted.put(False)
