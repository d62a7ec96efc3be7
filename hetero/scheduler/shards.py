"""Rewrites a table with `shards` into the ordinary modules that compute it.

    bags/ids  ──▶  bags/0, bags/1, …  ──▶  bags
    the distinct ids    each looks up       puts the rows in order,
    for each shard      its own rows        and pools them

Shard 0 lies on the table's own worker, say `cpu`, and the others on `cpu/1` and so on. No name in a
spec can hold a slash, so none of these can clash.
"""

from typing import Any, Literal

from hetero.spec import ModuleSpec, PipelineSpec

_TABLE_PARAMETERS = ("input", "offsets", "per_sample_weights")


class TablePart(ModuleSpec):
    """It has the whole table's `type`, `args` and `shards`."""

    role: Literal["route", "shard", "join"]
    index: int = 0


def whole_name(name: str) -> str:
    """The module or the worker, as the spec names it."""
    return name.partition("/")[0]


def rows_of_shard(rows: int, shards: int, index: int) -> range:
    return range(rows * index // shards, rows * (index + 1) // shards)


def with_shards_as_modules(spec: PipelineSpec) -> PipelineSpec:
    """What the scheduler places and the workers run."""
    if all(module.shards == 1 or isinstance(module, TablePart) for module in spec.modules):
        return spec
    modules = [part for module in spec.modules for part in _parts_of(module)]
    return spec.model_copy(update={"modules": modules})


def _parts_of(table: ModuleSpec) -> list[ModuleSpec]:
    if table.shards == 1:
        return [table]

    def part(**fields: Any) -> TablePart:
        return TablePart.model_construct(**dict(table) | fields)

    route = f"{table.name}/ids"
    named = table.named_inputs or dict(zip(_TABLE_PARAMETERS, table.references, strict=False))
    shards = [
        part(
            role="shard",
            index=index,
            name=f"{table.name}/{index}",
            inputs=[f"{route}.{index}"],
            worker=f"{table.worker}/{index}" if index else table.worker,
            cast_out=False,
        )
        for index in range(table.shards)
    ]
    joined = named | {"input": f"{route}.places", "padding": f"{route}.padding"}
    joined |= {f"rows_{shard.index}": shard.name for shard in shards}
    return [part(role="route", name=route, dtype=None), *shards, part(role="join", inputs=joined)]
