"""One named pipeline behind the server: its queue, its deadlines and access to its weights."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hetero.actors.head_watch import head
from hetero.errors import (
    DeadlineError,
    HeteroError,
    QueueFullError,
    UnavailableError,
    UserError,
)
from hetero.modules.hf.answers import Piece
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.running.inference import NO_EXTRAS, Extras
from hetero.pipeline.running.warm_up import warm_up, warm_up_while_paused
from hetero.runtime.runs import Deadline, Ending
from hetero.runtime.statistics import Statistics
from hetero.service.batching import Batcher
from hetero.service.request_queue import Inference, hand_out
from hetero.service.settings import Settings
from hetero.service.signatures import SignatureCache, Values
from hetero.service.state import Record
from hetero.service.usage import Usage

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DIGEST_SECONDS = 2.0  # that a description waits for it


class ServedPipeline:
    """Use it on the event loop only. `queue_length` counts the requests that wait or run.

    `pipeline` is None for a stored one that could not start, and `failure` then says why.
    """

    def __init__(
        self,
        record: Record,
        settings: Settings,
        pipeline: Pipeline | None,
        failure: str | None = None,
    ) -> None:
        self.record = record
        self.spec = spec = record.spec
        self.name = spec.name
        self.created = int(time.time())
        self.pipeline = pipeline
        self.usage = Usage()
        self.queue_length = 0
        self._settings = settings
        self._failure = failure
        self._inherited: tuple[Statistics, set[int]] | None = None
        self._weights_lock = asyncio.Lock()
        self._successor: ServedPipeline | None = None
        self._digest: tuple[tuple[int, ...], str] | None = None  # by `_version_of_weights`
        self._digesting: asyncio.Future[str] | None = None
        self._idle = asyncio.Event()
        self._compile_time = None if pipeline is None else pipeline.driver.workers.compile_time
        if pipeline is not None:
            self._signatures = SignatureCache(pipeline, settings)
            self._compile_before_serving(pipeline)
        rows = spec.batching.max_size if spec.batching else 1
        wait = spec.batching.max_wait_ms / 1000 if spec.batching else 0
        replicas = [len(worker.replicas) for worker in pipeline.plan.workers] if pipeline else [1]
        limits = rows, wait, settings.max_result_bytes, settings.deadline
        self._batcher = Batcher(
            self._execute, self._count_run, *limits, replicas, self._compile_time
        )

    @property
    def state(self) -> str:
        state = "failed" if self.pipeline is None else self.pipeline.state
        return "recovering" if state == "ready" and self.failure else state

    @property
    def failure(self) -> str | None:
        """Why it is not ready."""
        if self.pipeline is None:
            return self._failure
        return self.pipeline.failure or head.fault or self.pipeline.driver.supervisor.trouble

    @property
    def step(self) -> int | None:
        return None if self.pipeline is None else self.pipeline.step

    def require_pipeline(self) -> Pipeline:
        if self.pipeline is None:
            raise UnavailableError(
                f"pipeline '{self.name}' could not start ({self._failure}); "
                "mend that and restart the server, or replace or delete the pipeline"
            )
        return self.pipeline

    async def statistics(self) -> Statistics | None:
        """None for a pipeline that could not start."""
        if self.pipeline is None:
            return None
        own = await asyncio.to_thread(self.pipeline.statistics)
        return own if self._inherited is None else own.after(*self._inherited)

    async def inherit_counters(self, old: "ServedPipeline") -> None:
        """Continue the counters of the pipeline that this one replaces, so that none falls."""
        self.usage = old.usage
        if (earlier := await old.statistics()) is not None:
            pairs = zip(
                old.require_pipeline().plan.stages,
                self.require_pipeline().plan.stages,
                strict=False,
            )
            self._inherited = (
                earlier,
                {one.index for one, other in pairs if one.worker == other.worker},
            )

    def check_capacity(self) -> None:
        """Raise `QueueFullError` if a further request would be refused."""
        if self.queue_length >= self._settings.max_queue:
            raise QueueFullError(
                f"pipeline '{self.name}' already has {self.queue_length} requests in hand; "
                "try again shortly, or raise HETERO_MAX_QUEUE"
            )

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Holds a place in the queue, and with it keeps a pipeline that is replaced open."""
        self._admit()
        try:
            yield
        finally:
            self._dismiss()

    def start_admitted(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """`admitted` for a task of its own, which gives its place up as soon as it is done."""
        try:
            self._admit()
        except QueueFullError:
            work.close()
            raise
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._dismiss())
        return task

    async def infer(
        self, inputs: Values, outputs: Sequence[str] | None, timeout: float | None = None
    ) -> Values:
        """`timeout`, in seconds, can only shorten the deadline."""
        if timeout is not None:
            async with self._deadline(timeout):
                return await self.infer(inputs, outputs)
        self._admit()  # `admitted` would cost a small model a fiftieth of its rate
        try:
            return await self.infer_admitted(inputs, outputs, time.monotonic())
        finally:
            self._dismiss()

    async def infer_admitted(
        self,
        inputs: Values,
        outputs: Sequence[str] | None,
        started: float,
        extras: Extras = NO_EXTRAS,
        on_piece: Callable[[Piece], None] | None = None,
    ) -> Values:
        """The one way to the batcher. The deadline counts from `started`, by `time.monotonic()`.

        Within `admitted`, a request that takes several runs has one place in the queue.
        """
        self.require_pipeline()
        try:
            if (signature := self._signatures.lookup(inputs, outputs)) is None:
                inputs, signature = await self._signatures.validate(inputs, outputs)
            if extras is not NO_EXTRAS and signature.merge_key is not None:
                signature = replace(signature, merge_key=(signature.merge_key, extras))
            return await self._batcher.run(inputs, signature, started, extras, on_piece)
        except BaseException:
            self.usage.record_failure(time.monotonic() - started)
            raise

    async def gradients(
        self, inputs: Values, of: str, wrt: Sequence[str], outputs: Sequence[str] | None
    ) -> tuple[Values, Values]:
        wanted = self.require_pipeline().requests.wanted(outputs)
        with self.admitted():
            await self._signatures.check_size(inputs)
            future = self.require_pipeline().submit_gradients(inputs, of, wrt)
            values, gradients = await asyncio.wrap_future(future)
        return {name: values[name] for name in wanted}, gradients

    async def train(self, inputs: Values, micro_batches: int, key: str | None) -> dict[str, Any]:
        with self.admitted():
            self.require_pipeline()
            await self._signatures.check_size(inputs)
            return await self._run_exclusively(
                lambda served: served.require_pipeline().train_step(inputs, micro_batches, key=key)
            )

    async def save_weights(self, path: Path) -> None:
        with self.admitted():
            await self._run_exclusively(lambda served: served.require_pipeline().save_weights(path))

    async def load_weights(self, path: Path) -> None:
        def load(served: ServedPipeline) -> None:
            served.require_pipeline().load_weights(path)
            with suppress(HeteroError):  # the weights are in, whatever becomes of the workers
                digest = served.take_digest()
                logger.info("pipeline '%s' was given weights_digest %s", served.name, digest)
                served.warm_up()

        with self.admitted():
            try:
                await self._run_exclusively(load)
            except UserError as error:  # the client knows nothing of the server's temporary file
                message = str(error).replace(str(path), "the body")
                raise type(error)(message, error.field) from None

    async def hand_over(self, successor: "ServedPipeline", take_over: Callable[[], None]) -> None:
        """It runs between two changes to the weights. Those that wait then go to the successor."""
        async with self._weights_lock:
            await asyncio.to_thread(take_over)
            self._successor = successor
            successor._weights_lock = self._weights_lock

    async def weights_digest(self) -> str | None:
        """None if it cannot be had within moments. It is then still taken, for a later request."""
        if (known := self._known_digest()) or self.state != "ready":
            return known
        if self._digesting is None or self._digesting.done():
            self._digesting = asyncio.ensure_future(asyncio.to_thread(self.take_digest))
            self._digesting.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([self._digesting], timeout=_DIGEST_SECONDS)
        return self._known_digest()

    def take_digest(self, is_untouched: bool = False) -> str:
        """It blocks, and any thread may call it."""
        state = self.require_pipeline().state_manager
        if known := self._known_digest():
            return known
        version = self._version_of_weights()
        self._digest = version, (digest := state.digest(is_untouched))
        return digest

    def warm_up(self) -> None:
        """It blocks. Compiled modules that held the old weights are compiled for the new."""
        pipeline = self.require_pipeline()
        warm_up(pipeline.driver, pipeline.requests)

    def settle(self) -> None:
        """Before a clean stop. If it fails, the journal is still there to be replayed."""
        try:
            if self.state in ("ready", "recovering"):
                self.require_pipeline().state_manager.settle()
        except HeteroError as error:
            logger.warning("pipeline '%s' keeps its journal: %s", self.name, error)

    async def drain(self) -> None:
        """Wait until the queue is empty. The caller must keep new requests away."""
        if self.queue_length:
            self._idle.clear()
            await self._idle.wait()

    def close(self) -> None:
        if self.pipeline is not None:
            self.pipeline.close()

    def _compile_before_serving(self, pipeline: Pipeline) -> None:
        driver = pipeline.driver
        try:
            self.warm_up()
        except BaseException:
            pipeline.close()
            raise
        driver.supervisor.after_restore = partial(warm_up_while_paused, driver, pipeline.requests)

    def _execute(self, inputs: Values, newest: Inference, on_end: Ending) -> Callable[[], None]:
        assert self.pipeline is not None
        on_pieces = partial(hand_out, newest.batch.requests) if newest.on_piece else None
        return self.pipeline.submit_on_loop(
            inputs, newest.signature.outputs, newest.started, on_end, newest.extras, on_pieces
        )

    def _count_run(self, rows: int, requests: int, seconds: float, *times: float) -> None:
        self.usage.record_run(rows, requests, seconds, *times)

    def _known_digest(self) -> str | None:
        version, digest = self._digest or (None, None)
        return digest if self.pipeline and version == self._version_of_weights() else None

    def _version_of_weights(self) -> tuple[int, ...]:
        pipeline = self.require_pipeline()
        state, runs = pipeline.state_manager, pipeline.driver.dispatcher.answered
        return state.loads, state.step, runs if state.changes_in_inference else -1

    async def _run_exclusively(self, call: Callable[["ServedPipeline"], T]) -> T:
        """Make blocking calls one at a time, so that those waiting hold no thread.

        A call that has begun cannot be stopped: it is seen through even if its client leaves.
        """
        async with self._deadline(self._settings.deadline):
            await self._weights_lock.acquire()
        running = asyncio.ensure_future(asyncio.to_thread(call, self._successor or self))
        try:
            return await asyncio.shield(running)
        finally:
            await asyncio.gather(running, return_exceptions=True)
            self._weights_lock.release()

    def _admit(self) -> None:
        self.check_capacity()
        self.queue_length += 1

    def _dismiss(self) -> None:
        self.queue_length -= 1
        if not self.queue_length:
            self._idle.set()

    @asynccontextmanager
    async def _deadline(self, seconds: float) -> AsyncIterator[None]:
        deadline, loop = Deadline(seconds, None, self._compile_time), asyncio.get_running_loop()

        looking: asyncio.TimerHandle

        def look() -> None:
            nonlocal looking
            if deadline.has_passed:
                timer.reschedule(loop.time())
            else:
                looking = loop.call_later(deadline.next_look, look)

        try:
            async with asyncio.timeout(None) as timer:
                looking = loop.call_later(seconds, look)
                try:
                    yield
                finally:
                    looking.cancel()
        except TimeoutError:
            if not timer.expired():
                raise
            raise DeadlineError(
                f"pipeline '{self.name}' did not answer within {seconds:g} s; "
                "send less, or allow a longer deadline"
            ) from None
