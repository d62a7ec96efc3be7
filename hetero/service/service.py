"""The named pipelines of one server, and the changes to them."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from hetero.actors.cluster import connect
from hetero.actors.head_watch import head
from hetero.errors import (
    ConflictError,
    HeteroError,
    NotAllowedError,
    NotFoundError,
    TooLargeError,
    did_you_mean,
    explaining_os_errors,
)
from hetero.pipeline.planning import plan
from hetero.scheduler import Plan
from hetero.service.launcher import Launcher
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.settings import Settings
from hetero.service.spec_policy import check_still_allowed, enforce_policy
from hetero.service.state import Record, StateFolder, Store
from hetero.spec import PipelineSpec

logger = logging.getLogger(__name__)

RESERVATION_FREED_SECONDS = 15.0
"""How long a shared cluster may go on reserving room for a server that was killed."""


class Service:
    """`start` and `close` block; everything between them belongs on one event loop.

    A request must `get` its pipeline and join that one's queue with no `await` in between, or it
    could reach a pipeline that has been replaced and is closing.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pipelines: dict[str, ServedPipeline] = {}
        self._changing: set[str] = set()
        self._store = Store()
        self._launcher = Launcher(settings, self._store)
        self._resources = ExitStack()

    def start(self, specs: Sequence[PipelineSpec]) -> None:
        """Start the stored pipelines and the operator's `specs`, which the spec policy spares."""
        names = [spec.name for spec in specs]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ConflictError(f"two specs are named '{min(repeated)}'; rename one", "name")
        if self.settings.state_dir is None:
            logger.warning("no --state-dir: pipelines and their weights will not outlive this run")
        else:
            self._store = StateFolder(self.settings.state_dir)
            self._resources.callback(self._store.close)
        self._launcher = launcher = Launcher(self.settings, self._store)
        stored = {record.spec.name: record for record in self._store.records()}
        if not self.settings.in_process:
            connection = self._resources.enter_context(connect(self.settings.address))
            self._resources.enter_context(head.watching())
            if not connection.is_embedded:
                launcher.patient_until = time.monotonic() + RESERVATION_FREED_SECONDS
        given = dict(zip(names, specs, strict=True))
        for name in dict.fromkeys([*stored, *given]):
            if name in given:
                self.pipelines[name] = launcher.launch_given(given[name], stored.get(name))
            else:
                self.pipelines[name] = self._launch_stored(stored[name])
            self._store.purge(name)

    def close(self) -> None:
        while self.pipelines:
            served = self.pipelines.popitem()[1]
            self._resources.callback(served.close)
            if self.settings.state_dir is not None:
                self._resources.callback(served.settle)
        self._resources.close()

    @property
    def ready(self) -> bool:
        return not head.fault and all(served.state == "ready" for served in self.pipelines.values())

    @property
    def has_ready_pipeline(self) -> bool:
        return any(served.state == "ready" for served in self.pipelines.values())

    def check_may_change(self) -> None:
        """A change would reach only one of several copies of a server."""
        if self.settings.read_only:
            raise NotAllowedError(
                "this server is for inference only (--read-only), so its pipelines and their "
                "weights cannot be changed; start it again with the new spec or weights"
            )

    def get(self, name: str) -> ServedPipeline:
        if name not in self.pipelines:
            hint = did_you_mean(name[:100], self.pipelines) or "; GET /v1/pipelines lists them"
            raise NotFoundError(f"there is no pipeline {name[:100]!r}{hint}")
        return self.pipelines[name]

    async def plan(self, spec: PipelineSpec) -> Plan:
        head.check()
        spec = await asyncio.to_thread(enforce_policy, spec, self.settings)
        in_process = self.settings.in_process
        return await asyncio.to_thread(
            plan, self._launcher.with_fallback(spec), in_process=in_process
        )

    async def create(self, spec: PipelineSpec) -> ServedPipeline:
        """The pipeline is listed only once it is ready, so that /readyz is not disturbed."""
        if spec.name in self.pipelines:
            raise ConflictError(
                f"pipeline '{spec.name}' exists; choose another name, or replace it with PUT",
                "name",
            )
        with self._exclusive_change(spec.name):
            if len(self.pipelines.keys() | self._changing) > self.settings.max_pipelines:
                raise TooLargeError(
                    f"the server has reached its limit of {self.settings.max_pipelines} "
                    "pipelines; delete one, or raise HETERO_MAX_PIPELINES"
                )
            self.pipelines[spec.name] = await asyncio.to_thread(self._launch_for_client, spec)
            return self.pipelines[spec.name]

    async def replace(self, spec: PipelineSpec, reset: bool = False) -> ServedPipeline:
        """It keeps what the old pipeline has learned, or is refused, unless it is to `reset`."""
        old, launcher = self.get(spec.name), self._launcher
        with self._exclusive_change(spec.name):
            spec = await asyncio.to_thread(enforce_policy, spec, self.settings)
            if reset:
                new = await asyncio.to_thread(launcher.launch, Record(spec))
            elif old.state == "failed":
                new = await asyncio.to_thread(launcher.replace_stopped, old, spec)
            else:
                new = await asyncio.to_thread(launcher.start, Record(spec), old)
                await old.hand_over(new, partial(self._take_over, new, old))
            await new.inherit_counters(old)
            self.pipelines[spec.name] = new
            await self._retire(old)
            return new

    async def delete(self, name: str) -> None:
        old = self.get(name)
        with self._exclusive_change(name):
            await asyncio.to_thread(self._store.delete, name)
            del self.pipelines[name]
            await self._retire(old)

    @contextmanager
    def scratch_file(self) -> Iterator[Path]:
        """A path for weights on their way in or out."""
        parent = self._store.scratch
        with explaining_os_errors(f"make a folder for the weights in {parent or 'TMPDIR'}"):
            scratch = TemporaryDirectory(prefix="hetero-", dir=parent, ignore_cleanup_errors=True)
        with scratch as folder:
            yield Path(folder) / "weights.safetensors"

    def _launch_for_client(self, spec: PipelineSpec) -> ServedPipeline:
        return self._launcher.launch(Record(enforce_policy(spec, self.settings)))

    def _launch_stored(self, record: Record) -> ServedPipeline:
        try:
            check_still_allowed(record.spec, self._store.operators_spec(record), self.settings)
            return self._launcher.launch(record)
        except HeteroError as error:
            logger.error("stored pipeline '%s' cannot start: %s", record.spec.name, error)
            return ServedPipeline(record, self.settings, None, str(error))

    def _take_over(self, new: ServedPipeline, old: ServedPipeline) -> None:
        with self._launcher.discarding_on_error(new), self.scratch_file() as path:
            self._launcher.take_over(new, old, path.parent)
            new.warm_up()
        self._launcher.commit(new)

    async def _retire(self, served: ServedPipeline) -> None:
        await served.drain()
        await asyncio.to_thread(served.close)
        await asyncio.to_thread(self._store.purge, served.name)

    @contextmanager
    def _exclusive_change(self, name: str) -> Iterator[None]:
        self.check_may_change()
        head.check()
        if name in self._changing:
            raise ConflictError(
                f"pipeline '{name}' is being created, replaced or deleted; wait for that to end",
                "name",
            )
        self._changing.add(name)
        try:
            yield
        finally:
            self._changing.discard(name)
