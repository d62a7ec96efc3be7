"""The data of `hetero train` and `hetero evaluate`: checked once, then held or read again."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from hetero.adapters import ragged
from hetero.data import TableOptions, read_data
from hetero.data.batches import Batch, count_rows, has_rows, size_in_bytes, take_rows
from hetero.data.reading.dataset import Dataset
from hetero.data.reading.pieces import Limits, Piece, Reading
from hetero.data.reading.read_ahead import read_ahead
from hetero.data.reading.whole import joined
from hetero.data.stores import Location
from hetero.errors import InputError, ModuleError, SpecError
from hetero.modules import build, resolve
from hetero.modules.hf.wiring import fit_to_spec
from hetero.modules.ids import IdOutOfRange, check_ids, limits_on_ids
from hetero.spec import PipelineSpec
from hetero.storage.tensor_file import bytes_of

_PIECE = Limits(1 << 15, 4 << 20)
_BYTES_FOR_AN_OBJECT = 64  # what Python takes for a text or a list, besides its contents


class TrainingData:
    """`whole` is all of it if that takes no more than `most_bytes` of memory, and else None."""

    def __init__(
        self,
        spec: PipelineSpec,
        references: Iterable[str],
        path: Location,
        table: TableOptions,
        most_bytes: float,
        is_checked: bool = False,
    ) -> None:
        """`is_checked` spares conversations a pass through their tokenizer."""
        needed = spec.needed(references)
        self._path = path
        self._inputs = {name: spec.inputs[name] for name in spec.inputs if name in needed}
        self._limits = limits_on_ids(spec, needed)
        self._dataset = Dataset(path, Reading(self._inputs, (), table, _PIECE))
        self._chats = [] if is_checked else list(_chats_among(spec, needed))
        self.rows = self.bytes = 0
        self.whole: Batch | None = None
        if {(declared.shape or [-1])[0] for declared in self._inputs.values()} == {-1}:
            self.digest = self._survey(most_bytes)
            self._chats.clear()
        else:  # its number of rows is declared, so no part of it would fit
            self.whole = read_data(path, spec, needed, table)
            self.rows, self.digest = count_rows(self.whole), _Digest([self.whole]).hex()

    def runs_of(self, size: int) -> Iterator[Batch]:
        """So many rows at a time, in order."""
        return regrouped([self.whole] if self.whole else self._parts(), size, self._path)

    def _survey(self, most_bytes: float) -> str:
        digest, parts = _Digest([]), []
        for part in self._parts():
            self.rows += count_rows(part)
            self.bytes += size_in_bytes(part) + _BYTES_FOR_AN_OBJECT * _count_objects(part)
            digest.add(part)
            parts.append(part)
            if self.bytes > most_bytes:
                parts.clear()
        if not self.rows:
            raise InputError(f"{self._path}: there are no rows; add the data")
        self.whole = joined(parts, self._path) if parts else None
        return digest.hex()

    def _parts(self) -> Iterator[Batch]:
        for piece in read_ahead(self._dataset.pieces()):
            for start, part in piece.in_parts():
                self._check_ids(part, piece, start)
                self._check_conversations(part, piece, start)
                yield part

    def _check_conversations(self, part: Batch, piece: Piece, start: int) -> None:
        for name, chat in self._chats:
            for row, conversation in enumerate(part[name], start):
                try:
                    chat([conversation])
                except ModuleError as error:
                    raise InputError(f"{piece.place(row)}: {error}", f"inputs.{name}") from None

    def _check_ids(self, part: Batch, piece: Piece, start: int) -> None:
        """Once the rows are shuffled, the table could not say where in the file one came from."""
        for name, limit in self._limits.items():
            ids = part[name]
            if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64):
                try:
                    check_ids(ids, limit)
                except IdOutOfRange as bad:
                    sentence = bad.sentence(f" in input '{name}'")
                    raise InputError(
                        f"{piece.place(start + bad.row)}: {sentence}", f"inputs.{name}"
                    ) from None


def _chats_among(spec: PipelineSpec, needed: Collection[str]) -> Iterator[tuple[str, nn.Module]]:
    """Each hf.Chat that reads an input, after that one's name, and in train mode."""
    for module in spec.modules:
        name = "".join(module.references)
        is_read = name in spec.inputs and spec.inputs[name].dtype == "messages"
        if module.type == "hf.Chat" and module.name in needed and is_read:
            try:
                chat = build(module, resolve(module), seed=spec.seed, dtype=spec.dtype)
            except SpecError:  # only its worker's node may have its files, so that will judge
                continue
            yield name, fit_to_spec(chat, module, spec).train()


def regrouped(parts: Iterable[Batch], size: int, place: object) -> Iterator[Batch]:
    """The same rows, `size` at a time. `place` is where they come from, for an error."""
    waiting: list[Batch] = []
    count = 0
    for part in parts:
        start, rows = 0, count_rows(part)
        while start < rows:
            stop = min(rows, start + size - count)
            waiting.append(part if stop - start == rows else take_rows(part, slice(start, stop)))
            count, start = count + stop - start, stop
            if count == size:
                run, waiting, count = joined(waiting, place), [], 0
                yield run
                del run
    if waiting:
        yield joined(waiting, place)


class _Digest:
    """Of the values, however they were divided into files and pieces."""

    def __init__(self, parts: Iterable[Batch]) -> None:
        self._streams: defaultdict[str, Any] = defaultdict(hashlib.sha256)
        for part in parts:
            self.add(part)

    def add(self, part: Batch) -> None:
        for name, value in part.items():
            if ragged.is_jagged(value):
                value, offsets = ragged.parts_of(value)
                self._streams[f"{name}.lengths"].update(bytes_of(offsets.diff()))
            if isinstance(value, list):
                self._streams[name].update(msgspec.json.encode(value)[1:-1] + b",")
            elif has_rows(value) or name not in self._streams:
                self._streams[name].update(bytes_of(value))

    def hex(self) -> str:
        digests = [self._streams[name].digest() for name in sorted(self._streams)]
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _count_objects(part: Batch) -> int:
    lists = [value for value in part.values() if isinstance(value, list)]
    nested = [rows for rows in lists if isinstance(rows[0], list)]
    return sum(map(len, lists)) + sum(sum(map(len, rows)) for rows in nested)
