"""A worker's calls to other workers."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from hetero.errors import ModuleError, WorkerLostError
from hetero.transport.messages import Call, Failure, PeerLost, Release, Reply
from hetero.transport.transport import Message
from hetero.transport.values import pack
from hetero.worker.calls import Caller, find, name_of
from hetero.worker.context import WorkerContext

P = ParamSpec("P")
Result = TypeVar("Result")

_SHORT_CALL_SECONDS = 0.02

RUN_IDS = range(1 << 48)
"""The driver's. Those of calls between workers lie above, as values are held under both."""


class Peers(Caller):
    """As a `Caller`, it serves a stage whose model has parts on other workers."""

    def __init__(self, context: WorkerContext, on_question: Callable[[Message], None]) -> None:
        """`on_question` answers another worker's `ask`."""
        self.ids = itertools.count(RUN_IDS.stop)
        self.at_each_tick = []
        self.postponed: deque[Message] = deque()  # they came while a task waited for an answer
        self._context = context
        self._on_question = on_question
        self._awaited: dict[int, _Answer[Any]] = {}
        self._lost: set[str] = set()
        self._to_release: deque[tuple[int, str]] = deque()

    def ask(self, id: int, address: str, function: Callable[..., Result], *args: Any) -> Result:
        """The peer answers even in the middle of a task, so the function must only read."""
        call = Call(id, name_of(function), peer=self._context.transport.address)
        return self._send(address, call, (args, {}), lets_others_run=False).wait()

    def call(
        self,
        address: str,
        function: Callable[Concatenate[Any, P], Result],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> "_Answer[Result]":
        """While a module computes there, this worker takes up other batches."""
        task, name = self._context.overlap.current, name_of(function)
        if task is None or task.coroutine.thread != threading.get_ident():
            raise ModuleError(
                f"worker '{address}' can be reached only from the thread that runs the model's "
                "forward; call its modules from there"
            )
        own = self._context.transport.address
        call = Call(next(self.ids), name, self._releases_for(address), caller=own, meta=task.meta)
        computes = not find(name).grace_seconds and not self._context.is_in_process
        return self._send(address, call, (args, kwargs), lets_others_run=computes)

    def release_later(self, handle: int, address: str) -> None:
        self._to_release.append((handle, address))

    def send_releases(self) -> None:
        if self._to_release:
            self._releases_for(None)

    def take(self, message: Message) -> bool:
        """False if the message is nothing to do with peers."""
        header, _ = message
        if isinstance(header, Reply | Failure) and header.id in self._awaited:
            self._awaited.pop(header.id).message = message
        elif isinstance(header, Call) and header.peer is not None:
            self._on_question(message)
        elif isinstance(header, PeerLost):
            self._lost.add(header.address)
        else:
            return False
        return True

    def _send(
        self, address: str, call: Call, arguments: Any, lets_others_run: bool
    ) -> "_Answer[Any]":
        self._context.transport.send(address, call, pack(arguments))
        wait = self._wait_as_task if lets_others_run else self._block_until(address)
        self._awaited[call.id] = answer = _Answer[Any](wait)
        return answer

    def _wait_as_task(self, condition: Callable[[], bool]) -> None:
        """One that lets no other run first looks for its answer itself, and so wakes no thread."""
        overlap = self._context.overlap
        if overlap.current and not (overlap.current.overlaps or self.postponed):
            received = self._context.transport.receive(_SHORT_CALL_SECONDS)
            self.postponed += [message for message in received if not self.take(message)]
            if condition():
                return
        overlap.wait_until(condition)

    def _block_until(self, address: str) -> Callable[[Callable[[], bool]], None]:
        """Peers' questions are answered meanwhile, so that two never wait for each other."""

        def block(condition: Callable[[], bool]) -> None:
            while not condition():
                if address in self._lost:
                    raise WorkerLostError(f"worker '{address}' was lost")
                received = self._context.transport.receive(None)
                self.postponed += [message for message in received if not self.take(message)]

        return block

    def _releases_for(self, address: str | None) -> list[int]:
        """To go with a call. Those for other workers are sent now."""
        own = []
        with contextlib.suppress(IndexError):
            while True:
                handle, holder = self._to_release.popleft()
                if holder == address:
                    own.append(handle)
                else:
                    self._context.transport.send(holder, Release(handle))
        return own


class _Answer(Generic[Result]):
    def __init__(self, wait_until: Callable[[Callable[[], bool]], None]) -> None:
        self.message: Message | None = None
        self._wait_until = wait_until

    def wait(self) -> Result:
        self._wait_until(lambda: self.message is not None)
        assert self.message is not None
        (header, payload), self.message = self.message, None
        if isinstance(header, Failure):
            raise header.error()
        return payload.unpack()
