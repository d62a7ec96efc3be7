"""Running modules so that nothing of it stays: no weight, statistic, attribute or random state."""

import contextlib
import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hetero.worker.weights import is_elsewhere

_DATA: Any = vars(torch._C.TensorBase)["data"]  # which a watched table does not take for a write
_TORCHS_OWN = vars(nn.Module()).keys() - {"_parameters", "_buffers"}
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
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
    """With `quiet`, dropout and noise are left out, so that two runs can be compared."""
    parts = list({id(part): part for module in modules for part in module.modules()}.values())
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch._dynamo" in sys.modules:  # or a compiled module would be compiled once more
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for part in parts:
            _work_on_copies(part, stack)
        weights = [each for part in parts for each in _here(part.parameters(recurse=False))]
        stack.enter_context(_UndoingWrites(weights, stack))
        if quiet:
            for part in parts:
                _switch_off_dropout(part)
            stack.enter_context(_WithoutNoise())
        yield


def _work_on_copies(module: nn.Module, undo: contextlib.ExitStack) -> None:
    attributes = vars(module)
    undo.callback(attributes.update, dict(attributes))
    undo.callback(attributes.clear)
    for name, value in attributes.items():
        if name not in _TORCHS_OWN and type(value) in (list, dict, set, deque):
            attributes[name] = copy.copy(value)
        elif isinstance(value, _GENERATORS):
            attributes[name] = copy.deepcopy(value)
    plain = [each for each in attributes.values() if type(each) is Tensor and each.is_leaf]
    for tensor in [*_here(module.buffers(recurse=False)), *plain]:
        undo.callback(setattr, tensor, "data", tensor.data)
        tensor.data = tensor.data.clone()
    for parameter in _here(module.parameters(recurse=False)):
        undo.callback(_DATA.__set__, parameter, _DATA.__get__(parameter))


def _here(weights: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in weights if not is_elsewhere(each)]


def _switch_off_dropout(module: nn.Module) -> None:
    if isinstance(module, nn.modules.dropout._DropoutNd | nn.RReLU):
        module.training = False
    elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        module.dropout = 0.0


class _UndoingWrites(TorchFunctionMode):
    """Weights may be too large to copy, so only one that is about to be written to is."""

    def __init__(self, weights: Iterable[Tensor], undo: contextlib.ExitStack) -> None:
        self._unsaved = {_memory_of(each): _DATA.__get__(each) for each in weights}
        self._saved: list[tuple[Tensor, Tensor]] = []
        undo.callback(self._restore)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        written = kwargs.get("out")
        if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            written = args[0] if args else kwargs.get("tensor")
        elif kwargs.get("max_norm") is not None:  # an embedding, which rescales its rows
            written = args[1]
        if isinstance(written, Tensor) and (memory := _memory_of(written)) in self._unsaved:
            weight = self._unsaved.pop(memory)
            self._saved.append((weight, weight.clone()))
        return func(*args, **kwargs)

    def _restore(self) -> None:
        for weight, before in self._saved:
            weight.copy_(before)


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
