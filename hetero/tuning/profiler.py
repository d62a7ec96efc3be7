"""Measures a worker's modules while ordinary runs pass through them."""

import contextlib
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hetero import compat
from hetero.adapters import tensors_in
from hetero.data.batches import size_in_bytes
from hetero.errors import ModuleError
from hetero.modules import pick
from hetero.modules.analysis import sizes
from hetero.spec import source_of
from hetero.transport.meter import Reading
from hetero.worker.calls import name_of
from hetero.worker.state.weights import is_elsewhere
from hetero.worker.threads.cores import count_cores
from hetero.worker.training.optimizers import Optimizers
from hetero.worker.worker import Worker


@dataclass
class ModuleTotals:
    """`seconds` are summed over the `calls`. Bytes are the most of any call."""

    calls: int = 0
    seconds: float = 0.0
    backward_seconds: float = 0.0
    activation_bytes: int = 0
    value_bytes: dict[str, int] = field(default_factory=dict)  # by reference


class Usage(NamedTuple):
    """What a worker's process has used so far, and what its machine has."""

    meter: Reading
    thread_seconds: float  # of the CPU, on the thread that computes
    queued_seconds: float  # for which that thread was ready, but had no core
    process_seconds: float
    resident_bytes: int
    available_bytes: int
    cores: int


def read_usage(worker: Worker) -> Usage:
    return Usage(
        worker.context.transport.meter.totals(),
        time.thread_time(),
        _queued_seconds(),
        time.process_time(),
        psutil.Process().memory_info().rss,
        psutil.virtual_memory().available,
        count_cores(),
    )


def _queued_seconds() -> float:
    """Only Linux tells. Elsewhere, a busy machine makes a worker seem to wait for something."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def count_held_bytes(worker: Worker) -> dict[str, Counter[str]]:
    """By module: the bytes of its "weights", their dense "gradients", and "optimizer" state."""
    held: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, module in worker.context.weights.modules.items():
        weights = [each for each in sizes.weights_of(module) if not is_elsewhere(each)]
        held[source_of(name)]["weights"] += sizes.bytes_of(weights)
        held[source_of(name)]["gradients"] += sizes.training_bytes(module, weights, sizes.Copies())
    for name, (dtype, shape) in worker.describe_state(name_of(Optimizers.state)).items():
        held[source_of(name)]["optimizer"] += torch.Size(shape).numel() * dtype.itemsize
    return dict(held)


def start_profiler(
    worker: Worker, references: Sequence[str], threads: int | None, counts_bytes: bool
) -> None:
    """Until `Profiler.stop`. Counting bytes is slow, so the times of such runs mean nothing."""
    worker.add_part(Profiler(worker, references, threads, counts_bytes))


class Profiler:
    def __init__(
        self, worker: Worker, references: Sequence[str], threads: int | None, counts_bytes: bool
    ) -> None:
        self._context = worker.context
        self._references = references
        self._totals: defaultdict[str, ModuleTotals] = defaultdict(ModuleTotals)
        self._in_backward: tuple[str, float] | None = None  # a module, and since when
        self._undo = contextlib.ExitStack()
        self._undo.callback(worker.drop_parts, Profiler)
        if threads is not None:
            self._undo.enter_context(self._holding_threads(threads))
        measure = self._count_bytes if counts_bytes else self._time
        for name, module in self._context.weights.modules.items() if references else ():
            self._undo.enter_context(_around_forward(module, partial(measure, name)))

    def stop(self) -> dict[str, ModuleTotals]:
        self._undo.close()
        return dict(self._totals)

    @contextlib.contextmanager
    def _holding_threads(self, count: int) -> Iterator[None]:
        chooser, usual = self._context.threads, torch.get_num_threads()
        self._context.threads = None
        torch.set_num_threads(count)
        yield
        torch.set_num_threads(usual)
        self._context.threads = chooser

    def _time(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        started = self._now()
        result = forward(*args, **kwargs)
        totals = self._totals[name]
        totals.seconds += self._now() - started
        totals.calls += 1
        if torch.is_grad_enabled():
            older = {each.grad_fn for each in tensors_in((args, kwargs))}
            for node in {each.grad_fn for each in tensors_in(result)} - older:
                if node is not None:
                    node.register_prehook(lambda _: self._enter_backward(name))
        return result

    def _enter_backward(self, name: str | None) -> None:
        """Autograd runs the newest node first, so a module's turn lasts until the next one's."""
        now = self._now()
        if self._in_backward is not None:
            previous, since = self._in_backward
            self._totals[previous].backward_seconds += now - since
        else:
            compat.after_backward(partial(self._enter_backward, None))
        self._in_backward = None if name is None else (name, now)

    def _count_bytes(
        self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        weights = sizes.weights_of(self._context.weights.modules[name])
        with _Allocations([*weights, *tensors_in((args, kwargs))]) as allocations:
            result = forward(*args, **kwargs)
        totals = self._totals[name]
        totals.activation_bytes = max(totals.activation_bytes, allocations.peak)
        for reference in (each for each in self._references if source_of(each) == name):
            with contextlib.suppress(ModuleError):  # which a run that needs it will report
                size = size_in_bytes(pick(result, reference))
                totals.value_bytes[reference] = max(totals.value_bytes.get(reference, 0), size)
        return result

    def _now(self) -> float:
        if self._context.is_on_gpu:
            self._context.synchronize()
        return time.perf_counter()


@contextlib.contextmanager
def _around_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Not by hooks, which scripted modules refuse, and which turn torch's fused attention off."""
    attributes, forward = vars(module), module.forward
    had_its_own = "forward" in attributes
    attributes["forward"] = partial(wrapper, forward)
    yield
    if had_its_own:
        attributes["forward"] = forward
    else:
        attributes.pop("forward", None)


class _Allocations(TorchFunctionMode):
    """The most bytes that the results of torch's functions held at once."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        self.peak = self._held = 0
        self._seen = weakref.WeakSet(_storages_of(existing))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in _storages_of(result if isinstance(result, tuple | list) else [result]):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages_of(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
            with contextlib.suppress(NotImplementedError):  # as under vmap
                yield value.untyped_storage()
