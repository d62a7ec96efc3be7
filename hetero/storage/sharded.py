"""Tables whose rows lie in shards, under their own names and in their whole shapes.

A worker knows a shard's weight as `bags/1.weight`, and its state as `bags/1.weight/sum`. Every file
and every user knows them as parts of `bags.weight` and `bags.weight/sum`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from hetero.errors import OtherModelError
from hetero.scheduler.shards import rows_of_shard, whole_name
from hetero.spec import PipelineSpec
from hetero.storage.row_changes import ROWS, Block
from hetero.storage.state_dicts import Piece, TensorInfo
from hetero.storage.weight_checks import joined_checksum


class ShardLayout:
    """A tensor with no dimensions, such as a count of steps, is the same in every shard."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._shards = {
            table.name: {
                f"{table.name}/{index}": rows_of_shard(
                    table.args["num_embeddings"], table.shards, index
                )
                for index in range(table.shards)
            }
            for table in spec.modules
            if table.shards > 1
        }

    def whole_name(self, name: str) -> str:
        module, dot, rest = name.partition(".")
        return whole_name(module) + dot + rest

    def parts(self, name: str) -> dict[str, range]:
        """Of a tensor by its whole name: each shard's name for it, and its rows there."""
        module, dot, rest = name.partition(".")
        return {shard + dot + rest: rows for shard, rows in self._shards.get(module, {}).items()}

    def whole_infos(self, infos: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        whole = {}
        for name, (dtype, shape) in infos.items():
            parts = self.parts(name := self.whole_name(name))
            rows = sum(map(len, parts.values()))
            whole[name] = dtype, (rows, *shape[1:]) if parts and shape else shape
        return whole

    def shard_infos(self, infos: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        divided: dict[str, TensorInfo] = {}
        for name, (dtype, shape) in infos.items():
            parts = self.parts(name).items()
            own = {part: (dtype, (len(rows), *shape[1:]) if shape else ()) for part, rows in parts}
            divided |= own or {name: (dtype, shape)}
        return divided

    def check_divides(self, state: Mapping[str, TensorInfo]) -> None:
        """Only a frozen table can have shards and an optimizer whose state is not by rows."""
        for name, (_, shape) in state.items():
            rows = sum(map(len, self.parts(name).values()))
            if rows and shape and (shape[0] != rows or ":" in name.rpartition("/")[2]):
                raise OtherModelError(
                    f"the saved optimizer state '{name}' cannot be divided among shards; remove "
                    "the table's `shards`, or begin anew from the saved weights"
                )

    def whole_block(self, block: Block) -> Block:
        name = next(name for name in block if name != ROWS)
        start = self.parts(self.whole_name(name)).get(name, range(0)).start
        return {self.whole_name(key): values for key, values in block.items()} | {
            ROWS: block[ROWS] + start
        }

    def shard_blocks(self, block: Block) -> Iterator[Block]:
        names = [name for name in block if name != ROWS]
        if not self.parts(names[0]):
            yield block
        for shards in zip(*[self.parts(name).items() for name in names], strict=True):
            rows = shards[0][1]
            is_own = (block[ROWS] >= rows.start) & (block[ROWS] < rows.stop)
            own = {part: block[name][is_own] for name, (part, _) in zip(names, shards, strict=True)}
            if is_own.any():
                yield own | {ROWS: block[ROWS][is_own] - rows.start}

    def whole_checksums(
        self, checksums: Mapping[str, int], infos: Mapping[str, TensorInfo]
    ) -> dict[str, int]:
        """As `checksums_of` gives them for the undivided tensors, which `infos` describe."""
        whole = {}
        for name in dict.fromkeys(map(self.whole_name, checksums)):
            whole[name] = checksums.get(name, 0)
            for part, rows in self.parts(name).items():
                dtype, shape = infos[name]
                size = len(rows) * prod(shape[1:]) * dtype.itemsize
                whole[name] = joined_checksum(whole[name], checksums.get(part, 0), size)
        return whole

    def whole_gradients(self, gradients: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
        whole: dict[str, Tensor | None] = {}
        for name in dict.fromkeys(map(self.whole_name, gradients)):
            parts = [gradients[part] for part in self.parts(name)]
            present = [part for part in parts if part is not None]
            whole[name] = torch.cat(present) if present else gradients.get(name)
        return whole


class WholeStateDict:
    """Workers' tensors by their whole names. Writes to a shard that `parts` lacks are dropped."""

    def __init__(self, parts: Any, layout: ShardLayout) -> None:
        self._parts = parts
        self._layout = layout
        self._infos = layout.whole_infos(parts.describe())

    def describe(self) -> dict[str, TensorInfo]:
        return self._infos

    def read(self, pieces: list[Piece]) -> list[Tensor]:
        wanted = [
            (place, part)
            for place, piece in enumerate(pieces)
            for part, _ in self._cut(piece)[: None if self._infos[piece[0]][1] else 1]
        ]
        found = defaultdict(list)
        contents = self._parts.read([part for _, part in wanted])
        for (place, _), elements in zip(wanted, contents, strict=True):
            found[place].append(elements)
        return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in found.values()]

    def write(self, pieces: list[Piece], contents: list[Tensor]) -> None:
        held = self._parts.describe()
        writes = {
            part: elements[skipped : skipped + part[2] - part[1]]
            for piece, elements in zip(pieces, contents, strict=True)
            for part, skipped in self._cut(piece)
            if part[0] in held
        }
        self._parts.write(list(writes), list(writes.values()))

    def _cut(self, piece: Piece) -> list[tuple[Piece, int]]:
        """The shards' pieces of it, each with the number of its elements before that."""
        name, start, stop = piece
        parts, shape = self._layout.parts(name), self._infos[name][1]
        if not (parts and shape):
            return [((part, start, stop), 0) for part in parts or [name]]
        cut, width = [], prod(shape[1:])
        for part, rows in parts.items():
            first = rows.start * width
            begin, end = max(start, first), min(stop, rows.stop * width)
            if begin < end:
                cut.append(((part, begin - first, end - first), begin - start))
        return cut
