"""The parts of a table whose rows are divided among workers, as `scheduler/shards.py` draws them.

Only distinct rows cross, and one worker pools them by torch's own kernel. So neither a result nor
a gradient depends on the number of shards.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hetero.adapters import ragged
from hetero.modules.construction.generators import DRAWN_AT_ONCE, seeded
from hetero.modules.ids import check_ids
from hetero.modules.sparse import coalesced
from hetero.scheduler.shards import TablePart, rows_of_shard, whole_name


def build_part(part: TablePart, *, seed: int, dtype: str) -> nn.Module:
    with torch.device("meta"):
        weight = torch.empty(part.args["num_embeddings"], part.args["embedding_dim"])
        table = getattr(nn, part.type)(**part.args | {"_weight": weight})
    if part.role == "route":
        return Route(table, part.shards)
    if part.role == "join":
        return Join(table)
    rows = rows_of_shard(table.num_embeddings, part.shards, part.index)
    with seeded(seed, whole_name(part.name)):
        weight = _initial_rows(table, rows, getattr(torch, part.dtype or dtype))
    padding = table.padding_idx - rows.start if _holds_padding(table, rows) else None
    if padding is not None:
        weight[padding] = 0
    is_frozen = part.frozen or part.args.get("_freeze", False)
    return nn.Embedding.from_pretrained(
        weight, is_frozen, padding, table.max_norm, table.norm_type, sparse=table.sparse
    ).eval()


def _holds_padding(table: nn.Embedding, rows: range) -> bool:
    return table.padding_idx is not None and table.padding_idx in rows


def _initial_rows(table: nn.Embedding, rows: range, dtype: torch.dtype) -> Tensor:
    """What the whole table would have there. The generator cannot skip, so it draws the earlier."""
    width, total = table.embedding_dim, table.weight.numel()
    first, end = rows.start * width, rows.stop * width
    own, start = torch.empty(end - first, dtype=dtype), 0
    while start < end:
        stop = total if total - start < 2 * DRAWN_AT_ONCE else start + DRAWN_AT_ONCE
        drawn = torch.empty(stop - start).normal_()
        if stop > first:
            wanted = drawn[max(first - start, 0) : end - start]
            own[max(start - first, 0) :][: len(wanted)] = wanted
        start = stop
    return own.view(len(rows), width)


class Route(nn.Module):
    """Gives each shard its distinct ids, and each id's place among all of those."""

    def __init__(self, table: nn.Embedding, shards: int) -> None:
        super().__init__()
        self._count, self._padding = table.num_embeddings, table.padding_idx
        self._starts = [rows_of_shard(self._count, shards, index).start for index in range(shards)]

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Any = None
    ) -> dict[str, Any]:
        if input.dtype not in (torch.int32, torch.int64):
            raise TypeError("its ids must be int32 or int64")
        check_ids(input, self._count, offsets)
        ids, row_offsets = ragged.parts_of(input) if input.is_nested else (input, None)
        distinct, places = ids.unique(return_inverse=True)
        places = places.to(ids.dtype)
        ends = torch.searchsorted(distinct, torch.tensor(self._starts[1:]))
        shares = zip(distinct.tensor_split(ends), self._starts, strict=True)
        padding = [] if self._padding is None else (distinct == self._padding).nonzero().tolist()
        return {
            **{str(index): share - start for index, (share, start) in enumerate(shares)},
            "places": places if row_offsets is None else ragged.jagged(places, row_offsets),
            "padding": padding[0][0] if padding else None,
        }


class Join(nn.Module):
    """Looks the places up in the shards' rows, which make a small table of their own."""

    def __init__(self, table: nn.Embedding | nn.EmbeddingBag) -> None:
        super().__init__()
        self._options: dict[str, Any] = {
            name: getattr(table, name)
            for name in ("sparse", "scale_grad_by_freq", "mode", "include_last_offset")
            if hasattr(table, name)
        }
        is_bag = isinstance(table, nn.EmbeddingBag)
        self._look_up: Any = functional.embedding_bag if is_bag else functional.embedding

    def forward(self, input: Tensor, padding: int | None, **given: Tensor) -> Tensor:
        rows = torch.cat([given.pop(key) for key in list(given) if key.startswith("rows_")])
        if self._options["sparse"] and rows.requires_grad:
            rows = _DenseGradient.apply(rows)
        return self._look_up(input, rows, padding_idx=padding, **given, **self._options)


class _DenseGradient(torch.autograd.Function):
    """Sums repeated ids as the update of an undivided table does."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return coalesced(gradient).to_dense() if gradient.is_sparse else gradient
