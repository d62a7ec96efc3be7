"""A worker: modules on one device, and the one thread that computes with them."""

import gc
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from hetero.errors import GpuMemoryError
from hetero.storage.state_dicts import Piece, TensorInfo
from hetero.transport.messages import Backward, Call, Failure, Forward, Release, Reply
from hetero.transport.transport import CALLER_ADDRESS, Message
from hetero.transport.values import FlatValue, pack
from hetero.worker.calls import find
from hetero.worker.context import WorkerContext
from hetero.worker.failures import error_for_caller
from hetero.worker.peers import RUN_IDS, Peers
from hetero.worker.stages.runner import StageRunner
from hetero.worker.training.optimizer_shard import OptimizerShards

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# After a task this long, many messages may wait, and it pays to read them all before the next.
_BACKLOG_SECONDS = 0.002


class Worker:
    """Does two kinds of task, one at a time: a stage of a run, and a call.

    It starts with no modules. A task that raises is reported to the caller, and the next goes on.
    """

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.stages: StageRunner | None = None
        self._parts: dict[type | None, Any] = {None: self, Worker: self}
        self._busy_since: float | None = None
        self._last_task_seconds = 0.0
        self._serving = True
        self._task_id = -1
        self.peers = Peers(context, self._answer_peer)
        context.check_in = self._check_in
        self.add_part(context.weights)
        self.add_part(context.member)
        self.add_part(OptimizerShards(context))

    def add_part(self, part: object) -> None:
        """Calls of the methods of its class will run on it."""
        self._parts[type(part)] = part

    def part(self, kind: type[Result]) -> Result:
        return self._parts[kind]

    def drop_parts(self, *kinds: type) -> None:
        for kind in kinds:
            self._parts.pop(kind, None)

    @property
    def busy_seconds(self) -> float:
        """How long the task in hand has taken so far. Any thread may ask."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def serve(self) -> None:
        """The compute thread: read what has arrived, do one task, and again."""
        while self._serving:
            self._receive(timeout=0 if self.stages and self.stages.has_tasks() else None)
            # A run's release may lie behind its inputs, and an upload can only start once read.
            if self._last_task_seconds > _BACKLOG_SECONDS or self.context.direct_copies:
                while self._receive(timeout=0):
                    pass
            self._run_a_stage()

    def step(self) -> bool:
        """One round of `serve` that waits for nothing. False if there was nothing to do."""
        has_work = self._receive(timeout=0) or bool(self.stages and self.stages.has_tasks())
        self._run_a_stage()
        return has_work

    def stop(self) -> None:
        self._serving = False
        self.context.transport.wake()

    def ask(self, address: str, function: Callable[..., Result], /, *args: Any) -> Result:
        """From within a task, call a function on another worker. It must only read."""
        return self.peers.ask(self._task_id, address, function, *args)

    def acknowledge(self) -> None:
        """Its answer tells the caller that all it sent before has been taken in."""

    def count_runs(self) -> int:
        """The runs for which anything is held here."""
        return sum(handle >= 0 for handle in self.context.held)

    # `state` names a method that gives a `ChunkedStateDict`, such as `Weights.state_dict`.

    def describe_state(self, state: str) -> dict[str, TensorInfo]:
        return self._invoke(state).describe()

    def read_state(self, state: str, pieces: list[Piece]) -> list[Tensor]:
        return self._invoke(state).read(pieces)

    def write_state(self, state: str, pieces: list[Piece], contents: list[Tensor]) -> None:
        self._invoke(state).write(pieces, contents)

    # These two are methods of their own so that no local keeps a tensor while the thread sleeps.

    def _receive(self, timeout: float | None) -> bool:
        postponed, transport = self.peers.postponed, self.context.transport
        self.peers.send_releases()
        messages = [postponed.popleft()] if postponed else transport.receive(timeout)
        for header, payload in messages:
            if isinstance(header, Forward | Backward):
                assert self.stages is not None
                self.stages.accept(header, payload)
            elif self.peers.take((header, payload)):
                pass
            elif isinstance(header, Call):
                for handle in header.releases:
                    self._release(handle)
                self._perform(header.id, partial(self._answer, header, payload), header)
            elif isinstance(header, Release):
                self._release(header.handle)
            elif isinstance(header, Failure):  # in the place of a message that was lost
                self._fail(header)
        return bool(messages)

    def _check_in(self, run: int) -> bool:
        """For a long task that makes progress, and so is not hung. True if its run is released."""
        self._busy_since = time.monotonic()
        while received := self.context.transport.receive(0):
            self.peers.postponed += [item for item in received if not self.peers.take(item)]
        return any(header == Release(run) for header, _ in self.peers.postponed)

    def _run_a_stage(self) -> None:
        if self.stages and (task := self.stages.next_task()):
            self._perform(*task)

    def _answer(self, call: Call, arguments: FlatValue) -> None:
        self._busy_since = time.monotonic() + find(call.function).grace_seconds
        torch.set_grad_enabled(False)
        self.context.upload([arguments])
        positional, named = arguments.unpack()
        if self.stages and call.meta:
            self.stages.join(call.meta)
        result = self._invoke(call.function, *positional, **named)
        self.context.transport.send(call.caller or CALLER_ADDRESS, Reply(call.id), pack(result))

    def _answer_peer(self, question: Message) -> None:
        """It may come in the middle of a task, so it leaves that task's state alone."""
        call, arguments = question
        assert isinstance(call, Call) and call.peer is not None
        peer = call.peer

        def answer() -> None:
            positional, named = arguments.unpack()
            result = self._invoke(call.function, *positional, **named)
            self.context.transport.send(peer, Reply(call.id), pack(result))

        if (failure := self._attempt(call.id, answer)) is not None:
            self.context.transport.send(peer, failure)

    def _invoke(self, name: str, /, *positional: Any, **named: Any) -> Any:
        target = find(name)
        return target.function(self._parts[target.owner], *positional, **named)

    def _perform(self, id: int, task: Callable[[], object], call: Call | None = None) -> None:
        started = self._busy_since = time.monotonic()
        self._task_id, self.context.called_for = id, call.meta if call else None
        if (failure := self._attempt(id, task)) is not None:
            self._fail(failure, call)
        self._busy_since = None
        ended = time.monotonic()
        self._last_task_seconds = ended - started
        if self.context.threads is not None:
            self.context.threads.note_task(started, ended)

    def _attempt(self, id: int, task: Callable[[], object]) -> Failure | None:
        address = self.context.transport.address
        try:
            task()
        except Exception as raised:
            logger.debug("a task of %s failed", address, exc_info=True)
            error = error_for_caller(raised, address)
            spoilt = None if self._is_device_sound() else address
            return Failure(id, error.code, str(error), error.field, spoilt, error.notes)
        return None

    def _release(self, handle: int) -> None:
        if self.stages and handle in RUN_IDS:
            self.stages.cancel(handle)
        self.context.held.pop(handle, None)

    def _fail(self, failure: Failure, call: Call | None = None) -> None:
        self._release(failure.id)
        if failure.code == GpuMemoryError.code and failure.spoilt is None:
            gc.collect()  # a traceback's frames may hold the task's tensors in a cycle
            torch.cuda.empty_cache()  # other processes share the GPU
        address = call.caller if call and call.caller else CALLER_ADDRESS
        if call and call.meta and failure.spoilt:  # only the driver can replace this worker
            address, failure = CALLER_ADDRESS, replace(failure, id=call.meta.run)
        self.context.transport.send(address, failure)

    def _is_device_sound(self) -> bool:
        """A device-side assert spoils the CUDA context for good; only a new process helps."""
        try:
            self.context.synchronize()
        except RuntimeError:
            return False
        return True
