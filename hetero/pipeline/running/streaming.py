"""`Pipeline.map`: many batches under way, their results in order, and memory bounded."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from torch import Tensor

from hetero.data.batches import Batch, size_in_bytes
from hetero.data.conversations import is_conversation
from hetero.errors import InputError
from hetero.spec import PipelineSpec

MOST_BYTES = 256 << 20  # of inputs under way, and of results that wait for earlier ones
_MOST_HELD_FOR_EACH_RUNNING = 4
_END = object()


class _Entry(NamedTuple):
    batch: Batch
    future: Future[Batch]
    input_bytes: int


class Stream:
    """It reads and submits on the consumer's thread, so the source need not be thread-safe."""

    def __init__(
        self,
        prepare: Callable[[Any], Batch],
        submit: Callable[[Batch], Future[Batch]],
        most_running: int,
    ) -> None:
        self._prepare = prepare
        self._submit = submit
        self._most_running = most_running
        self._entries: deque[_Entry] = deque()
        self._result_bytes: int | None = None  # the most of late; unknown until the first

    def results(self, batches: Iterable[Any]) -> Generator[tuple[Batch, Future[Batch]], None, None]:
        """Each batch with its future, which is done. A source's error comes last."""
        source: Iterator[Any] | None = iter(batches)
        failure: Exception | None = None
        try:
            while source is not None or self._entries:
                try:
                    source = source if source is not None and self._fill(source) else None
                except Exception as error:
                    source, failure = None, error
                if self._entries and self._entries[0].future.done():
                    yield self._take()
                elif self._entries:
                    wait([self._entries[0].future, *self._running()], return_when=FIRST_COMPLETED)
            if failure is not None:
                raise failure
        finally:
            for entry in self._entries:
                entry.future.cancel()

    def _fill(self, source: Iterator[Any]) -> bool:
        """False once the source has ended. A slow source does not hold a ready result back."""
        added = 0
        while self._has_room() and not (added > 1 and self._entries[0].future.done()):
            if (item := next(source, _END)) is _END:
                return False
            self._entries.append(self._start(item))
            added += 1
        return True

    def _start(self, item: Any) -> _Entry:
        try:
            batch = self._prepare(item)
        except InputError as error:
            failed: Future[Batch] = Future()
            failed.set_exception(error)
            return _Entry({}, failed, 0)
        return _Entry(batch, self._submit(batch), size_in_bytes(batch))

    def _running(self) -> list[Future[Batch]]:
        return [entry.future for entry in self._entries if not entry.future.done()]

    def _has_room(self) -> bool:
        """One batch may always be under way, however large."""
        count = len(self._entries)
        if self._result_bytes is None:
            self._note_results()
        if self._result_bytes is None:  # few, until it is known what they will bring back
            most_running, result_bytes = self._most_running // 2, 0
        else:
            most_running, result_bytes = self._most_running, self._result_bytes
        held = sum(entry.input_bytes for entry in self._entries) + (count + 1) * result_bytes
        return not count or (
            len(self._running()) < most_running
            and count < _MOST_HELD_FOR_EACH_RUNNING * self._most_running
            and held < MOST_BYTES
        )

    def _note_results(self) -> None:
        for entry in self._entries:
            self._note(entry.future)

    def _note(self, future: Future[Batch]) -> None:
        if future.done() and future.exception() is None:
            earlier = (self._result_bytes or 0) * 15 // 16
            self._result_bytes = max(size_in_bytes(future.result()), earlier)

    def _take(self) -> tuple[Batch, Future[Batch]]:
        batch, future, _ = self._entries.popleft()
        self._note(future)
        return batch, future


def inputs_in(item: Any, spec: PipelineSpec, needed: list[str]) -> Mapping[str, Any]:
    """One item of a user's iterable, by input name. Other keys, such as ids, are ignored."""
    if hasattr(item, "to_pydict"):  # an Arrow table
        item = item.to_pydict()
    if hasattr(item, "keys"):  # a dict, or a pandas frame
        return {name: item[name] for name in needed if name in item}
    takes_messages = any(spec.inputs[name].dtype == "messages" for name in needed)
    if not isinstance(item, list | tuple) or any(
        isinstance(part, str | bytes) or (takes_messages and _is_of_one_conversation(part))
        for part in item
    ):
        item = [item]
    names = list(spec.inputs)
    if len(item) < len(needed):
        raise InputError(
            f"a batch has {len(item)} part(s), but the inputs are {', '.join(needed)}; "
            "make each batch a dict by input name",
            "inputs",
        )
    return dict(zip(names if len(item) >= len(names) else needed, item, strict=False))


def _is_of_one_conversation(part: Any) -> bool:
    return isinstance(part, Mapping) or is_conversation(part)


def copied(inputs: Batch) -> Batch:
    """A source may fill the same tensors again while these are still under way."""
    return {
        name: value.detach().clone() if isinstance(value, Tensor) else value
        for name, value in inputs.items()
    }
