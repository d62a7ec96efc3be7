"""What the service asks of a place that keeps its pipelines."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hetero.spec import PipelineSpec
from hetero.storage.history import History


class Given(NamedTuple):
    """A spec from the command line, and the digest of its weights file if that has been read."""

    spec: PipelineSpec
    start: str | None = None


@dataclass(frozen=True)
class Record:
    """A stored pipeline. One that replaces it has the same name, and may have another `id`."""

    spec: PipelineSpec
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    given: Given | None = None  # if this start comes from the command line
    is_stored: bool = field(default=False, compare=False)


class Store:
    """The interface of `StateFolder`. Itself it keeps nothing, for a server without one."""

    scratch: Path | None = None
    """Where temporary files go, if not in the system's folder for them."""

    def records(self) -> list[Record]:
        return []

    def begin(self, record: Record) -> History | None:
        """Follow it with `commit`, or else `purge`, after which nothing has changed."""
        return None

    def commit(self, record: Record) -> None:
        """The record takes over its name."""

    def history(self, record: Record) -> History | None:
        return None

    def has_learned(self, record: Record) -> bool:
        """Whether it was ever trained or given weights."""
        return False

    def last_given(self, record: Record, now: PipelineSpec) -> Given:
        """What the command line last said of this name; if nothing, the record's own spec."""
        return Given(record.spec)

    def operators_spec(self, record: Record) -> PipelineSpec | None:
        """The spec that the command line last gave under this name, if it is known."""
        return None

    def delete(self, name: str) -> None:
        """The pipeline will not come back, but it may go on writing until `purge`."""

    def purge(self, name: str) -> None:
        """Free what the replaced and deleted pipelines of this name held."""

    def close(self) -> None:
        pass
