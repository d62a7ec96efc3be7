"""One named pipeline behind the server: admission, deadlines and the limit on results."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hetero.data import conform_inputs
from hetero.engine.pipeline import Pipeline
from hetero.errors import (
    DeadlineError,
    InputError,
    QueueFullError,
    TooLargeError,
    UnavailableError,
    UserError,
    did_you_mean,
)
from hetero.service.batching import Batcher, Values, common_rows
from hetero.service.settings import Settings
from hetero.service.usage import Usage
from hetero.spec import PipelineSpec

T = TypeVar("T")

REMEMBERED_SHAPES = 1024


class ServedPipeline:
    """`pipeline` is None for a stored one that could not start, and `failure` then says why."""

    def __init__(
        self,
        spec: PipelineSpec,
        settings: Settings,
        pipeline: Pipeline | None,
        failure: str | None = None,
    ) -> None:
        self.name = spec.name
        self.spec = spec
        self.pipeline = pipeline
        self.usage = Usage()
        self.queue_length = 0
        self._settings = settings
        self._failure = failure
        self._outputs = tuple(spec.outputs)
        self._needed = spec.needed(spec.outputs)
        self._sizes: dict[tuple, int] = {}
        self._measuring = asyncio.Lock()
        self._changing = asyncio.Lock()
        self._idle = asyncio.Event()
        self._mergeable: frozenset[str] = frozenset()
        self._batcher: Batcher | None = None
        if pipeline is not None and spec.batching is not None:
            keeps_rows = pipeline.blueprint.keeps_rows()
            self._mergeable = frozenset(name for name in keeps_rows if keeps_rows[name])
            self._batcher = Batcher(
                self._submit,
                spec.batching.max_size,
                spec.batching.max_wait_ms / 1000,
                settings.max_result_bytes,
            )

    @property
    def state(self) -> str:
        return "failed" if self.pipeline is None else self.pipeline.state

    @property
    def failure(self) -> str | None:
        return self._failure if self.pipeline is None else self.pipeline.failure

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

    def check_room(self) -> None:
        if self.queue_length >= self._settings.max_queue:
            raise QueueFullError(
                f"pipeline '{self.name}' already has {self.queue_length} requests in hand; "
                "try again shortly, or raise HETERO_MAX_QUEUE"
            )

    async def infer(
        self, inputs: Values, outputs: Sequence[str] | None, timeout: float | None
    ) -> Values:
        started = time.perf_counter()
        answered = False
        try:
            with self._admitted():
                if timeout is None:
                    result = await self._infer(inputs, outputs)
                else:
                    async with self._deadline(timeout):
                        result = await self._infer(inputs, outputs)
            answered = True
            return result
        finally:
            self.usage.record(time.perf_counter() - started, answered=answered)

    async def gradients(
        self, inputs: Values, of: str, wrt: Sequence[str], outputs: Sequence[str] | None
    ) -> tuple[Values, Values]:
        wanted = None if outputs is None else self._known_outputs(outputs)
        with self._admitted():
            await self._check_size(inputs)
            future = self.require_pipeline().submit_gradients(inputs, of, wrt)
            values, gradients = await asyncio.wrap_future(future)
        return {name: values[name] for name in wanted or values}, gradients

    async def train(self, inputs: Values, micro_batches: int, key: str | None) -> dict[str, Any]:
        with self._admitted():
            await self._check_size(inputs)
            train_step = self.require_pipeline().train_step
            return await self._in_turn(partial(train_step, inputs, micro_batches, key=key))

    async def save_weights(self, path: Path) -> None:
        with self._admitted():
            await self._in_turn(partial(self.require_pipeline().save_weights, path))

    async def load_weights(self, path: Path) -> None:
        with self._admitted():
            try:
                await self._in_turn(partial(self.require_pipeline().load_weights, path))
            except UserError as error:  # the client knows nothing of the server's temporary file
                message = str(error).replace(str(path), "the body")
                raise type(error)(message, error.field) from None

    async def drain(self) -> None:
        """Wait for the requests in hand. The caller sees to it that no new ones come."""
        if self.queue_length:
            self._idle.clear()
            await self._idle.wait()

    def close(self) -> None:
        if self.pipeline is not None:
            self.pipeline.close()

    async def _infer(self, inputs: Values, outputs: Sequence[str] | None) -> Values:
        wanted = self._outputs if outputs is None else self._known_outputs(outputs)
        needed = self._needed if outputs is None else self.spec.needed(wanted)
        inputs = conform_inputs(self.spec, inputs, needed)
        size = await self._check_size(inputs)
        rows = common_rows(inputs)
        if not (self._batcher and rows and self._mergeable.issuperset(wanted)):
            return await self._submit(inputs, wanted, rows or 1)
        started = time.monotonic()
        result = await self._batcher.infer(inputs, wanted, rows, size)
        if result is not None:
            return result
        async with self._deadline(self._settings.deadline, spent=time.monotonic() - started):
            return await self._submit(inputs, wanted, rows)

    def _submit(
        self, inputs: Values, outputs: tuple[str, ...], rows: int
    ) -> "asyncio.Future[Values]":
        future = self.require_pipeline().submit(inputs, outputs=outputs)
        self.usage.batches[rows] += 1
        return asyncio.wrap_future(future)

    def _known_outputs(self, outputs: Sequence[str]) -> tuple[str, ...]:
        for name in outputs:
            if name not in self._outputs:
                advice = did_you_mean(name, self._outputs) or f"; it has {list(self._outputs)}"
                raise InputError(f"pipeline '{self.name}' has no output '{name}'{advice}", name)
        return tuple(dict.fromkeys(outputs))

    async def _check_size(self, inputs: Values) -> int:
        """The largest value that these inputs would make, if it is within the limit."""
        shapes = tuple(
            (name, (len(value),) if isinstance(value, list) else value.shape)
            for name, value in inputs.items()
        )
        size = self._sizes.get(shapes)
        if size is None:
            size = await self._measure(shapes)
        if size > self._settings.max_result_bytes:
            raise TooLargeError(
                f"pipeline '{self.name}' would make a value of {size:,} bytes from these inputs, "
                f"over the limit of {self._settings.max_result_bytes:,}; "
                "send fewer rows, or raise HETERO_MAX_RESULT_BYTES"
            )
        return size

    async def _measure(self, shapes: tuple) -> int:
        async with self._measuring:
            if shapes not in self._sizes:
                if len(self._sizes) >= REMEMBERED_SHAPES:
                    del self._sizes[next(iter(self._sizes))]
                self._sizes[shapes] = await asyncio.to_thread(
                    self.require_pipeline().blueprint.largest_value_bytes,
                    {name: tuple(shape) for name, shape in shapes},
                )
            return self._sizes[shapes]

    async def _in_turn(self, call: Callable[[], T]) -> T:
        """Make blocking calls one at a time, so that those waiting hold no thread.

        A call that has begun cannot be stopped: it is seen through even if its client leaves.
        """
        async with self._deadline(self._settings.deadline):
            await self._changing.acquire()
        running = asyncio.ensure_future(asyncio.to_thread(call))
        try:
            return await asyncio.shield(running)
        finally:
            await asyncio.gather(running, return_exceptions=True)
            self._changing.release()

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        self.check_room()
        self.queue_length += 1
        try:
            yield
        finally:
            self.queue_length -= 1
            if not self.queue_length:
                self._idle.set()

    @asynccontextmanager
    async def _deadline(self, seconds: float, spent: float = 0.0) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds - spent) as timer:
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            raise DeadlineError(
                f"pipeline '{self.name}' did not answer within {seconds:g} s; "
                "send less, or allow a longer deadline"
            ) from None
