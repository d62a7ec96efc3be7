"""Sums the replicas' gradients, in buckets that set out while the last backward still runs.

A sum's bits depend only on its bucket's layout, and that only on the model. What earlier steps
showed decides when a bucket goes and never what is in it, so a new group repeats an old one's bits.
"""

import contextlib
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from hetero import compat
from hetero.modules.sparse import coalesced
from hetero.worker.replicas.group import Group, Operation, Work
from hetero.worker.state.module_state import named_parts
from hetero.worker.state.weights import Weights

BUCKET_BYTES = 16 << 20

Bucket = tuple[str, ...]
"""The names of weights of one device and type."""


class _Facts(NamedTuple):
    """About one weight's gradient."""

    is_trained: bool
    is_dense: bool
    sparse_dims: int
    has_changed: bool  # since its bucket went


class _Sent(NamedTuple):
    work: Work
    sums: dict[str, Tensor]
    # Each gradient that went into it, with its version then.
    gradients: dict[str, tuple[Tensor | None, int]]


class GradientSum:
    """All members must start the same collectives in the same order.

    So the buckets that go early are those that all know from the group's earlier sums. Then the
    members compare what gradients they have, and sum whatever is left or has changed since it went.
    """

    def __init__(self, group: Group, weights: Weights) -> None:
        self._group = group
        self._weights = weights
        self._early: list[Bucket] = []
        self._dense: set[str] = set()  # the weights that have ever had a dense gradient
        self._late: set[Bucket] = set()  # these have changed after they went, and so wait now
        self._complete: set[str] = set()
        self._sent: dict[Bucket, _Sent] = {}

    @property
    def is_under_way(self) -> bool:
        return bool(self._sent or self._complete)

    @contextlib.contextmanager
    def during_last_backward(self) -> Iterator[None]:
        weights = self._weights.parameters()

        def on_gradient(name: str, _: Tensor) -> None:
            self._complete.add(name)
            while len(self._sent) < len(self._early):
                bucket = self._early[len(self._sent)]
                if self._dense.intersection(bucket) - self._complete:
                    break
                self._send(bucket, weights)

        with contextlib.ExitStack() as hooks:
            for name in (name for name in self._dense if weights[name].requires_grad):
                hook = partial(on_gradient, name)
                hooks.enter_context(weights[name].register_post_accumulate_grad_hook(hook))
            yield

    def finish(self) -> Operation:
        """A weight for which no replica has a gradient keeps None, as in one process."""
        weights = self._weights.parameters()
        for bucket in self._early[len(self._sent) :]:
            self._send(bucket, weights)
        facts = yield from self._compare(weights)
        dense = {name for name in weights if facts[name].is_dense}
        trained = {name: weights[name] for name in weights if facts[name].is_trained}
        buckets = _buckets_of(trained, sparse_tables(self._weights.modules))
        needed = [bucket for bucket in buckets if dense.intersection(bucket)]
        for bucket in needed:
            if any(facts[name].has_changed for name in bucket) and bucket in self._sent:
                self._late.add(bucket)
                yield self._sent.pop(bucket).work
            if bucket not in self._sent:
                self._send(bucket, weights)
        tables = {
            name: self._group.all_reduce(_rows_of(weights[name], facts[name].sparse_dims))
            for name in weights
            if facts[name].sparse_dims and name not in dense
        }
        yield from (sent.work for sent in self._sent.values())
        yield from tables.values()

        sums = {name: work.get_future().wait()[0] for name, work in tables.items()}
        for bucket in needed:
            sums |= {name: self._sent[bucket].sums[name] for name in dense.intersection(bucket)}
        self._dense |= dense
        self._early = [b for b in buckets if self._dense.intersection(b) and b not in self._late]
        self._sent, self._complete = {}, set()
        return partial(_set_gradients, weights, sums)

    def _compare(
        self, weights: Mapping[str, nn.Parameter]
    ) -> Generator[Work, None, dict[str, _Facts]]:
        """Of each fact, the highest on any member."""
        changed = {
            name
            for sent in self._sent.values()
            for name, (gradient, version) in sent.gradients.items()
            if weights[name].grad is not gradient or _version_of(gradient) != version
        }
        own = [_facts_of(weight, name in changed) for name, weight in weights.items()]
        table = torch.tensor(own, dtype=torch.int32)
        yield self._group.all_reduce(table, distributed.ReduceOp.MAX)
        return dict(zip(weights, starmap(_Facts, table.tolist()), strict=True))

    def _send(self, bucket: Bucket, weights: Mapping[str, nn.Parameter]) -> None:
        """A copy, so that the replica's own gradients outlast a collective that fails."""
        sizes = [weights[name].numel() for name in bucket]
        flat = weights[bucket[0]].new_empty(sum(sizes))
        sums, gradients = {}, {}
        with torch.no_grad():
            for name, part in zip(bucket, flat.split(sizes), strict=True):
                gradient, sums[name] = weights[name].grad, part.view(weights[name].shape)
                gradients[name] = gradient, _version_of(gradient)
                if gradient is None:
                    part.zero_()
                else:
                    sums[name].copy_(gradient.to_dense())
        work = self._group.all_reduce(torch.view_as_real(flat) if flat.is_complex() else flat)
        self._sent[bucket] = _Sent(work, sums, gradients)


def sparse_tables(modules: Mapping[str, nn.Module]) -> set[int]:
    """The ids of the weights of the modules that say that their gradients are sparse."""
    tables = (part for _, part in named_parts(modules) if getattr(part, "sparse", False))
    return {id(weight) for table in tables for weight in table.parameters()}


def _buckets_of(weights: Mapping[str, nn.Parameter], alone: set[int]) -> list[Bucket]:
    """From the last weight to the first, as backward goes. Those `alone` share no bucket."""
    filling: dict[object, tuple[list[str], int]] = {}
    buckets: list[list[str]] = []
    for name, weight in reversed(list(weights.items())):
        kind = name if id(weight) in alone else (weight.device, weight.dtype)
        names, size = filling.get(kind, ([], 0))
        own = weight.numel() * weight.itemsize
        if not names or size + own > BUCKET_BYTES:
            names, size = [], 0
            buckets.append(names)
        names.append(name)
        filling[kind] = names, size + own
    return list(map(tuple, buckets))


def _facts_of(weight: nn.Parameter, has_changed: bool) -> _Facts:
    if (gradient := weight.grad) is None:
        return _Facts(weight.requires_grad, False, 0, has_changed)
    return _Facts(True, not gradient.is_sparse, gradient.sparse_dim(), has_changed)


def _version_of(gradient: Tensor | None) -> int:
    return 0 if gradient is None else compat.version_of(gradient)


def _rows_of(table: nn.Parameter, sparse_dims: int) -> Tensor:
    """Its gradient as gloo can sum it: on the CPU, in 32 bits or more, and empty if it has none."""
    wide = torch.promote_types(table.dtype, torch.float32)
    if table.grad is not None:
        return coalesced(table.grad).to("cpu", wide, copy=True)
    indices = torch.empty(sparse_dims, 0, dtype=torch.int64)
    values = torch.empty(0, *table.shape[sparse_dims:], dtype=wide)
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)


def _set_gradients(weights: Mapping[str, nn.Parameter], sums: Mapping[str, Tensor]) -> None:
    for name, total in sums.items():
        weight = weights[name]
        if total.is_sparse or weight.is_contiguous():
            weight.grad = total.to(weight.device, weight.dtype)
        else:  # a fused optimizer takes both to have one layout
            weight.grad = torch.empty_like(weight).copy_(total)
