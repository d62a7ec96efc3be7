"""Loads a checkpoint with no more in memory than will be kept of it.

A safetensors file is mapped, so a weight costs nothing until it is read. But a loader casts weights
and stacks experts, which reads them all. Here such a copy is made only when its values are first
needed: never, if it belongs to another worker, and one at a time, if it is to be quantized or moved
to a GPU. The file's pages are let go once they have been read.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage, nn

from hetero.compat import DispatchMode, tree_leaves, tree_map_only, written_by
from hetero.modules.construction.generators import generator_lock
from hetero.modules.construction.untouched import RawReads, needs_no_values, untouched

aten = torch.ops.aten

_COPIES = (aten.stack.default, aten.cat.default, aten.clone.default, aten._to_copy.default)
_LEAST_BYTES, _LARGE_BYTES = 4096, 4 << 20
_RECIPE = "hetero_recipe"  # on a storage, for as long as it lacks its values

_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Recipe(NamedTuple):
    operator: Any
    args: Any
    layout: Tensor


@contextlib.contextmanager
def reading_lazily() -> Iterator[None]:
    """Every tensor has its usual values, whenever it is read, and in any case at the end."""
    copies, from_file = _LazyCopies(), UntypedStorage.from_file

    def map_file(*args: Any, **kwargs: Any) -> UntypedStorage:
        storage: Any = from_file(*args, **kwargs)
        if storage.filename is None:  # else it is shared, and others may write to it
            copies.files.add(storage)
        return storage

    with (
        generator_lock,
        patch.object(UntypedStorage, "from_file", map_file),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # a mode sees only its own thread
        RawReads(copies.before_raw_access),
        copies,
    ):
        yield
    gc.collect()  # or copies that are no longer wanted would be made too
    copies.make_all()


class _LazyCopies(DispatchMode):
    """`files` are the mappings that nothing has written to."""

    def __init__(self) -> None:
        super().__init__()
        self.files: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._pending: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._sources: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if needs_no_values(func) or not (self.files or self._pending):
            return func(*args, **kwargs)
        if func in _COPIES and (copy := self._put_off(func, args, kwargs)) is not None:
            return copy
        for target in _plain_tensors(written_by(func, args, kwargs)):
            self._before_write(target)
        return self._run(func, args, kwargs)

    def before_raw_access(self, tensor: Tensor) -> None:
        for plain in _plain_tensors(tensor):
            self._before_write(plain)
            self._make(plain.untyped_storage())

    def make_all(self) -> None:
        for reference in list(map(weakref.ref, self._pending)):  # a source may go meanwhile
            if (storage := reference()) is not None:
                self._make(storage)

    def _put_off(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        stays = torch.device(kwargs.get("device") or "cpu").type == "cpu"
        if not (stays and len(_plain_tensors(given)) == len(given)) or kwargs.get("pin_memory"):
            return None
        if not all(
            source.untyped_storage() in self._pending or self._file_of(source) for source in given
        ):
            return None
        on_meta = tree_map_only(
            Tensor, lambda source: torch.empty_like(source, device="meta"), args
        )
        layout = operator(*on_meta, **{key: kwargs[key] for key in kwargs.keys() - {"device"}})
        if layout.nbytes < _LEAST_BYTES:
            return None
        copy = untouched(layout)
        sources = tree_map_only(Tensor, Tensor.detach, args)  # a parameter may get other data
        vars(copy.untyped_storage())[_RECIPE] = _Recipe(operator, sources, layout)
        self._pending.add(copy.untyped_storage())
        self._sources.update(source.untyped_storage() for source in given)
        return copy

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _plain_tensors((args, kwargs))
        for tensor in tensors:
            self._make(tensor.untyped_storage())
        result = operator(*args, **kwargs)
        for tensor in filter(self._file_of, tensors):
            _let_pages_go(tensor)
        return result

    def _make(self, storage: UntypedStorage) -> None:
        if recipe := vars(storage).pop(_RECIPE, None):
            self._pending.discard(storage)
            layout = recipe.layout
            if layout.nbytes >= _LARGE_BYTES and hasattr(_libc, "malloc_trim"):
                _libc.malloc_trim(0)  # of the holes that work on earlier weights has left
            target = torch.empty(0, dtype=layout.dtype, device="cpu")
            self._fill(target.set_(storage, 0, layout.shape, layout.stride()), recipe)

    def _fill(self, target: Tensor, recipe: _Recipe) -> None:
        """A source that is itself put off goes straight to its place, and takes no memory."""
        for place, source in _places_in(target, recipe):
            own = vars(source.untyped_storage()).get(_RECIPE)
            if own and source.dtype is place.dtype and _is_laid_out_as(source, own.layout):
                self._fill(place, own)
            else:
                self._run(aten.copy_.default, (place, source), {})

    def _before_write(self, tensor: Tensor) -> None:
        file = self._file_of(tensor)
        if file is not None or tensor.untyped_storage() in self._sources:
            self.make_all()
            self._sources.clear()
        if file is not None:
            self.files.discard(file)

    def _file_of(self, tensor: Tensor) -> UntypedStorage | None:
        address = tensor.data_ptr()
        return next(
            (file for file in self.files if 0 <= address - file.data_ptr() < len(file)), None
        )


def _places_in(target: Tensor, recipe: _Recipe) -> Iterable[tuple[Tensor, Tensor]]:
    """Each of the recipe's sources, after the part of its result that it fills."""
    sources, *dim = recipe.args
    if recipe.operator is aten.stack.default:
        return zip(target.unbind(*dim), sources, strict=True)
    if recipe.operator is aten.cat.default:
        axis, sources = dim[0] if dim else 0, [source for source in sources if source.numel()]
        sizes = [source.shape[axis] for source in sources]
        return zip(target.split(sizes, axis), sources, strict=True)
    return [(target, sources)]


def _is_laid_out_as(view: Tensor, whole: Tensor) -> bool:
    return (view.dtype, view.shape, view.stride()) == (whole.dtype, whole.shape, whole.stride())


def _plain_tensors(value: Any) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(value) if type(leaf) in (Tensor, nn.Parameter))
    return [t for t in tensors if t.is_cpu and t.layout is torch.strided and not t.is_nested]


def _let_pages_go(tensor: Tensor) -> None:
    """They stay in the system's cache, from where the next read takes them again."""
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel():
        _madvise(start, tensor.data_ptr() + last * tensor.itemsize - start, mmap.MADV_DONTNEED)
