"""What the service asks of a place that keeps its pipelines."""

import hashlib
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from hetero.spec import PipelineSpec
from hetero.storage.history import History


@dataclass(frozen=True)
class Record:
    """A stored pipeline. Its replacement has the same name, and another `id`.

    `model` is a digest of what decides its weights, and `command_line` one of the spec that was
    last given under this name on the command line. A restart compares its own specs with these.
    """

    spec: PipelineSpec
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    model: str | None = None
    command_line: str | None = None
    is_stored: bool = field(default=False, compare=False)

    @property
    def is_stored_for_client(self) -> bool:
        """Its spec came over REST, perhaps in place of the one on the command line."""
        return self.is_stored and self.command_line != command_line_digest(self.spec, self.model)


def command_line_digest(spec: PipelineSpec, model: str | None) -> str:
    text = f"{model}{spec.model_dump_json(exclude_defaults=True)}"
    return hashlib.sha256(text.encode()).hexdigest()


class Store:
    """The interface of `StateFolder`. Itself it keeps nothing, for a server without one."""

    scratch: Path | None = None
    """Where temporary files go, if not in the system's folder for them."""

    def records(self, specs: Sequence[PipelineSpec]) -> list[Record]:
        """The pipelines to start with, given the specs on the command line."""
        return [Record(spec) for spec in specs]

    @contextmanager
    def starting(self, record: Record) -> Iterator[History | None]:
        """If the block succeeds, the record takes over its name. If not, nothing has changed."""
        yield None

    def delete(self, name: str) -> None:
        """The pipeline will not come back, but it may go on writing until `purge`."""

    def purge(self, name: str) -> None:
        """Free what the replaced and deleted pipelines of this name held."""

    def close(self) -> None:
        pass
