"""An id that a table has no row for: finding it, and saying where it came from."""

import traceback
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from hetero.adapters import ragged
from hetero.spec import ModuleSpec, PipelineSpec

_LOOKUPS = (nn.Embedding.forward.__code__, nn.EmbeddingBag.forward.__code__)


class IdOutOfRange(IndexError):
    def __init__(self, id: int, row: int, count: int, ids: Tensor) -> None:
        self.id, self.row, self.count, self.ids = id, row, count, ids
        super().__init__(self.sentence())

    def sentence(self, place: str = "") -> str:
        return (
            f"id {self.id} is out of range{place}; give one from 0 to {self.count - 1}, as the "
            f"table has {self.count} rows"
        )


def check_ids(ids: Tensor, count: int, offsets: Tensor | None = None) -> None:
    """For a table of `count` rows. `offsets` divide flat ids into a batch's rows."""
    values, offsets = ragged.parts_of(ids) if ids.is_nested else (ids, offsets)
    if not values.numel():
        return
    least, most = torch.stack(values.detach().aminmax()).tolist()
    if least < 0 or most >= count:
        values = torch.atleast_1d(values)
        position = ((values < 0) | (values >= count)).nonzero()[0].tolist()
        row = position[0] if offsets is None else int((offsets <= position[0]).sum()) - 1
        raise IdOutOfRange(int(values[*position]), row, count, ids)


def bad_id_behind(error: Exception) -> IdOutOfRange | None:
    """torch does not say which id it refused, but the table's frame still has them all."""
    if isinstance(error, IdOutOfRange):
        return error
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in _LOOKUPS and _are_ids(ids := frame.f_locals["input"]):
            try:
                check_ids(ids, len(frame.f_locals["self"].weight), frame.f_locals.get("offsets"))
            except IdOutOfRange as found:
                return found
    return None


def limits_on_ids(spec: PipelineSpec, needed: Collection[str]) -> dict[str, int]:
    """For each input that tables read as it is, the rows of the smallest."""
    limits: dict[str, int] = {}
    for table in (module for module in spec.modules if module.is_table and module.name in needed):
        name, count = _ids_of(table), table.args.get("num_embeddings")
        if name in spec.inputs and type(count) is int:
            limits[name] = min(count, limits.get(name, count))
    return limits


def _ids_of(table: ModuleSpec) -> str:
    return next(iter(table.positional_inputs), table.named_inputs.get("input", ""))


def _are_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
