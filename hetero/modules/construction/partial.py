"""Builds a module with only some of its weights in memory, and those as a whole build gives them.

The constructor runs as it is, but each unwanted `Parameter` is made *hollow*: memory that is mapped
and never touched. Writes to it are left out, and their random numbers are drawn and dropped. A
constructor names its weights only at its end, so a first pass, with all of them hollow, finds out
which are wanted.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from hetero.compat import DispatchMode, schema_of, storage_id, tree_leaves, tree_map_only
from hetero.modules.construction.generators import DRAWN_AT_ONCE, generator_lock
from hetero.modules.construction.untouched import RawReads, needs_no_values, untouched

aten = torch.ops.aten

_LEAST_HOLLOW_BYTES = 4096
_DRAW_EACH_ELEMENT = (aten.normal_.default, aten.uniform_.default)
_OVERWRITE = (*_DRAW_EACH_ELEMENT, aten.fill_.Scalar, aten.zero_.default)
_COPY = (aten.clone.default, aten._to_copy.default)


def build_partly(
    build: Callable[[], nn.Module], wanted: Callable[[nn.Module], Iterable[Tensor]]
) -> nn.Module:
    """`build` must do the same each time. All but the `wanted` tensors may have any values."""
    real: set[int] = set()
    for attempt in count():
        hollowing = _Hollowing(real, draws=attempt > 0)
        try:
            with hollowing.in_force():
                built = build()
        except Exception:
            if not hollowing.missed:  # else it may have stumbled over the values that it lacked
                raise
        else:
            for tensor in wanted(built):
                hollowing.miss(tensor)
            if attempt and not hollowing.missed:
                break
            del built
        real |= hollowing.missed
        gc.collect()
    return built


def build_hollow(build: Callable[[], nn.Module]) -> nn.Module:
    """For its structure alone. Unlike the meta device, this lets a constructor compute."""
    with _Hollowing(set(), draws=False).in_force():
        return build()


class _Write(NamedTuple):
    operator: Any
    view: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: Tensor | None

    def repeat_on(self, memory: torch.UntypedStorage) -> None:
        kwargs = self.kwargs
        if self.random_state is not None:
            kwargs = kwargs | {"generator": torch.Generator().set_state(self.random_state)}
        self.operator(_same_view(self.view, memory), *self.args, **kwargs)


@dataclass
class _Hollow:
    """`writes` give its values again, should the constructor read them. None if nothing can."""

    memory: torch.UntypedStorage
    parameters: set[int]  # by their order of creation: those that it is, or is a copy of
    writes: list[_Write] | None = None


class _Hollowing(DispatchMode):
    """`missed` are the parameters whose values were needed after all."""

    def __init__(self, real: set[int], draws: bool) -> None:
        super().__init__()
        self.missed: set[int] = set()
        self._real = real
        self._draws = draws
        self._numbers = count()
        self._hollows: dict[int, _Hollow] = {}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """torch's own hooks see neither a parameter's creation nor its deep copy."""
        create, thread = nn.Parameter.__new__, threading.get_ident()

        def new(kind: Any, data: Any = None, requires_grad: bool = True) -> nn.Parameter:
            is_ours = threading.get_ident() == thread
            return create(kind, self._data_for(data) if is_ours else data, requires_grad)

        with (
            generator_lock,
            patch.object(nn.Parameter, "__new__", new),
            patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or it reads all weights ahead
            RawReads(self.miss),
            self,
        ):
            yield

    def miss(self, tensor: Tensor) -> None:
        if hollow := self._hollow_of(tensor):
            self.missed |= hollow.parameters

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        hollows = [*filter(None, map(self._hollow_of, tree_leaves((args, kwargs))))]
        if not hollows or needs_no_values(func):
            return func(*args, **kwargs)
        if first := self._hollow_of(args[0]):
            if func in _COPY and torch.device(kwargs.get("device") or "cpu").type == "cpu":
                return self._new_hollow(args[0], kwargs.get("dtype"), set(first.parameters))
            if schema.arguments[0].is_write:
                self._leave_out(first, func, args[0], args[1:], kwargs)
                return args[0]
        args, kwargs = tree_map_only(Tensor, self._values_of, (args, kwargs))
        for hollow in hollows if schema.is_mutable else ():
            hollow.writes = None
        return func(*args, **kwargs)

    def _data_for(self, data: Any) -> Any:
        is_plain = type(data) in (Tensor, nn.Parameter) and data.layout is torch.strided
        if not (is_plain and data.is_cpu and data.nbytes >= _LEAST_HOLLOW_BYTES):
            return data
        if (number := next(self._numbers)) in self._real:
            return data
        if hollow := self._hollow_of(data):
            hollow.parameters.add(number)
            return data
        return self._new_hollow(data, None, {number})

    def _new_hollow(self, like: Tensor, dtype: torch.dtype | None, parameters: set[int]) -> Tensor:
        tensor = untouched(torch.empty_like(like, dtype=dtype, device="meta"))
        vars(tensor.untyped_storage())["is_hollow"] = True  # for what can do without its values
        self._hollows[storage_id(tensor)] = _Hollow(tensor.untyped_storage(), parameters)
        return tensor

    def _hollow_of(self, value: Any) -> _Hollow | None:
        if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
            return self._hollows.get(storage_id(value))
        return None

    def _leave_out(
        self, hollow: _Hollow, operator: Any, view: Tensor, args: Any, kwargs: dict[str, Any]
    ) -> None:
        state = None
        if torch.Tag.nondeterministic_seeded in operator.tags:
            state = (kwargs.get("generator") or torch.default_generator).get_state()
            for piece in _pieces_to_draw(operator, view) if self._draws else ():
                operator(piece, *args, **kwargs)
        if operator in _OVERWRITE and view.nbytes == hollow.memory.nbytes():
            hollow.writes = []
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            hollow.writes = None  # to keep them would be to keep the weights
        if hollow.writes is not None:
            hollow.writes.append(_Write(operator, view.detach(), args, kwargs, state))

    def _values_of(self, tensor: Tensor) -> Tensor:
        hollow = self._hollow_of(tensor)
        if hollow is None:
            return tensor
        memory = torch.zeros(hollow.memory.nbytes(), dtype=torch.uint8).untyped_storage()
        if hollow.writes is None:
            self.miss(tensor)
        for write in hollow.writes or ():
            write.repeat_on(memory)
        return _same_view(tensor, memory)


def _pieces_to_draw(operator: Any, view: Tensor) -> Iterator[Tensor]:
    """Drawing into each of these in turn moves the generator as far as drawing into `view`."""
    if operator not in _DRAW_EACH_ELEMENT or not view.is_contiguous():
        yield torch.empty_strided(view.shape, view.stride(), dtype=view.dtype)
        return
    whole = max(view.numel() // DRAWN_AT_ONCE - 1, 0)
    last = torch.empty(view.numel() - whole * DRAWN_AT_ONCE, dtype=view.dtype)
    yield from [last[:DRAWN_AT_ONCE]] * whole
    yield last


def _same_view(view: Tensor, memory: torch.UntypedStorage) -> Tensor:
    return view.new_empty(0).set_(memory, view.storage_offset(), view.shape, view.stride())
