"""Which rows of a worker's tables have changed, so that a snapshot need hold no others.

A snapshot's rows are read while training goes on. So before a step changes a row that the snapshot
still lacks, that row is set aside as it was.
"""

import contextlib
import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hetero import compat
from hetero.errors import ConflictError
from hetero.storage.row_changes import ROWS, Block
from hetero.storage.state_dicts import ChunkedStateDict, TensorInfo
from hetero.worker.state.weights import Weights, is_elsewhere

_BLOCK_BYTES = 2 << 20
# A row's marks: changed since the last snapshot began, or since the base; and yet to be read.
_RECENT, _SINCE_BASE, _WANTED = np.uint8(1), np.uint8(2), np.uint8(4)


class _Watched(nn.Parameter):
    """A write through `.data` does not count as a new version, so any use of it counts as one.

    Nor does a write through NumPy, so the same goes for the ways by which a user's code gets there.
    """

    is_exposed = False

    def detach(self) -> Tensor:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        self.is_exposed |= not caller.startswith(("hetero.", "torch."))
        return super().detach()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        self.is_exposed = True
        return super().numpy(force=force)

    @property
    def data(self) -> Tensor:
        self.is_exposed = True
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.is_exposed = True
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]


class _Table:
    def __init__(self, weight: Any) -> None:
        weight.__class__, weight.is_exposed = _Watched, False
        self.weight = weight
        self.version = compat.version_of(weight)
        self.marks = np.zeros(len(weight), np.uint8)
        self.recent: list[np.ndarray] = []
        self.wanted = np.empty(0, np.int64)
        self.tensors: Mapping[str, Tensor] = {}  # the weight and its state, while rows are wanted
        self.set_aside: deque[Block] = deque()

    @property
    def is_known(self) -> bool:
        """Whether nothing but `changing` has written to it."""
        return compat.version_of(self.weight) == self.version and not self.weight.is_exposed

    @contextlib.contextmanager
    def changing(self, rows: np.ndarray, is_recent: bool) -> Iterator[None]:
        was_known, marks = self.is_known, self.marks[rows]
        if len(self.wanted) and len(unread := rows[marks & _WANTED != 0]):
            self.set_aside.append(self._block(unread))
        if is_recent and len(new := rows[marks & _RECENT == 0]):
            self.recent.append(new)
        self.marks[rows] = _SINCE_BASE | _RECENT * is_recent
        yield
        if was_known:
            self.version = compat.version_of(self.weight)

    def freeze(self, tensors: Mapping[str, Tensor], since_base: bool) -> None:
        if since_base:
            self.wanted = np.flatnonzero(self.marks)
        else:
            self.wanted = np.concatenate([np.empty(0, np.int64), *self.recent])
        self.marks[self.wanted] = _SINCE_BASE | _WANTED
        self.recent, self.tensors = [], tensors
        self.set_aside.clear()

    def let_go(self) -> None:
        self.wanted, self.tensors = np.empty(0, np.int64), {}
        self.set_aside.clear()

    def next_block(self) -> Block | None:
        if self.set_aside:
            return self.set_aside.popleft()
        if len(self.wanted) and not self.is_known:
            raise ConflictError("a table was written to while its snapshot was being read")
        while len(self.wanted):
            count = _BLOCK_BYTES // sum(tensor[0].nbytes for tensor in self.tensors.values()) + 1
            rows, self.wanted = self.wanted[:count], self.wanted[count:]
            if len(rows := rows[self.marks[rows] & _WANTED != 0]):
                self.marks[rows] &= ~_WANTED
                return self._block(rows)
        self.let_go()
        return None

    def _block(self, numbers: np.ndarray) -> Block:
        rows = torch.from_numpy(numbers)
        values = {k: v.index_select(0, rows.to(v.device)) for k, v in self.tensors.items()}
        return {ROWS: rows, **values}


class ChangedRows:
    """For each `Embedding` or `EmbeddingBag` that is sparse or frozen, wherever it lies."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._tables: dict[str, _Table] = {}
        self._by_weight: dict[int, _Table] = {}

    def reset(self) -> None:
        """The weights as they are now become the base."""
        saved = self._weights.state_dict().tensors
        names_by_memory = Counter(_memory_of(tensor) for tensor in saved.values())
        self._tables = {
            name: _Table(table.weight)
            for name, table in self._sparse_or_frozen()
            if type(table.weight) in (nn.Parameter, _Watched)
            and name in saved
            and _memory_of(saved[name]) == _memory_of(table.weight)
            and names_by_memory[_memory_of(table.weight)] == 1
        }
        self._by_weight = {id(table.weight): table for table in self._tables.values()}

    def count(self) -> int:
        return len(self._tables)

    def changing(self, weight: Tensor, rows: Tensor) -> contextlib.AbstractContextManager[None]:
        """Around an update of these distinct rows, in a table and in its state."""
        table = self._by_weight.get(id(weight))
        if table is None:
            return contextlib.nullcontext()
        return table.changing(rows.numpy(force=True), is_recent=True)

    def freeze(self, state: Mapping[str, Tensor], since_base: bool) -> dict[str, TensorInfo]:
        """Begin a snapshot. Gives the tensors that it covers: tables, and some of their `state`."""
        covered: dict[str, Tensor] = {}
        for name, table in self._tables.items():
            if not table.is_known:
                table.let_go()
            else:
                weight = table.weight.detach()
                own = {k: v for k, v in state.items() if k.startswith(f"{name}/")}
                tensors = {name: weight} | {k: v for k, v in own.items() if v.shape == weight.shape}
                table.freeze(tensors, since_base)
                covered |= tensors
        return ChunkedStateDict(covered).describe()

    def next_blocks(self) -> list[Block]:
        """A few megabytes of the snapshot, or nothing at its end. What was set aside goes first."""
        blocks, size = [], 0
        for table in sorted(self._tables.values(), key=lambda table: not table.set_aside):
            while size < _BLOCK_BYTES and (block := table.next_block()) is not None:
                blocks.append(block)
                size += sum(tensor.nbytes for tensor in block.values())
        return blocks

    def write(self, block: Block, state: Mapping[str, Tensor]) -> None:
        """Put a snapshot's rows back, into a table and into these tensors of its state."""
        rows, targets = block[ROWS], {**self._weights.parameters(), **state}
        with contextlib.ExitStack() as stack:
            for name in block.keys() & targets.keys():  # with no optimizer there is no state
                if name in self._tables:
                    numbers = rows.numpy(force=True)
                    stack.enter_context(self._tables[name].changing(numbers, is_recent=False))
                target = targets[name].detach()
                target.index_copy_(0, rows.to(target.device), block[name].to(target))

    def _sparse_or_frozen(self) -> Iterator[tuple[str, Any]]:
        for prefix, root in self._weights.modules.items():
            for path, module in root.named_modules(prefix=prefix):
                is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
                is_here = is_table and not any(map(is_elsewhere, module.parameters()))
                if is_here and (module.sparse or not module.weight.requires_grad):
                    yield f"{path}.weight", module


def _memory_of(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()
