"""The replies of one turn of the event loop: all are prepared first, and then all are written.

A write to a socket leaves the processor's caches cold, so Python between two writes runs slowly.
"""

import asyncio
from collections.abc import Callable

from hetero.api.observe.logs import Entry
from hetero.api.observe.observer import Ledger


class Outbox:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._entries: list[Entry] = []
        self._senders: list[Callable[[], None]] = []

    def add(self, loop: asyncio.AbstractEventLoop, entry: Entry, send: Callable[[], None]) -> None:
        if not self._entries:
            loop.call_soon(self._empty)
        self._entries.append(entry)
        self._senders.append(send)

    def _empty(self) -> None:
        entries, senders, self._entries, self._senders = self._entries, self._senders, [], []
        self._ledger.record(entries)
        for send in senders:
            send()
