"""What a lost worker's weights are rebuilt from: a snapshot, and the batches trained on since."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hetero.adapters import ragged
from hetero.scratch import scratch_folder
from hetero.storage.batch_files import BatchFile, BatchOnDisk
from hetero.storage.tensor_file import bytes_of

REMEMBERED_KEYS = 100_000
JOURNAL_BYTES = 128 << 20  # past this, a snapshot is due


@dataclass(frozen=True)
class Receipt:
    """What a step with an idempotency key answered, and a digest of what it was asked."""

    key: str
    digest: str
    result: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One completed training step. `batch` holds tensors and lists of strings, by input name."""

    step: int
    batch: dict[str, Any]
    micro_batches: int
    receipt: Receipt | None = None
    outcome: tuple[float, float] | None = None  # loss and gradient norm; older folders lack it


class History:
    """Kept in memory and a temporary folder. A subclass may keep it where it outlives the process.

    With no snapshot, the journal starts from the weights that the seed gives. One thread at a
    time calls these methods, and one that raises must have changed nothing.
    """

    is_durable = False
    """If so, a pipeline takes a snapshot at its first start, so as not to depend on the seed."""

    def __init__(self) -> None:
        self._snapshot: Path | None = None
        self._folder = ExitStack()
        self._arena = _Arena()
        self._file: BatchFile | None = None  # in the place of the arena
        self._entries: list[Entry] = []
        self._receipts: dict[str, Receipt] = {}

    def snapshot(self) -> Path | None:
        """A checkpoint folder, which may hold increments, or only those."""
        return self._snapshot

    def expect_increments(self) -> None:
        """Their journal is longer, so from now on it goes into a temporary file."""
        self._file = BatchFile()

    def begin_increment(self) -> Path:
        """Gives the snapshot's folder, or a new and empty one if there is no snapshot."""
        self._file = BatchFile()  # so that the last one goes with its steps
        if self._snapshot is None:
            self._snapshot = self._folder.enter_context(scratch_folder("hetero-snapshot-"))
        return self._snapshot

    def forget_steps(self, last: int) -> None:
        """An increment holds their result."""
        self._entries = [each for each in self._entries if each.step > last]

    def entries(self) -> Iterable[Entry]:
        """The steps since the snapshot, in order."""
        if self._file is None:
            return self._entries
        return (
            replace(each, batch=each.batch.read()) if isinstance(each.batch, BatchOnDisk) else each
            for each in self._entries
        )

    def receipt(self, key: str) -> Receipt | None:
        return self._receipts.get(key)

    def receipts(self) -> Iterable[Receipt]:
        """Oldest first."""
        return self._receipts.values()

    def add_receipts(self, receipts: Iterable[Receipt]) -> None:
        """Those of a pipeline that this one goes on from."""
        self._receipts |= {each.key: each for each in receipts}

    def keep(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch for an entry, safe from whatever its owner does with it after the step."""
        if self._file is not None:
            return BatchOnDisk(self._file, batch)
        return {name: self._arena.copy_of(value) for name, value in batch.items()}

    def append(self, entry: Entry) -> None:
        """The step is acknowledged once this returns."""
        self._entries.append(entry)
        if entry.receipt is not None:
            self._receipts[entry.receipt.key] = entry.receipt
            if len(self._receipts) > REMEMBERED_KEYS:
                del self._receipts[next(iter(self._receipts))]

    def replace_snapshot(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill a new folder; then make that the snapshot, and empty the journal."""
        file = self._file and BatchFile()
        with ExitStack() as stack:
            folder = stack.enter_context(scratch_folder("hetero-snapshot-"))
            write(folder)
            self._folder.close()
            self._folder = stack.pop_all()
        self._snapshot, self._entries = folder, []
        self._file = file
        self._arena.clear()

    def close(self) -> None:
        """A pipeline calls it only on a history of its own making."""
        self._entries, self._file = [], None
        self._folder.close()


class _Arena:
    """Memory that each journal uses again, since faulting in fresh pages costs more than a copy."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._used = 0

    def copy_of(self, value: torch.Tensor | list[Any]) -> torch.Tensor | list[Any]:
        if not isinstance(value, torch.Tensor):
            return [row.copy() if isinstance(row, list) else row for row in value]
        if value.is_nested:
            return ragged.jagged(*[part.clone() for part in ragged.parts_of(value)])
        start = self._used + -self._used % 64
        if value.layout is not torch.strided or start + value.nbytes > JOURNAL_BYTES:
            return value.clone()
        if not len(self._memory):
            with torch.inference_mode(False):  # NumPy asks for huge pages; untouched ones are free
                self._memory = torch.from_numpy(np.empty(JOURNAL_BYTES, np.uint8))
        self._used = start + value.nbytes
        kept = self._memory[start : self._used]  # filled by NumPy, which wakes no further thread
        kept.numpy()[:] = bytes_of(value.resolve_conj().resolve_neg())
        return kept.view(value.dtype).view(value.shape)

    def clear(self) -> None:
        self._used = 0
