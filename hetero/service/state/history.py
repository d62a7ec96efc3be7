"""A pipeline's snapshot and journal, in the state folder."""

import json
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from hetero.adapters import ragged
from hetero.data.safetensors_bytes import (
    bytes_as_json,
    bytes_from_json,
    pack_tensors,
    unpack_tensors,
)
from hetero.errors import CheckpointError, explaining_os_errors
from hetero.service.state.database import Database
from hetero.storage.history import REMEMBERED_KEYS, Entry, History, Receipt
from hetero.storage.manifests import flush_folder

_OFFSETS = ".offsets"


class StoredHistory(History):
    is_durable = True

    def __init__(self, database: Database, snapshots: Path, pipeline_id: str) -> None:
        self._database = database
        self._snapshots = snapshots
        self._id = pipeline_id

    def snapshot(self) -> Path | None:
        ((name,),) = self._database.execute("SELECT snapshot FROM pipelines WHERE id = ?", self._id)
        return None if name is None else self._snapshots / name

    def has_learned(self) -> bool:
        query = "SELECT 1 FROM pipelines WHERE id = ? AND has_learned"
        return bool(self._database.execute(query, self._id))

    def begin_afresh(self) -> None:
        self._database.execute("UPDATE pipelines SET has_learned = 0 WHERE id = ?", self._id)

    def begin_increment(self) -> Path:
        folder = self.snapshot()
        assert folder is not None  # a durable history takes one at its first start
        return folder

    def forget_steps(self, last: int) -> None:
        self._database.execute(
            "DELETE FROM journal WHERE pipeline = ? AND step <= ?", self._id, last
        )

    def steps(self) -> list[int]:
        query = "SELECT step FROM journal WHERE pipeline = ? ORDER BY step"
        return [step for (step,) in self._database.execute(query, self._id)]

    def entries(self, after: int = 0) -> Iterator[Entry]:
        for step in (step for step in self.steps() if step > after):
            ((micro_batches, texts, checksum, tensors, outcome),) = self._database.execute(
                "SELECT micro_batches, texts, crc32, tensors, outcome FROM journal "
                "WHERE pipeline = ? AND step = ?",
                self._id,
                step,
            )
            if _checksum(texts, tensors) != checksum:
                raise CheckpointError(
                    f"step {step} of the journal in {self._snapshots.parent} is damaged; "
                    "restore the folder from a copy"
                )
            batch = _decode_batch(texts, tensors)
            yield Entry(step, batch, micro_batches, None, outcome and tuple(json.loads(outcome)))

    def receipt(self, key: str) -> Receipt | None:
        query = "SELECT digest, result FROM receipts WHERE pipeline = ? AND key = ?"
        for digest, result in self._database.execute(query, self._id, key):
            return Receipt(key, digest, json.loads(result))
        return None

    def receipts(self) -> Iterator[Receipt]:
        query = "SELECT key, digest, result FROM receipts WHERE pipeline = ? ORDER BY step"
        for key, digest, result in self._database.execute(query, self._id):
            yield Receipt(key, digest, json.loads(result))

    def add_receipts(self, receipts: Iterable[Receipt]) -> None:
        rows = [
            (self._id, r.key, r.result["step"], r.digest, json.dumps(r.result)) for r in receipts
        ]
        with self._database.transaction() as database:
            database.executemany("INSERT INTO receipts VALUES (?, ?, ?, ?, ?)", rows)

    def store(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch  # `append` writes it out

    def append(self, entry: Entry) -> None:
        texts, tensors = _encode_batch(entry.batch)
        outcome = entry.outcome and json.dumps(entry.outcome)
        row = self._id, entry.step, entry.micro_batches, texts, _checksum(texts, tensors), tensors
        with self._database.transaction() as database:
            database.execute("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, outcome))
            database.execute(
                "UPDATE pipelines SET has_learned = 1 WHERE id = ? AND NOT has_learned", [self._id]
            )
            if receipt := entry.receipt:
                database.execute(
                    "INSERT INTO receipts VALUES (?, ?, ?, ?, ?)",
                    (self._id, receipt.key, entry.step, receipt.digest, json.dumps(receipt.result)),
                )
                database.execute(
                    "DELETE FROM receipts WHERE pipeline = ? AND step <= ?",
                    (self._id, entry.step - REMEMBERED_KEYS),
                )

    def replace_snapshot(self, write: Callable[[Path], None]) -> None:
        """The one transaction that names the new folder also empties the journal."""
        old, new = self.snapshot(), self._snapshots / uuid.uuid4().hex
        try:
            _make_durable_folder(new)
            write(new)
            with self._database.transaction() as database:
                database.execute(
                    "UPDATE pipelines SET snapshot = ?, has_learned = ? WHERE id = ?",
                    (new.name, old is not None, self._id),
                )
                database.execute("DELETE FROM journal WHERE pipeline = ?", [self._id])
        except Exception:
            shutil.rmtree(new, ignore_errors=True)
            raise
        if old is not None:
            shutil.rmtree(old, ignore_errors=True)

    def close(self) -> None:
        """Deletes nothing, unlike a temporary history: the next server starts from these files."""


def _encode_batch(batch: dict[str, Any]) -> tuple[str, bytes]:
    """Its lists as JSON, and its tensors as safetensors."""
    lists = {name: value for name, value in batch.items() if isinstance(value, list)}
    tensors = {name: value for name, value in batch.items() if name not in lists}
    for name in [name for name, value in tensors.items() if value.is_nested]:
        tensors[name], tensors[name + _OFFSETS] = ragged.parts_of(tensors[name])
    return json.dumps(lists, default=bytes_as_json), pack_tensors(tensors)


def _decode_batch(texts: str, tensors: bytes) -> dict[str, Any]:
    batch: dict[str, Any] = {  # only a whole row is a file; a conversation may hold any object
        name: [bytes_from_json(row) if isinstance(row, dict) else row for row in rows]
        for name, rows in json.loads(texts).items()
    }
    batch |= unpack_tensors(tensors)
    for key in [key for key in batch if key.endswith(_OFFSETS)]:
        name = key.removesuffix(_OFFSETS)
        batch[name] = ragged.jagged(batch[name], batch.pop(key))
    return batch


def _checksum(texts: str, tensors: bytes) -> int:
    return zlib.crc32(tensors, zlib.crc32(texts.encode()))


def _make_durable_folder(folder: Path) -> None:
    with explaining_os_errors(f"make {folder}"):
        folder.mkdir()
        flush_folder(folder.parent)
