"""What a weight becomes in the caller once it has moved: its shape and type, and no data.

A worker never needs these. They are for the rest of the program, which goes on listing
`parameters()`, asking for a `dtype`, or using `child.weight` directly. Any real use works on a copy
that is first brought up to date, and a change to that copy is written back.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetero import compat
from hetero.adapters import map_tensors, tensors_in
from hetero.compat import as_plain_tensors, version_of
from hetero.errors import InputError, ModuleError
from hetero.runtime.autograd import attach
from hetero.split.weights.empty_tensors import NEED_NO_DATA, no_data, set_data
from hetero.split.weights.hosted import HostedWeights
from hetero.split.weights.references import Cache, Reference
from hetero.split.weights.remote_weights import RemoteWeights

_NEED_A_LOCAL_GRADIENT = {
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward),
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook),
}
_GIVE_ARRAYS = {Tensor.numpy, Tensor.__array__}


@dataclass
class Location:
    """Where a remote tensor's data is: under a name, or else behind a `reference`."""

    weights: RemoteWeights
    name: str
    reference: Reference | None = None  # for a gradient, or a buffer that was replaced
    is_gradient: bool = False
    has_graph: bool = False  # a buffer that was computed from something that needs a gradient
    original: "weakref.ref[Tensor] | None" = None  # what `remote` copied this weight from
    last_saved: "tuple[str, weakref.ref[Tensor]] | None" = None


class RemoteTensor(Tensor):
    location: Location
    is_elsewhere = True

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in NEED_NO_DATA and args[0].__class__ is not _SparseGradient:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        if func is Tensor.copy_ and _is_plain_write(*args[:2]):
            args[0].write(readable(args[1]).detach().to(args[0].dtype).expand(args[0].shape))
            return args[0]
        if func is Tensor.detach_ and args[0].location.has_graph:
            args[0].note_graph(False)
            return args[0]
        return _call_on_copies(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return _call_on_copies(Tensor.data.__get__, (self,), {})  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        location = self.location
        if isinstance(value, RemoteTensor) and value.location is location:
            return
        if value.shape != self.shape:
            raise InputError(
                f"weight '{location.name}' has shape {list(self.shape)} on its worker, not "
                f"{list(value.shape)}; resize it before splitting, or after hetero.gather(model)",
                location.name,
            )
        if location.reference is not None:
            self.detach().copy_(value.detach())
            return
        own = self._own_reference_in(value)
        value = readable(value)
        location.weights.workers.before_write(location.weights.address, location.name)
        if own is None:
            location.weights.call(HostedWeights.renew, location.name, value.dtype)
        else:
            location.weights.call(HostedWeights.share_memory, location.name, own.held.handle, False)
        if value.dtype != self.dtype:
            location.weights.forget_shapes()
        set_data(self, no_data(value.dtype, self.shape, value.device))
        if own is None:
            self.reference().write(value.detach(), raises_version=False)

    @property
    def grad(self) -> Tensor | None:
        weights, name = self.location.weights, self.location.name
        reference = None if self.location.reference else weights.hold(name, of_gradient=True)
        if reference is None:
            return None
        kind = RemoteTensor if reference.held.layout is torch.strided else _SparseGradient
        gradient = no_data(self.dtype, self.shape, self.device).as_subclass(kind)
        gradient.location = Location(weights, name, reference, is_gradient=True)
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        weights, name = self.location.weights, self.location.name
        if value is not None and (own := self._own_reference_in(value)):
            weights.call(HostedWeights.share_memory, name, own.held.handle, True)
        else:
            weights.call(
                HostedWeights.set_gradient, name, None if value is None else readable(value), False
            )

    def reference(self) -> Reference:
        """To the memory that it has now."""
        weights, name = self.location.weights, self.location.name
        reference = self.location.reference or weights.hold(name, of_gradient=False)
        assert reference is not None
        return reference

    def cache(self) -> Cache:
        with as_plain_tensors():
            cache = self.reference().cache(self.device)
            cache.refresh()
        return cache

    def write(self, value: Tensor) -> None:
        self.location.weights.write({self.location.name: value})

    def note_graph(self, has_graph: bool) -> None:
        """The caller has made this buffer part of a graph, or taken it out of one."""
        self.location.weights.call(HostedWeights.mark_graph, self.location.name, has_graph)
        self.location.has_graph = has_graph

    def become(self, dtype: torch.dtype, device: torch.device) -> None:
        """Cast the weight where it is. The device is only that to which copies come."""
        if dtype != self.dtype and self.location.reference is None:
            self.location.weights.cast(self.location.name, dtype)
        set_data(self, no_data(dtype, self.shape, device))

    def _own_reference_in(self, value: Tensor) -> Reference | None:
        """If `value` is all of what this weight or its gradient is, or once was."""
        reference = None
        if isinstance(value, RemoteTensor):
            reference = value.location.reference
        elif isinstance(value, RemoteView) and not value.cache.values.is_sparse:
            with as_plain_tensors():
                whole = value.cache.values
                if value.dtype is whole.dtype and value.is_set_to(whole):
                    reference = value.cache.reference
        is_on_its_worker = reference and reference.exports is self.location.weights.exports
        return (
            reference
            if reference and is_on_its_worker and reference.name == self.location.name
            else None
        )

    def __repr__(self) -> str:  # type: ignore[override]
        where = f"'{self.location.name}' on worker '{self.location.weights.address}'"
        return f"<{'gradient of ' * self.location.is_gradient}{where}: {list(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain_copy()

    def _plain_copy(self) -> Tensor:
        value = self.cache().values.clone()
        return nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value


class RemoteParameter(RemoteTensor, nn.Parameter):
    pass


class _SparseGradient(RemoteTensor):
    """The empty tensor in its place is dense, so even questions of layout need the real one."""


class RemoteView(Tensor):
    """A view of a weight, such as `weight.data[0]`. It shows changes, and passes on its own."""

    cache: Cache

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in NEED_NO_DATA:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        return _call_on_copies(func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(readable(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return readable(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(readable(self).detach())


def make_remote_tensor(weight: Any, location: Location) -> None:
    weight.grad = None
    set_data(weight, no_data(weight.dtype, weight.shape, weight.device))
    is_parameter = isinstance(weight, nn.Parameter)
    may_thaw = is_parameter and (weight.is_floating_point() or weight.is_complex())
    if weight.requires_grad or may_thaw:
        was_trainable, weight.requires_grad = weight.requires_grad, True
        weight.register_post_accumulate_grad_hook(_send_gradient_to_worker)
        weight.requires_grad = was_trainable
    weight.__class__ = RemoteParameter if is_parameter else RemoteTensor
    weight.location = location


def make_real(weight: Any, data: Tensor, gradient: Tensor | None) -> None:
    weight.__class__ = nn.Parameter if isinstance(weight, nn.Parameter) else Tensor
    del weight.location
    if hooks := compat.accumulation_hooks_of(weight):
        hooks.clear()
    weight.data = data
    weight.grad = gradient


def _send_gradient_to_worker(weight: Any) -> None:
    """A custom autograd function took the remote tensor itself, and gave a part of its gradient."""
    with as_plain_tensors():
        gradient = Tensor.grad.__get__(weight)  # type: ignore[union-attr]
        Tensor.grad.__set__(weight, None)  # type: ignore[union-attr]
    if gradient is not None:
        weight.location.weights.call(
            HostedWeights.set_gradient, weight.location.name, gradient, True
        )


def readable(tensor: Tensor) -> Tensor:
    """A plain tensor with these values, through which gradients reach this one."""
    if isinstance(tensor, RemoteView):
        with as_plain_tensors():
            tensor.cache.refresh()
            return tensor.as_subclass(Tensor)
    return _joined_to_graph(tensor, tensor.cache()) if isinstance(tensor, RemoteTensor) else tensor


def _joined_to_graph(tensor: RemoteTensor, cache: Cache) -> Tensor:
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False):
        value = cache.values.detach()
    if has_grad and tensor.requires_grad:
        tensor.location.weights.workers.note_use([tensor])
        return attach([tensor], [value.requires_grad_()], partial(_pass_gradient_on, tensor))[0]
    if has_grad and tensor.location.has_graph:
        refusal = partial(_refuse_buffer_gradient, tensor.location.name)
        return attach([], [value.requires_grad_()], refusal)[0]
    return value


def _refuse_buffer_gradient(
    name: str, gradients: Sequence[Tensor | None], *_: bool
) -> list[Tensor]:
    if gradients[0] is not None:
        raise ModuleError(
            f"the buffer '{name}' is part of a graph that does not cross from its worker; detach "
            "what is stored in it, or keep that in a plain attribute",
            name,
        )
    return []


def _pass_gradient_on(
    weight: Tensor, gradients: Sequence[Tensor | None], reaches_weights: bool, _: bool
) -> Sequence[Tensor | None]:
    """Straight to the worker: threads would take each other's gradient from the local `.grad`."""
    if gradients[0] is None or not (reaches_weights and isinstance(weight, RemoteTensor)):
        return gradients
    if weight.requires_grad:
        weight.location.weights.workers.await_earlier_gradients([weight])
        weight.location.weights.call(
            HostedWeights.set_gradient, weight.location.name, readable(gradients[0]), True
        )
    return [None]


def _is_plain_write(target: Tensor, source: Tensor | None = None) -> bool:
    """Whether `target.copy_(source)` needs neither the old values nor autograd."""
    if not (isinstance(target, RemoteTensor) and isinstance(source, Tensor)):
        return False
    return target.location.reference is None and not (
        torch.is_grad_enabled() and source.requires_grad
    )


class _Fetched(NamedTuple):
    given: RemoteTensor | RemoteView
    argument: Tensor  # what the function gets in its place
    cache: Cache


def _call_on_copies(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    fetched: dict[int, _Fetched] = {}

    def fetch(tensor: Tensor) -> Tensor:
        if id(tensor) not in fetched and isinstance(tensor, RemoteView):
            with as_plain_tensors():
                tensor.cache.refresh()
            fetched[id(tensor)] = _Fetched(tensor, tensor, tensor.cache)
        elif id(tensor) not in fetched and isinstance(tensor, RemoteTensor):
            if func in _NEED_A_LOCAL_GRADIENT and not tensor.location.is_gradient:
                raise ModuleError(
                    f"{func.__name__}() cannot be used on '{tensor.location.name}', whose gradient "
                    "arises on its worker; call loss.backward() and read the weight's `.grad`",
                    tensor.location.name,
                )
            cache = tensor.cache()
            fetched[id(tensor)] = _Fetched(tensor, _joined_to_graph(tensor, cache), cache)
        return fetched[id(tensor)].argument if id(tensor) in fetched else tensor

    args, kwargs = map_tensors(fetch, (args, kwargs), strict=False)
    before = [(entry, version_of(entry.argument)) for entry in fetched.values()]
    targets = _unversioned_targets(func, args, kwargs)
    with as_plain_tensors():
        if func in _GIVE_ARRAYS and args[0].layout is torch.strided:
            return func(_exported(*fetched.values()), *args[1:], **kwargs)
        try:
            result = func(*args, **kwargs)
        finally:
            _write_back(
                [
                    entry
                    for entry, version in before
                    if version_of(entry.argument) != version or id(entry.argument) in targets
                ]
            )
        return map_tensors(lambda tensor: _tied_to_original(tensor, fetched), result, strict=False)


def _unversioned_targets(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> set[int]:
    """Norms, and the fused kernels of optimizers and gradient scalers, raise no version."""
    name = getattr(func, "__name__", "")
    if name.startswith("_") and name.endswith("_") and not name.endswith("__"):
        return set(map(id, tensors_in(args[0])))
    if "batch_norm" in name or "instance_norm" in name:
        statistics = *args[1:], *kwargs.values()
        return {id(tensor) for tensor in tensors_in(statistics) if not tensor.requires_grad}
    return set()


def _write_back(changed: list[_Fetched]) -> None:
    for cache in dict.fromkeys(entry.cache for entry in changed):
        cache.write_back()
    for given, argument, cache in changed:
        if not isinstance(given, RemoteTensor) or argument.is_sparse:
            continue
        if not argument.is_set_to(cache.values):
            raise InputError(
                f"weight '{given.location.name}' cannot change its shape or memory on its worker; "
                "do that before splitting, or after hetero.gather(model)",
                given.location.name,
            )
        if argument.requires_grad and not (given.requires_grad or given.location.reference):
            given.note_graph(True)


def _exported(fetched: _Fetched) -> Tensor:
    """The same view of a watched copy, since an array cannot report a write."""
    view, whole, reference = fetched.argument, fetched.cache.values, fetched.cache.reference
    if fetched.cache.is_local or view.requires_grad or view.is_conj() or view.is_neg():
        return view
    if whole.is_sparse or not whole.is_contiguous() or whole.storage_offset():
        return view.clone()
    memory = reference.exports.add(reference, whole, is_array=True).untyped_storage()
    return view.new_empty(0).set_(memory, view.storage_offset(), view.shape, view.stride())


def _tied_to_original(result: Tensor, fetched: dict[int, _Fetched]) -> Tensor:
    for given, argument, _ in fetched.values():
        if result is argument:
            return given
    for _, _, cache in fetched.values():
        whole = cache.values
        memory = (compat.sparse_parts(whole)[1] if whole.is_sparse else whole).untyped_storage()
        if result.layout is torch.strided and result.untyped_storage() is memory:
            view = result.as_subclass(RemoteView)
            view.cache = cache
            return view
    return result
