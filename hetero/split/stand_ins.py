"""What a weight becomes in the caller once it has moved: its shape and type, and no data.

A worker never needs these. They are for the rest of the program, which goes on listing
`parameters()`, asking for a `dtype`, or using `child.weight` directly. Any real use works on a copy
fetched for the occasion, and a change to that copy is written back.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hetero.adapters import adapt, map_tensors, tensors_in
from hetero.engine.autograd import attach
from hetero.errors import InputError, ModuleError
from hetero.split.changes import version_of
from hetero.split.store import Store

_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad"),
    *("grad_fn", "retains_grad", "_version", "_backward_hooks", "_post_accumulate_grad_hooks"),
    *("is_leaf", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized"),
)
_METHODS = (
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__dir__"),
    *("is_floating_point", "is_complex", "requires_grad_"),
)
_NEED_NO_DATA = {
    *[getattr(Tensor, name).__get__ for name in _PROPERTIES],
    *[getattr(Tensor, name) for name in _METHODS],
    *(Tensor.requires_grad.__set__, torch.numel, torch.is_complex, torch.is_floating_point),  # type: ignore[attr-defined]
    torch._has_compatible_shallow_copy_type,
}
_NEED_A_LOCAL_GRADIENT = {
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward),
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook),
}

plainly = torch._C.DisableTorchFunctionSubclass
"""In this context a stand-in is the empty tensor that it really is."""


@dataclass
class Home:
    """Where a stand-in's data is. `gradient_layout` is set if it stands for a gradient."""

    store: Store
    name: str
    gradient_layout: torch.layout | None = None
    original: "weakref.ref[Tensor] | None" = None  # what `remote` copied this weight from
    last_saved: "tuple[str, weakref.ref[Tensor]] | None" = None


class StandIn(Tensor):
    home: Home

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _NEED_NO_DATA and args[0].__class__ is not _SparseGradient:
            with plainly():
                return func(*args, **kwargs or {})
        if func is Tensor.copy_ and isinstance(args[0], StandIn) and not args[0].is_sparse:
            args[0].write(readable(args[1]).detach().to(args[0].dtype).expand(args[0].shape))
            return args[0]
        return _call_on_copies(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, StandIn) and value.home == self.home:
            return
        if value.shape != self.shape:
            raise InputError(
                f"weight '{self.home.name}' has shape {list(self.shape)} on its worker, not "
                f"{list(value.shape)}; resize it before splitting, or after hetero.gather(model)",
                self.home.name,
            )
        value = readable(value)
        self.become(value.dtype, value.device)
        self.write(value)

    @property
    def grad(self) -> Tensor | None:
        store, name = self.home.store, self.home.name
        layout = None if self.home.gradient_layout else store.call("gradient_layout", name)
        if layout is None:
            return None
        kind = StandIn if layout is torch.strided else _SparseGradient
        gradient = no_data(self.dtype, self.shape, self.device).as_subclass(kind)
        gradient.home = Home(store, name, layout)
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        gradient = None if value is None else readable(value)
        self.home.store.call("set_gradient", self.home.name, gradient, False)

    def read(self) -> Tensor:
        """A plain copy, outside autograd."""
        store, name = self.home.store, self.home.name
        with torch.inference_mode(False), torch.no_grad(), plainly():
            value = store.call("gradient", name) if self.home.gradient_layout else store.read(name)
            if value is None:
                raise ModuleError(f"the gradient of '{name}' was cleared; read `.grad` again", name)
            return adapt(value, self.device)

    def write(self, value: Tensor) -> None:
        if self.home.gradient_layout:
            self.home.store.call("set_gradient", self.home.name, value, False)
        else:
            self.home.store.write({self.home.name: value})

    def become(self, dtype: torch.dtype, device: torch.device) -> None:
        """Cast the weight where it is. The device is only that to which copies come."""
        if dtype != self.dtype and not self.home.gradient_layout:
            self.home.store.cast(self.home.name, dtype)
        set_data(self, no_data(dtype, self.shape, device))

    def __repr__(self) -> str:  # type: ignore[override]
        where = f"'{self.home.name}' on worker '{self.home.store.address}'"
        return f"<{'gradient of ' * bool(self.home.gradient_layout)}{where}: {list(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain_copy()

    def _plain_copy(self) -> Tensor:
        value = self.read()
        return nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value


class RemoteParameter(StandIn, nn.Parameter):
    pass


class _SparseGradient(StandIn):
    """The empty tensor in its place is dense, so even questions of layout need the real one."""


class Loan(Tensor):
    """A view of a fetched copy. Changing it, as in `weight.data[0].zero_()`, changes the weight."""

    lender: StandIn
    whole: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_on_copies(func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(readable(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return readable(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(readable(self).detach())


def readable(tensor: Tensor) -> Tensor:
    """A plain tensor with these values, through which gradients reach this one."""
    if isinstance(tensor, Loan):
        with plainly():
            return tensor.as_subclass(Tensor)
    if not isinstance(tensor, StandIn):
        return tensor
    value = tensor.read()
    if not (torch.is_grad_enabled() and isinstance(tensor, nn.Parameter) and tensor.requires_grad):
        return value
    return attach([tensor], [value.requires_grad_()], lambda gradients, *_: gradients)[0]


def no_data(dtype: torch.dtype, shape: Any, device: torch.device) -> Tensor:
    """One element in the guise of many; NaN, so that code which reads it raw cannot pass."""
    filling = torch.nan if dtype.is_floating_point else 0
    with torch.inference_mode(False):
        return torch.full((), filling, dtype=dtype, device=device).expand(shape)


def set_data(tensor: Tensor, data: Tensor) -> None:
    with plainly():
        Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def _call_on_copies(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    lent: dict[int, tuple[Tensor, StandIn, Tensor]] = {}  # the argument, its weight, a whole copy

    def lend(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Loan):
            lent[id(tensor)] = tensor, tensor.lender, tensor.whole
        elif isinstance(tensor, StandIn) and id(tensor) not in lent:
            if func in _NEED_A_LOCAL_GRADIENT:
                raise ModuleError(
                    f"{func.__name__}() cannot be used on '{tensor.home.name}', whose gradient "
                    "arises on its worker; call loss.backward() and read the weight's `.grad`",
                    tensor.home.name,
                )
            value = readable(tensor)
            lent[id(tensor)] = value, tensor, value
        return lent[id(tensor)][0] if id(tensor) in lent else tensor

    args, kwargs = map_tensors(lend, (args, kwargs), strict=False)
    versions = [version_of(argument) for argument, _, _ in lent.values()]
    # Fused kernels, as in optimizers and gradient scalers, write without raising the version.
    name = getattr(func, "__name__", "")
    is_fused_write = name.startswith("_") and name.endswith("_") and not name.endswith("__")
    targets = set(map(id, tensors_in(args[0]))) if is_fused_write else set()
    with plainly():
        result = func(*args, **kwargs)
        for (argument, lender, whole), version in zip(lent.values(), versions, strict=True):
            if version_of(argument) != version or id(argument) in targets:
                lender.write(whole.detach())
        return map_tensors(lambda each: _tied_to_lender(each, lent), result, strict=False)


def _tied_to_lender(result: Tensor, lent: dict[int, tuple[Tensor, StandIn, Tensor]]) -> Tensor:
    for argument, lender, whole in lent.values():
        if result is argument:
            return result if isinstance(result, Loan) else lender
        memory = (whole._values() if whole.is_sparse else whole).untyped_storage()
        if result.layout is torch.strided and result.untyped_storage() is memory:
            loan = result.as_subclass(Loan)
            loan.lender, loan.whole = lender, whole
            return loan
    return result
