"""Keeps what torch's own kernels promise about ids and classes, in a graph to be compiled.

Generated code takes a negative id from the table's end, and one too large can end the process.
It also adds up a table's gradient in an order that varies, so a replay would give other bits.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from hetero.modules.ids import check_ids
from hetero.worker.gpu_modules import check_offsets, check_range

_aten = torch.ops.aten
INDEXING = (
    *(_aten.index, _aten.index_select, _aten.gather, _aten.take),
    *(_aten.index_put, _aten.index_add, _aten.index_copy, _aten.index_fill, _aten.index_reduce),
    *(_aten.scatter, _aten.scatter_add, _aten.scatter_reduce, _aten.put),
)
"""On a CPU these keep torch's own kernels, for the same reasons."""

_TABLES = (functional.embedding, functional.embedding_bag)
_LEAST_CLASS = {
    functional.cross_entropy: 0,
    functional.nll_loss: 0,
    functional.multi_margin_loss: 0,
    functional.multilabel_margin_loss: -1,
}
_WAITS = (torch.Tag.cudagraph_unsafe,)  # for the device, which a CUDA graph cannot
_ops = torch.ops.hetero


@torch.library.custom_op("hetero::checked_ids", mutates_args=(), tags=_WAITS)
def _checked_ids(ids: Tensor, count: int, offsets: Tensor | None) -> Tensor:
    check_ids(ids, count, offsets)
    check_offsets(offsets, ids.numel())
    return ids.clone()


@torch.library.custom_op("hetero::checked_classes", mutates_args=(), tags=_WAITS)
def _checked_classes(target: Tensor, count: int, least: int, ignored: int) -> Tensor:
    check_range("class", torch.where(target.long() == ignored, 0, target), least, count - 1)
    return target.clone()


@torch.library.custom_op("hetero::rows", mutates_args=())
def _rows(table: Tensor, ids: Tensor, padding: int, scales: bool) -> Tensor:
    return functional.embedding(ids, table)


@torch.library.custom_op("hetero::rows_backward", mutates_args=())
def _rows_backward(gradient: Tensor, ids: Tensor, count: int, padding: int, scales: bool) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(gradient, ids, count, padding, scales)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, ids, *options = inputs
    ctx.save_for_backward(ids)
    ctx.options = table.shape[0], *options


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _rows_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None


_checked_ids.register_fake(lambda ids, *_: torch.empty_like(ids))
_checked_classes.register_fake(lambda target, *_: torch.empty_like(target))
_rows.register_fake(lambda table, ids, *_: table.new_empty((*ids.shape, table.shape[1])))
_rows_backward.register_fake(lambda of, ids, count, *_: of.new_empty((count, of.shape[-1])))
_rows.register_autograd(_differentiate, setup_context=_remember)


def guard_lookups(root: fx.GraphModule) -> None:
    for module in root.modules():
        if isinstance(module, fx.GraphModule):
            for node in list(module.graph.nodes):
                if node.target in _TABLES or node.target in _LEAST_CLASS:
                    with module.graph.inserting_before(node):
                        _guard(node)
            module.recompile()


def _guard(node: Any) -> None:
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    given, graph = call.arguments, node.graph
    name = "input" if node.target in _TABLES else "target"
    if _example(given[name]).is_floating_point() or _example(given[name]).is_nested:
        return
    if node.target in _TABLES:
        count = graph.call_method("size", (given["weight"], 0))
        check, rest = _ops.checked_ids.default, [given.get("offsets")]
    else:
        axis = min(1, _example(given["input"]).dim() - 1)
        count = graph.call_method("size", (given["input"], axis))
        check = _ops.checked_classes.default
        rest = [_LEAST_CLASS[node.target], given.get("ignore_index", -100)]
    given[name] = graph.call_function(check, (given[name], count, *rest))
    node.args, node.kwargs = call.args, call.kwargs
    is_plain = given.get("max_norm") is None and not given.get("sparse")
    if node.target is functional.embedding and is_plain and _example(node).requires_grad:
        table, padding = given["weight"], given.get("padding_idx")
        padding = -1 if padding is None else padding % len(_example(table))
        node.target, node.kwargs = _ops.rows.default, {}
        node.args = table, given[name], padding, given.get("scale_grad_by_freq", False)


def _example(node: fx.Node) -> Tensor:
    return node.meta["example_value"]
