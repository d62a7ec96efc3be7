"""Running modules so that nothing of it stays: no weight, statistic, attribute or random state."""

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hetero import compat
from hetero.adapters import tensors_in
from hetero.compat import DropoutBase
from hetero.modules.construction.generators import fork_python
from hetero.storage.packing import GENERATORS
from hetero.worker.state.module_state import Attributes
from hetero.worker.state.weights import is_elsewhere, is_plain, note_attribute, note_write
from hetero.worker.torch_settings import exact_float32

undoing: ContextVar[contextlib.ExitStack | None] = ContextVar("undoing", default=None)
"""During a dry run, it takes the callbacks that undo a change."""

_DATA: Any = compat.DATA_PROPERTY  # which a watched table does not take for a write
_TORCHS_OWN = vars(nn.Module()).keys() - {"_parameters", "_buffers"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_CHANGING_NO_VALUE = {"requires_grad_", "detach_", "share_memory_"}
_DROPOUTS = {
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout, torch.dropout),
}
_DRAWS = {
    **dict.fromkeys([torch.rand, torch.rand_like, Tensor.uniform_], 0.5),
    **dict.fromkeys([torch.randn, torch.randn_like, torch.normal, Tensor.normal_], 0.5),
    **dict.fromkeys([torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_], 1.0),
}


@contextlib.contextmanager
def dry_run(modules: Iterable[nn.Module], device: torch.device, quiet: bool) -> Iterator[None]:
    """With `quiet`, dropout and noise are left out, so that two runs can be compared.

    All that the modules write to is noted for `Weights.take_writes`.
    """
    parts = list({id(part): part for module in modules for part in module.modules()}.values())
    with contextlib.ExitStack() as stack:
        stack.callback(undoing.reset, undoing.set(stack))
        stack.enter_context(exact_float32())
        if "torch._dynamo" in sys.modules:  # or a compiled module would be compiled once more
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(restoring(parts, device, quiet))
        weights = [weight for part in parts for weight in _here(part.parameters(recurse=False))]
        stack.enter_context(_UndoingWrites(weights, stack))
        if quiet:
            stack.enter_context(_WithoutNoise())
        yield


@contextlib.contextmanager
def restoring(parts: list[nn.Module], device: torch.device, quiet: bool = False) -> Iterator[None]:
    """Afterwards their attributes and buffers, and the generators, are as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(fork_python())
        noting = stack.enter_context(contextlib.ExitStack())  # once the attributes are back
        for part in parts:
            _work_on_copies(part, stack)
        for part in parts if quiet else ():
            _switch_off_dropout(part)
        stack.enter_context(_undoing_attributes(parts, device, noting))
        yield


@contextlib.contextmanager
def _undoing_attributes(
    parts: list[nn.Module], device: torch.device, noting: contextlib.ExitStack
) -> Iterator[None]:
    """Also what lies deeper than `_work_on_copies` reaches: in arrays, helpers and nested lists."""
    attributes = Attributes({str(number): part for number, part in enumerate(parts)}, device)
    before = attributes.packed()

    def put_back() -> None:
        for name in attributes.changed_since(before):
            if name in changed and (packed := before.get(name)):
                attributes.put(name, packed.data)

    try:
        yield
    finally:
        changed = attributes.changed_since(before)
        for name in (name for name in changed if not attributes.is_generator(name)):
            number, _, key = name.rpartition(":")[0].partition(".")
            noting.callback(note_attribute, parts[int(number)], key)
        if changed:
            noting.callback(put_back)


def _work_on_copies(module: nn.Module, undo: contextlib.ExitStack) -> None:
    attributes = vars(module)
    undo.callback(attributes.update, dict(attributes))
    undo.callback(attributes.clear)
    for name, value in attributes.items():
        if name not in _TORCHS_OWN and type(value) in (list, dict, set, deque):
            attributes[name] = copy.copy(value)
        elif isinstance(value, GENERATORS):
            attributes[name] = copy.deepcopy(value)
    saved = {
        k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set
    }
    before = {
        name: (weight, _DATA.__get__(weight))
        for name, weight in (module._parameters | saved).items()
        if weight is not None and not is_elsewhere(weight)
    }
    plain = [value for value in attributes.values() if type(value) is Tensor and value.is_leaf]
    for tensor in [*_here(module.buffers(recurse=False)), *plain]:
        undo.callback(setattr, tensor, "data", tensor.data)
        tensor.data = tensor.data.clone()
    for parameter in _here(module.parameters(recurse=False)):
        undo.callback(_DATA.__set__, parameter, _DATA.__get__(parameter))
    undo.callback(_note_changes, module, before)


def _note_changes(module: nn.Module, before: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    now = module._parameters | module._buffers
    for name, (weight, values) in before.items():
        if (found := now.get(name)) is not None and _differ(_DATA.__get__(found), values):
            note_write(weight)


def _differ(one: Tensor, other: Tensor) -> bool:
    """Only plain dense tensors are compared, and by their bits, since they may hold NaN."""
    if not (is_plain(one) and is_plain(other)) or _memory_of(one) == _memory_of(other):
        return False
    bits = [
        tensor.resolve_conj().contiguous().view(-1).view(torch.uint8) for tensor in (one, other)
    ]
    return one.device == other.device and not torch.equal(*bits)


def _here(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight for weight in weights if not is_elsewhere(weight)]


def _switch_off_dropout(module: nn.Module) -> None:
    if isinstance(module, DropoutBase | nn.RReLU):
        module.training = False
    elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        module.dropout = 0.0


class _UndoingWrites(TorchFunctionMode):
    """Weights may be too large to copy, so only one that is about to be written to is."""

    def __init__(self, weights: Iterable[Tensor], undo: contextlib.ExitStack) -> None:
        self._unsaved = {_memory_of(weight): (weight, _DATA.__get__(weight)) for weight in weights}
        self._undo = undo.enter_context(contextlib.ExitStack())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        written, rescales = kwargs.get("out"), kwargs.get("max_norm") is not None
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            written = (
                None if name in _CHANGING_NO_VALUE else args[0] if args else kwargs.get("tensor")
            )
        elif rescales:  # an embedding's rows, which stay so however often it runs
            written = args[1]
        for memory in self._unsaved.keys() & map(_memory_of, tensors_in(written)):
            weight, values = self._unsaved.pop(memory)
            self._undo.callback(values.copy_, values.clone())
            note_write(weight, "rescaling" if rescales else "weight")
        return func(*args, **kwargs)


class _WithoutNoise(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is functional.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        result = func(*args, **kwargs)
        if func in _DRAWS:
            result.data.fill_(_DRAWS[func])
        return result


def _memory_of(tensor: Tensor) -> int:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return id(tensor.untyped_storage()) if is_dense else id(tensor)
