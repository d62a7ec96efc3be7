"""A result whose data has stayed on the worker that made it. Its first real use fetches the data.

The hook is below autograd, in `__torch_dispatch__`, so TorchScript and torch's C++ pass through it
too. The tensor then takes in the data and stays the same object, with the same place in the graph.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from hetero import compat


class Kept(Struct, array_like=True, gc=False):
    """Crosses in the place of a tensor."""

    address: str  # of the worker that holds it
    handle: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    memory: int  # the bytes that it pins there, which for a view are its base's
    requires_grad: bool = False


class Source:
    """Where the data is, until it has been read. A tensor shares it with its `detach()`."""

    _reading = threading.RLock()

    def __init__(self, kept: Kept, device: torch.device) -> None:
        self.kept = kept
        self.device = device
        self.values: Tensor | None = None

    def read(self) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.read)()
        if self.values is None:
            with torch.inference_mode(False), torch.no_grad():
                values = self._fetch()
            with self._reading:  # of two threads, both must get the first one's memory
                self.values = values if self.values is None else self.values
        return self.values

    def _fetch(self) -> Tensor:
        raise NotImplementedError


def _after_reading(name: str) -> Callable[..., Any]:
    """For the methods that reach a tensor's memory without an operator."""

    def method(self: "KeptTensor", *args: Any, **kwargs: Any) -> Any:
        self.read()
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


def _on_plain_view(name: str) -> Callable[..., Any]:
    """For those that refuse a subclass, or would name it."""

    def method(self: "KeptTensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(Tensor, name)(self.plain(), *args, **kwargs)

    return method


class KeptTensor(Tensor):
    source: Source
    _is_read = False

    __torch_function__ = compat.no_torch_function

    @classmethod
    def of(cls, source: Source, requires_grad: bool = False) -> "KeptTensor":
        """Like a result that has crossed, it is never an inference tensor."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return cls.of(source, requires_grad)
        kept = source.kept
        tensor = compat.make_wrapper_subclass(
            cls, kept.shape, dtype=kept.dtype, device=source.device, requires_grad=requires_grad
        )
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        _read_all(args, kwargs)
        with compat.undispatched():
            return func(*args, **kwargs or {})

    def read(self) -> None:
        if not self._is_read:
            self.data = self.source.read()

    def plain(self) -> Tensor:
        """An ordinary tensor with the same memory, and no graph."""
        return Tensor.detach(self).requires_grad_(self.requires_grad)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.source.read()  # so that no worker takes this for the tensor that it holds
        self._is_read = True
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def detach(self) -> Tensor:
        """It reads nothing. `nn.Parameter` insists that it gives the same class."""
        if is_unread(self):
            return KeptTensor.of(self.source)
        alias = Tensor.detach(self).as_subclass(KeptTensor)
        alias.source, alias._is_read = self.source, True
        return alias

    cpu = _after_reading("cpu")  # which programs call so as to free a GPU's memory
    data_ptr = _after_reading("data_ptr")
    untyped_storage = _after_reading("untyped_storage")
    apply_ = _after_reading("apply_")
    numpy = _on_plain_view("numpy")
    tolist = _on_plain_view("tolist")
    __dlpack__ = _on_plain_view("__dlpack__")
    __reduce_ex__ = _on_plain_view("__reduce_ex__")

    def __repr__(self) -> str:  # type: ignore[override]
        grad_fn = self.grad_fn and f"grad_fn=<{type(self.grad_fn).__name__}>"
        return repr(self.plain()).replace("requires_grad=True", grad_fn or "requires_grad=True")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.plain(), memo) if self.is_leaf else super().__deepcopy__(memo)


def is_unread(tensor: Any) -> bool:
    return type(tensor) is KeptTensor and tensor.source.values is None


def _read_all(*arguments: Any) -> None:
    for argument in compat.tree_leaves(arguments):
        if type(argument) is KeptTensor:
            argument.read()


compat.before_set_as_data(_read_all)
