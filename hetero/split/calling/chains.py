"""Containers whose blocks run as one call for each worker, in a loop that only chains them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn

from hetero.errors import ModuleError
from hetero.split.calling.caller import ModuleCaller
from hetero.split.calling.loops import Chain, chain_at
from hetero.split.calling.messages import Given, values_in
from hetero.split.sharing.attributes import PROXY_ATTRIBUTE, Wrapped


def let_loops_chain(model: nn.Module, undo: ExitStack) -> None:
    """For the containers that stay in the caller, since their blocks are on several workers."""
    for module in model.modules():
        if type(module) in CHAINING and any(map(_caller_of, module.children())):
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = CHAINING[type(module)]


def names_of(original: type) -> dict[str, Any]:
    """For a subclass. Libraries save a model's class by name, and key their tables by it."""
    return {"__module__": original.__module__, "__qualname__": original.__qualname__}


def _chaining(original: Any) -> Any:
    def iterate(self: nn.Module) -> Iterator[Any]:
        blocks = original.__iter__(self)
        # With gradients a block computes for long, and a hook on a result between two must work.
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return blocks
        chain = chain_at(frame := sys._getframe(1))
        if chain is None or not chain.is_foreseeable:
            return blocks
        blocks = list(blocks)
        foreseen = chain.foresee(frame, len(blocks)) if chain.lookups else [None] * len(blocks)
        return iter(blocks) if foreseen is None else _stand_ins(chain, blocks, foreseen)

    def pickle_as_original(self: nn.Module, protocol: int) -> Any:
        return object.__new__, (original,), self.__getstate__()

    members = {"__iter__": iterate, "__reduce_ex__": pickle_as_original}
    return type(original.__name__, (original,), names_of(original) | members)


def _stand_ins(
    chain: Chain, blocks: Sequence[nn.Module], foreseen: Sequence[Any]
) -> Iterator[Callable[..., Any]]:
    for caller, places in groupby(range(len(blocks)), lambda place: _caller_of(blocks[place])):
        own = list(places)
        run = _Run(chain, caller, [blocks[at] for at in own], [foreseen[at] for at in own])
        yield from (partial(run.call, place) for place in range(len(own)))
    chain.is_tried = True


class _Run:
    """Consecutive blocks on one worker. The first one's stand-in computes them all, if it may."""

    def __init__(
        self,
        chain: Chain,
        caller: ModuleCaller | None,
        blocks: list[nn.Module],
        foreseen: list[Any],
    ) -> None:
        self._chain = chain
        self._caller = caller
        self._blocks = blocks
        self._foreseen = foreseen
        self._is_computed = False

    def call(self, place: int, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        chain, given = self._chain, (args, tuple(kwargs.items()))
        if chain.lookups and not _are_same(given, self._foreseen[place]):
            chain.is_foreseeable = False
            if self._is_computed:
                raise ModuleError(
                    "a block changed what its loop looks up for another, after the blocks had "
                    "begun to run as one call; repeat the batch, and they will run one by one"
                )
        if self._is_computed:
            return value
        may_chain = chain.is_foreseeable and (chain.is_tried or not chain.lookups)
        if place == 0 and may_chain and len(self._blocks) > 1 and self._caller is not None:
            paths = (vars(block)[PROXY_ATTRIBUTE].callee.paths[0] for block in self._blocks)
            callee = self._caller.inventory.callee(tuple(paths))
            if not self._caller.must_run_here(callee, with_own_hooks=True):
                later = [foreseen or given for foreseen in self._foreseen[1:]]
                with suppress(Wrapped):
                    result = self._caller.call(callee, (((value, *args), given[1]), *later))
                    self._is_computed = True
                    return result
        return self._blocks[place](value, *args, **kwargs)


def _caller_of(block: nn.Module) -> ModuleCaller | None:
    """None unless the block has moved, and calling it does the same on its worker as here."""
    own = getattr(block, "__dict__", {})
    if PROXY_ATTRIBUTE not in own or "forward" in own or own.get("_compiled_call_impl"):
        return None
    caller = own[PROXY_ATTRIBUTE].caller
    return caller if caller.dtype is None else None


def _are_same(one: Given, other: Given) -> bool:
    these, those = values_in([one]), values_in([other])
    return len(these) == len(those) and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
        for a, b in zip(these, those, strict=True)
    )


CHAINING: dict[type, Any] = {kind: _chaining(kind) for kind in (nn.ModuleList, nn.Sequential)}
