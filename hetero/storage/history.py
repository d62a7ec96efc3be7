"""What a lost worker's weights are rebuilt from: a snapshot, and the batches trained on since."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from hetero.adapters import ragged
from hetero.errors import ConflictError
from hetero.scratch import scratch_folder
from hetero.storage.batch_files import BatchFile, BatchOnDisk
from hetero.storage.tensor_file import bytes_of

REMEMBERED_KEYS = 100_000


class Receipt(NamedTuple):
    """What a step with an idempotency key answered, and a digest of what it was asked."""

    key: str
    digest: str
    result: dict[str, Any]

    def result_for(self, digest: str) -> dict[str, Any]:
        if digest != self.digest:
            raise ConflictError(
                f"the idempotency key '{self.key}' was used for another batch; give each its own"
            )
        return dict(self.result)


def digest_of_request(batch: dict[str, Any], micro_batches: int) -> str:
    digest = hashlib.sha256(str(micro_batches).encode())
    for name, value in sorted(batch.items()):
        if ragged.is_jagged(value):
            for part in ragged.parts_of(value):
                digest.update(bytes_of(part))
        elif isinstance(value, Tensor):
            digest.update(repr((name, value.dtype, tuple(value.shape))).encode())
            digest.update(bytes_of(value))
        else:
            digest.update(repr((name, value)).encode())
    return digest.hexdigest()


class Entry(NamedTuple):
    """One completed training step."""

    step: int
    batch: Any  # for `append`, as `store` gave it; from `entries`, the inputs by name
    micro_batches: int
    receipt: Receipt | None = None
    outcome: tuple[float, float] | None = None  # loss and gradient norm; older folders lack it


class History:
    """Kept in temporary files. A subclass may keep it where it outlives the process.

    With no snapshot, the journal starts from the weights that the seed gives. One thread at a
    time calls these methods, and one that raises must have changed nothing.
    """

    is_durable = False
    """If so, a pipeline takes a snapshot at its first start, so as not to depend on the seed."""

    def __init__(self) -> None:
        self._snapshot: Path | None = None
        self._folder = ExitStack()
        self._batches: BatchFile | None = None
        self._entries: list[Entry] = []
        self._receipts: dict[str, Receipt] = {}

    def snapshot(self) -> Path | None:
        """A checkpoint folder, which may hold increments, or only those."""
        return self._snapshot

    def replace_snapshot(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill a new folder; then make that the snapshot, and empty the journal."""
        with ExitStack() as stack:
            folder = stack.enter_context(scratch_folder("hetero-snapshot-"))
            write(folder)
            self._folder.close()
            self._folder = stack.pop_all()
        self._snapshot, self._entries, self._batches = folder, [], None

    def has_learned(self) -> bool:
        """False if its snapshot only holds the weights that the pipeline was built with."""
        return True

    def begin_afresh(self) -> None:
        """The present snapshot counts as the first."""

    def begin_increment(self) -> Path:
        """Gives the snapshot's folder, or a new and empty one if there is no snapshot."""
        self._batches = None  # so that this file goes with the steps that the increment holds
        if self._snapshot is None:
            self._snapshot = self._folder.enter_context(scratch_folder("hetero-snapshot-"))
        return self._snapshot

    def forget_steps(self, last: int) -> None:
        """An increment holds their result."""
        self._entries = [entry for entry in self._entries if entry.step > last]

    def store(self, batch: dict[str, Any]) -> Any:
        """The slow part of `append`, which may be done before the step's outcome is known."""
        self._batches = self._batches or BatchFile()
        return BatchOnDisk(self._batches, batch)

    def append(self, entry: Entry) -> None:
        """The step is acknowledged once this returns."""
        self._entries.append(entry)
        if entry.receipt is not None:
            self._receipts[entry.receipt.key] = entry.receipt
            if len(self._receipts) > REMEMBERED_KEYS:
                del self._receipts[next(iter(self._receipts))]

    def steps(self) -> list[int]:
        """The numbers of those in the journal."""
        return [entry.step for entry in self._entries]

    def entries(self, after: int = 0) -> Iterator[Entry]:
        """In order, and read one by one, so that a replay holds a single batch."""
        return (
            entry._replace(batch=entry.batch.read())
            for entry in self._entries
            if entry.step > after
        )

    def receipt(self, key: str) -> Receipt | None:
        return self._receipts.get(key)

    def receipts(self) -> Iterable[Receipt]:
        """Oldest first."""
        return self._receipts.values()

    def add_receipts(self, receipts: Iterable[Receipt]) -> None:
        """Those of a pipeline that this one goes on from."""
        self._receipts |= {receipt.key: receipt for receipt in receipts}

    def close(self) -> None:
        """A pipeline calls it only on a history of its own making."""
        self._entries, self._batches = [], None
        self._folder.close()
