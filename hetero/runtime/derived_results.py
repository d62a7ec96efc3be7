"""Results of which a worker computed one from another, as logits are from a hidden state.

The gradient between the two arises on that worker, so whoever asks for it here is refused.
"""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hetero import compat
from hetero.errors import ModuleError


def separated(results: list[Tensor], sources: Mapping[int, list[int]], label: str) -> list[Tensor]:
    """Each result with an autograd node of its own, so that only its own gradient calls its hooks.

    `sources` has, by a result's place, the places of all those that it was computed from.
    """
    results = list(results)
    observers = {place: _Observers() for place in sources}
    anchor = torch.empty(0, device="cpu", requires_grad=True) if sources else None
    for place in sorted(sources, key=lambda place: len(sources[place])):
        earlier = [results[other] for other in sources[place]]
        watched = [observers[other] for other in sources[place]]
        own = observers[place]
        results[place] = _Result.apply(label, own, watched, anchor, results[place], *earlier)
        own.watch(results[place])
    return results


class _Observers:
    """Those who wait for a result's gradient. A hook outlives the tensor that it was put on."""

    lacks_a_part = False  # in the pass that is under way

    def watch(self, result: Tensor) -> None:
        result.register_hook(print).remove()  # which makes the table of hooks
        self._hooks = compat.hooks_of(result)
        self._result = weakref.ref(result)
        self.zeros = partial(torch.zeros, result.shape, dtype=result.dtype, device=result.device)

    def exist(self) -> bool:
        result = self._result()
        return bool(self._hooks) or (result is not None and result.retains_grad)


class _Result(torch.autograd.Function):
    """torch does not tell which gradients `autograd.grad` is after. But it keeps those to the end
    of the pass, so a gradient that nothing else refers to, and that is then still alive, is one.
    """

    @staticmethod
    def forward(
        ctx: Any, label: str, own: _Observers, watched: list[_Observers], *tensors: Tensor
    ) -> Tensor:
        ctx.label, ctx.own, ctx.watched = label, own, watched
        ctx.set_materialize_grads(False)
        return tensors[1].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        to_earlier = [None] * len(ctx.watched)
        if gradient is not None and ctx.watched:
            is_whole, goes_on = (compat.will_execute(node) for node, _ in ctx.next_functions[:2])
            # If the pass ends before the call itself, it is after one of the earlier results.
            if not goes_on or any(observers.exist() for observers in ctx.watched):
                raise _out_of_reach(ctx.label)
            if not is_whole:  # zeros give each of those a gradient in memory of its own
                to_earlier = [observers.zeros() for observers in ctx.watched]
                for observers in ctx.watched:
                    observers.lacks_a_part = True
        if gradient is not None and ctx.own.lacks_a_part:
            ctx.own.lacks_a_part = False
            check = partial(_refuse_if_kept, StorageWeakRef(gradient.untyped_storage()), ctx.label)
            compat.after_backward(check)
            gradient = gradient.clone()
        return None, None, None, None, gradient, *to_earlier


def _refuse_if_kept(gradient: StorageWeakRef, label: str) -> None:
    if not gradient.expired():
        raise _out_of_reach(label)


def _out_of_reach(label: str) -> ModuleError:
    return ModuleError(
        f"{label} computed one of its results from another, whose gradient thus arises on a "
        "worker, out of reach of hooks, retain_grad() and autograd.grad; compute the second result "
        "in a call of its own, or call retain_grad() inside the forward"
    )
