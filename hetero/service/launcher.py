"""Starts a server's pipelines, by the one rule for an edit, from `PUT` or the command line.

An edit that leaves the model the same keeps the weights, the optimizer's state, the step and the
idempotency keys. Any other starts afresh, and is refused if that would discard what was learned.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetero.errors import ConflictError, HeteroError, OtherModelError, PlacementError
from hetero.pipeline.identity import MODEL, START, Identity, pinned
from hetero.pipeline.pipeline import Pipeline
from hetero.pipeline.state.manager import digest_of_file
from hetero.scheduler import fallback_notes
from hetero.service.served_pipeline import ServedPipeline
from hetero.service.settings import Settings
from hetero.service.spec_policy import check_still_allowed
from hetero.service.state import Given, Record, Store
from hetero.spec import PipelineSpec, load_spec
from hetero.spec.edits import with_edit
from hetero.storage.checkpoint import saved_manifest
from hetero.storage.row_changes import read_changes

logger = logging.getLogger(__name__)

_BY_PUT = "add ?reset=true to discard them"
_BY_COMMAND_LINE = (
    "undo the change or rename the spec, or start without it and PUT it with ?reset=true"
)
_OF_A_STEP: dict[str, Any] = {
    "optimizer": True,
    "autocast": True,
    "modules": {
        "__all__": {"name", "frozen", "reduction", "optimizer"}
        | {"autocast", "quantize", "compile"}
    },
}


class Launcher:
    """Its methods block. If one raises, what was stored before stands."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self.patient_until = 0.0
        """Until then a stored pipeline waits for room, which a killed server may still hold."""

    def launch(self, record: Record) -> ServedPipeline:
        return self.commit(self.start(record))

    def start(self, record: Record, after: ServedPipeline | None = None) -> ServedPipeline:
        """It is not stored before `commit`. It has the hub commits of the one it comes `after`."""
        spec = record.spec
        if after is not None and self.has_learned(after):
            spec = pinned(spec, after.require_pipeline().state_manager.identity)
        while record.is_stored and time.monotonic() < self.patient_until:
            with suppress(PlacementError):
                return self._start(record, spec)
            time.sleep(0.5)
        return self._start(record, spec)

    def commit(self, served: ServedPipeline) -> ServedPipeline:
        pipeline, record = served.require_pipeline(), served.record
        state = pipeline.state_manager
        if record.given and record.given.start is None:
            record = replace(record, given=record.given._replace(start=state.identity.get("start")))
        with self.discarding_on_error(served):
            digest = served.take_digest(is_untouched=True)
            self._store.commit(record)
        for note in fallback_notes(pipeline.plan.workers):
            logger.warning("pipeline '%s': %s", served.name, note)
        logger.info(
            "pipeline '%s' is ready at step %d, with weights_digest %s",
            *(served.name, pipeline.step, digest),
        )
        return served

    def take_over(self, new: ServedPipeline, old: ServedPipeline, scratch: Path) -> None:
        """Give `new` what `old` has learned. Nothing else may be changing that."""
        if not self.has_learned(old):
            return
        state, earlier = (served.require_pipeline().state_manager for served in (new, old))
        start = state.identity["start"]
        # A folder of version 1 or 2 knows the file that training began with only by its path.
        known = {"start": start if new.spec.weights == old.spec.weights else "another"}
        saved = known | earlier.identity
        found = state.differences_from(saved, START)
        if found and new.take_digest(is_untouched=True) == old.take_digest():
            found = None  # its file holds the very weights that were learned
        if found := state.differences_from(saved, MODEL) or found:
            raise _would_discard(new.name, f"{found} changed", _BY_PUT)
        if earlier.step and (rounding := _rounding(old.spec, new.spec)):
            raise _would_discard(new.name, rounding, f"GET them first, and {_BY_PUT}")
        state.go_on_from(earlier, scratch)

    def replace_stopped(self, old: ServedPipeline, spec: PipelineSpec) -> ServedPipeline:
        """For a pipeline that has failed, of which only the stored files can be taken over."""
        if not self.has_learned(old):
            return self.launch(Record(spec))
        if self._store.history(old.record) is None:
            raise _would_discard(old.name, "it has failed, and there is no state folder", _BY_PUT)
        is_same_start = spec.weights == old.spec.weights
        if (start := self._identity_of(old.record).get("start")) is not None:
            is_same_start = digest_of_file(spec.weights) == start
        return self._edit(old.record, Record(spec), is_same_start, _BY_PUT)

    def launch_given(self, spec: PipelineSpec, stored: Record | None) -> ServedPipeline:
        """What has changed since the last start is applied to the stored spec, so a PUT stands."""
        if stored is None:
            return self.launch(Record(spec, given=Given(spec)))
        last, start = self._store.last_given(stored, spec), digest_of_file(spec.weights)
        edited = with_edit(stored.spec, last.spec, spec)
        if start != last.start:
            edited = load_spec(dict(edited) | {"weights": spec.weights})
        elif stored.spec.weights != last.spec.weights:
            edited = load_spec(dict(edited) | {"weights": stored.spec.weights})
        check_still_allowed(edited, spec, self._settings)
        is_same_start = start in (last.start, self._identity_of(stored).get("start"))
        record = Record(edited, given=Given(spec, start))
        return self._edit(stored, record, is_same_start, _BY_COMMAND_LINE)

    def has_learned(self, served: ServedPipeline) -> bool:
        state = served.pipeline and served.pipeline.state_manager
        return bool(state and (state.step or state.loads)) or self._store.has_learned(served.record)

    def with_fallback(self, spec: PipelineSpec) -> PipelineSpec:
        return load_spec(spec, fallback=self._settings.fallback)

    def _edit(
        self, stored: Record, edited: Record, is_same_start: bool, fix: str
    ) -> ServedPipeline:
        """Of a pipeline that is not running."""
        cause = "the initial weights changed"
        if (rounding := _rounding(stored.spec, edited.spec)) and self._was_trained(stored):
            cause = rounding
        elif is_same_start:
            self._settle_before(stored, edited.spec)
            try:
                return self.launch(replace(edited, id=stored.id, is_stored=True))
            except OtherModelError as error:
                cause = str(error)
        if self._store.has_learned(stored):
            raise _would_discard(stored.spec.name, cause, fix)
        logger.warning(
            "the spec of '%s' has changed, and replaces the stored one", stored.spec.name
        )
        return self.launch(edited)

    def _settle_before(self, stored: Record, edited: PipelineSpec) -> None:
        """A journal's steps must be repeated with the settings that they were taken with."""
        history = self._store.history(stored)
        settings = [spec.model_dump(include=_OF_A_STEP) for spec in (stored.spec, edited)]
        if history and settings[0] != settings[1] and history.steps():
            with closing(self.start(stored)) as served:
                served.require_pipeline().state_manager.settle()

    def _identity_of(self, record: Record) -> Identity:
        history = self._store.history(record)
        snapshot = history and history.snapshot()
        manifest = saved_manifest(snapshot) if snapshot else None
        return manifest.identity if manifest else {}

    def _was_trained(self, record: Record) -> bool:
        history = self._store.history(record)
        snapshot = history and history.snapshot()
        if not (history and snapshot and (manifest := saved_manifest(snapshot))):
            return False
        return bool(manifest.step or history.steps() or read_changes(snapshot))

    def _start(self, record: Record, spec: PipelineSpec) -> ServedPipeline:
        settings = self._settings
        try:
            pipeline = Pipeline(
                self.with_fallback(spec),
                timeout=settings.deadline,
                retry=True,
                history=self._store.begin(record),
                wait_for_nodes=settings.wait_for_nodes,
                max_result_bytes=settings.max_result_bytes,
                in_process=settings.in_process,
            )
            return ServedPipeline(record, settings, pipeline)  # which compiles, and may fail too
        except Exception:
            self._store.purge(spec.name)
            raise

    @contextmanager
    def discarding_on_error(self, served: ServedPipeline) -> Iterator[None]:
        """For one that was started, and is not committed yet."""
        try:
            yield
        except BaseException:
            served.close()
            self._store.purge(served.name)
            raise


def _rounding(old: PipelineSpec, new: PipelineSpec) -> str | None:
    """Of trained weights a server has the only copy. Under adapters only the base is rounded."""
    floats = {module.name for module in old.modules if not module.quantize}
    for module in new.modules:
        has_adapters = module.args.get("lora") is not None or module.args.get("adapter")
        if module.quantize and module.name in floats and not has_adapters:
            return f"quantize would round those of module '{module.name}' for good"
    return None


def _would_discard(name: str, cause: str, fix: str) -> HeteroError:
    return ConflictError(
        f"pipeline '{name}' has trained or uploaded weights, which this spec cannot keep "
        f"({cause}); {fix}"
    )
