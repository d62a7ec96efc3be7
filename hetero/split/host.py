"""The caller's side of one worker: it sends calls, and joins their answers to the local graph."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from hetero.actors.weights import TensorInfo
from hetero.adapters import adapt
from hetero.engine.autograd import attach
from hetero.errors import ConversionError, ModuleError, summarize
from hetero.split.attributes import Attributes, dotted, replaced
from hetero.split.calls import Answer, Call, Inventory
from hetero.split.hugging_face import is_idle_recorder
from hetero.split.modes import Modes
from hetero.split.proxies import make_stand_in
from hetero.split.shipping import Shipment
from hetero.split.stand_ins import Home, StandIn, no_data, plainly, readable, set_data
from hetero.split.store import Store
from hetero.split.team import explaining_absence

_CPU = torch.device("cpu")
_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Host:
    def __init__(
        self,
        store: Store,
        inventory: Inventory,
        dtype: torch.dtype | None = None,
        outer_dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype` the modules keep to it, and results are cast to the type around them.

        That is the type of the first floating input, or else `outer_dtype`.
        """
        self.store = store
        self.inventory = inventory
        self.dtype = dtype
        self._outer_dtype = outer_dtype
        self._outer_device = _CPU
        self._attributes = Attributes(inventory.modules, inventory.twins)
        self._lock = threading.RLock()

    def follow(self, change: Callable[[Tensor], Tensor]) -> None:
        """Take note of a cast or a move of the model around these modules."""
        probe = change(torch.empty(0, dtype=self._outer_dtype, device=self._outer_device))
        self._outer_dtype, self._outer_device = probe.dtype, probe.device

    def has_hooks_below(self, path: str) -> bool:
        below = [self.inventory.modules[each] for each in self.inventory.paths_under(path)[1:]]
        if below and any(getattr(torch_module, f"_global{table}") for table in _CALL_HOOKS):
            return True
        hooks = (
            hook for each in below for name in _CALL_HOOKS for hook in vars(each)[name].values()
        )
        return not all(map(is_idle_recorder, hooks))

    def call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = _Tape(self.store, path)
        modes = Modes.current(with_autocast=self.dtype is None)
        with self._lock:  # attributes must reach the worker in the order in which they changed
            self._check_buffers(path)
            changes = self._attributes.changes(self.inventory.paths_under(path), True)
            sent = self._ship(path, (args, kwargs, changes))
            inputs = [readable(tensor) for tensor in sent.tensors]
            with plainly():
                trainable = [each.requires_grad for each in self.inventory.parameters_under(path)]
            call = Call(tape.run, path, sent.data, inputs, modes, self.dtype, trainable)
            pending = self.store.team.send(self.store.address, "forward", call)
            self._attributes.note(changes)
        try:
            with explaining_absence():
                answer: Answer = pending.result()
        except BaseException:
            with self._lock:
                self._attributes.doubt(changes)
            raise
        return self._take_in(answer, tape.join(answer, inputs), inputs, sent, path)

    def _take_in(
        self, answer: Answer, outputs: list[Tensor], inputs: list[Tensor], sent: Shipment, path: str
    ) -> Any:
        """Repeat here all that the call changed, and give its result."""
        results, overwritten = outputs[: len(answer.tensors)], outputs[len(answer.tensors) :]
        for place, value in zip(answer.overwritten, overwritten, strict=True):
            _overwrite(sent.tensors[place], value, path)
        (result, refills, changes), _ = self.inventory.twins.receive(
            answer.data, self._brought_out(results, inputs), sent.tensors + sent.mutables
        )
        for target, contents in refills:
            contents.put_into(target)
        with self._lock:
            self._attributes.apply(changes)
            for name, (info, is_saved) in answer.buffers.items():
                self._reshape_buffer(name, info, is_saved)
        if answer.random_state is not None:
            torch.set_rng_state(answer.random_state)
        return result

    def _ship(self, path: str, value: Any) -> Shipment:
        try:
            return self.inventory.twins.ship(value)
        except Exception as error:
            raise ConversionError(
                f"an argument or attribute of {_label(path)} cannot cross to its worker "
                f"({summarize(error)}); use tensors, plain data and objects that can be pickled"
            ) from error

    def _brought_out(self, results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        """The adapter rule's way out: to the device and the type around the module."""
        floating = [each for each in inputs if each.is_floating_point()]
        device = (floating or inputs)[0].device if inputs else self._outer_device
        if self.dtype is None:
            return adapt(results, device)
        return adapt(results, device, floating[0].dtype if floating else self._outer_dtype)

    def _check_buffers(self, path: str) -> None:
        for each in self.inventory.paths_under(path):
            for key, buffer in self.inventory.modules[each]._buffers.items():
                if buffer is not None and not isinstance(buffer, StandIn):
                    raise replaced(dotted(each, key))

    def _reshape_buffer(self, name: str, info: TensorInfo | None, is_saved: bool) -> None:
        self.store.forget_shapes()
        path, _, key = name.rpartition(".")
        module: nn.Module = self.inventory.modules[path]
        buffer = None if info is None else no_data(*info, self._outer_device)
        if buffer is not None and (known := module._buffers.get(key)) is not None:
            set_data(known, buffer)
            return
        if buffer is not None:
            make_stand_in(buffer, Home(self.store, name))
        module.register_buffer(key, buffer, persistent=is_saved)


class _Tape:
    """The caller's claim on one call's activations. When the last output dies, so do they."""

    def __init__(self, store: Store, path: str) -> None:
        self.run = next(store.team.crew.ids)
        self._store = store
        self._path = path
        self._input_devices: list[torch.device] = []
        self._release = weakref.finalize(
            self, store.team.release_later(), (store.address, self.run)
        )

    def join(self, answer: Answer, inputs: list[Tensor]) -> list[Tensor]:
        """The answer's tensors, then the overwritten ones, as part of this process's graph."""
        outputs = [*answer.tensors, *answer.overwritten.values()]
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in outputs)):
            self._release.detach()
            return [each.detach() for each in outputs]
        reached = [inputs[place] for place in answer.differentiable]
        self._input_devices = [each.device for each in reached]
        return attach(reached, outputs, self)

    def __call__(
        self, gradients: Sequence[Tensor | None], reaches_weights: bool, keeps_graph: bool
    ) -> list[Tensor | None]:
        if all(gradient is None for gradient in gradients):
            return [None] * len(self._input_devices)
        if not self._release.alive:
            raise ModuleError(
                f"{_label(self._path)} freed this call's activations in an earlier backward; pass "
                "retain_graph=True to that one, or add the outputs up and call backward once"
            )
        if not keeps_graph:
            self._release.detach()
        results = self._store.call(
            "backward", self.run, list(gradients), reaches_weights, keeps_graph
        )
        return [adapt(*pair) for pair in zip(results, self._input_devices, strict=True)]


def _overwrite(argument: Tensor, value: Tensor, path: str) -> None:
    if argument.shape != value.shape:
        raise ModuleError(
            f"{_label(path)} changed the shape of an argument in place, which cannot be copied "
            "back; return the reshaped tensor instead"
        )
    # A leaf that needs a gradient can only have been changed outside autograd.
    is_leaf = argument.is_leaf and argument.requires_grad
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
        argument.copy_(value)


def _label(path: str) -> str:
    return f"module '{path}'" if path else "the remote module"
