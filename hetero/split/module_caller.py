"""The caller's side of one worker: it sends calls, and joins their answers to the local graph."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from hetero.adapters import adapt
from hetero.errors import ConversionError, ModuleError, summarize
from hetero.runtime.autograd import attach
from hetero.runtime.waiting import Waiter
from hetero.split.attributes import Attributes, Change, dotted, replaced
from hetero.split.autograd_limits import (
    SoleUse,
    refuse_saved_tensor_hooks,
    refuse_transforms,
    separated,
)
from hetero.split.empty_tensors import no_data, plainly, set_data
from hetero.split.hugging_face import is_idle_recorder
from hetero.split.messages import (
    Answer,
    Backward,
    BufferState,
    Call,
    Gradients,
    Inventory,
    ModuleState,
)
from hetero.split.modes import Modes
from hetero.split.module_host import ModuleHost
from hetero.split.pickling import Pickled
from hetero.split.remote_tensors import Location, RemoteTensor, make_remote_tensor, readable
from hetero.split.remote_weights import RemoteWeights
from hetero.worker.torch_settings import current_settings

Result = TypeVar("Result")

_CPU = torch.device("cpu")
_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class ModuleCaller:
    def __init__(
        self,
        weights: RemoteWeights,
        inventory: Inventory,
        dtype: torch.dtype | None = None,
        outer_dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype` the modules keep to it, and results are cast to the type around them.

        That is the type of the first floating input, or else `outer_dtype`.
        """
        self.weights = weights
        self.inventory = inventory
        self.dtype = dtype
        self._outer_dtype = outer_dtype
        self._outer_device = _CPU
        self._attributes = Attributes(inventory.modules, inventory.shared)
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

    def caches_parametrizations(self, path: str) -> bool:
        """Under `parametrize.cached()` a weight is computed once, and the cache is the caller's."""
        if not parametrize._cache_enabled:
            return False
        return any(map(parametrize.is_parametrized, self.inventory.modules[path].modules()))

    def call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = _Tape(self, path)
        modes = Modes.current(with_autocast=self.dtype is None)
        with self._lock:  # attributes must reach the worker in the order in which they changed
            self._check_buffers(path)
            changes = self._attributes.changes(self.inventory.paths_under(path), True)
            sent = self._ship(path, (args, kwargs, changes))
            refuse_transforms(sent.tensors, _label(path))
            inputs = [readable(tensor) for tensor in sent.tensors]
            with plainly():
                trainable = [each.requires_grad for each in self.inventory.parameters_under(path)]
            if modes.has_grad and (any(trainable) or any(each.requires_grad for each in inputs)):
                refuse_saved_tensor_hooks(_label(path))
            call = Call(tape.run, path, sent.data, inputs, modes, self.dtype, trainable)
            pending = self.weights.send(ModuleHost.forward, call)
            self._attributes.note(changes)
        answer = self._await(pending, changes)
        return self._take_in(answer, tape, inputs, sent, path)

    def backward(self, call: Backward, runs_user_code: bool) -> Gradients:
        """Only the user's own code can tell attributes and random numbers, so only it gets them."""
        if not runs_user_code:
            return self.weights.call(ModuleHost.backward, call, None)
        with self._lock:
            changes = self._attributes.changes(self.inventory.paths_under(call.path))
            sent = self._ship(call.path, changes)
            tensors = [readable(each) for each in sent.tensors]
            before = ModuleState(sent.data, tensors, torch.get_rng_state(), {})
            pending = self.weights.send(ModuleHost.backward, call, before)
            self._attributes.note(changes)
        gradients = self._await(pending, changes)
        after = gradients.module_state
        assert after is not None
        tensors = adapt([each.detach() for each in after.tensors], self._outer_device)
        changes, _ = self.inventory.shared.receive(after.data, tensors)
        self._catch_up(changes, after.buffers, after.random_state)
        return gradients

    def _await(self, pending: Waiter[Result], changes: list[Change]) -> Result:
        try:
            with self.weights.workers.explaining_absence():
                return pending.wait()
        except BaseException:
            with self._lock:
                self._attributes.doubt(changes)
            raise

    def _take_in(
        self, answer: Answer, tape: "_Tape", inputs: list[Tensor], sent: Pickled, path: str
    ) -> Any:
        """Repeat here all that the call changed, and give its result."""
        for place in answer.thawed:
            inputs[place].requires_grad_()
        outputs = tape.join(answer, inputs)
        results, overwritten = outputs[: len(answer.tensors)], outputs[len(answer.tensors) :]
        for place, value in zip(answer.overwritten, overwritten, strict=True):
            _overwrite(sent.tensors[place], value, path)
        for place in answer.retaining:
            inputs[place].retain_grad()
        results = separated(self._brought_out(results, inputs), answer.sources, _label(path))
        tape.keeping = [weakref.ref(results[place]) for place in answer.keeping]
        (result, refills, changes), _ = self.inventory.shared.receive(
            answer.data, results, sent.tensors + sent.mutables
        )
        for target, contents in refills:
            contents.put_into(target)
        self._catch_up(changes, answer.buffers, answer.random_state)
        return result

    def _catch_up(
        self, changes: list[Change], buffers: dict[str, BufferState], random_state: Tensor | None
    ) -> None:
        with self._lock:
            self._attributes.apply(changes)
            for name, state in buffers.items():
                self._update_buffer(name, state)
        if random_state is not None:
            torch.set_rng_state(random_state)

    def _ship(self, path: str, value: Any) -> Pickled:
        try:
            return self.inventory.shared.ship(value)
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
                if buffer is not None and not isinstance(buffer, RemoteTensor):
                    raise replaced(dotted(each, key))

    def _update_buffer(self, name: str, state: BufferState) -> None:
        self.weights.forget_shapes()
        path, _, key = name.rpartition(".")
        module: nn.Module = self.inventory.modules[path]
        known: Any = module._buffers.get(key)
        buffer = None if state.info is None else no_data(*state.info, self._outer_device)
        if buffer is not None and known is not None and state.replaced is None:
            set_data(known, buffer)
            known.location.has_graph = state.has_graph
            return
        if buffer is not None:
            make_remote_tensor(buffer, Location(self.weights, name, has_graph=state.has_graph))
        module._buffers[key] = buffer
        unsaved = module._non_persistent_buffers_set
        (unsaved.discard if state.is_saved else unsaved.add)(key)
        if state.replaced is not None:  # whoever kept the old buffer goes on seeing the old one
            reference = self.weights.reference(name, state.replaced)
            if isinstance(known, RemoteTensor) and (other_name := self._name_of(known)):
                known.location.name = other_name
            elif isinstance(known, RemoteTensor):
                known.location.reference = reference

    def _name_of(self, buffer: Tensor) -> str | None:
        """Only a buffer that moved with the model can have a second name."""
        modules = self.inventory.modules.items() if buffer in self.inventory.shared else ()
        for path, module in modules:
            for key, each in module._buffers.items():
                if each is buffer:
                    return dotted(path, key)
        return None


class _Tape:
    """The caller's claim on one call's activations. When the last output dies, so do they."""

    def __init__(self, caller: ModuleCaller, path: str) -> None:
        driver = caller.weights.workers.driver
        self.run = next(driver.workers.ids)
        self.keeping: list[weakref.ref[Tensor]] = []
        self._caller = caller
        self._path = path
        self._input_devices: list[torch.device] = []
        self._runs_user_code = False
        self._sole_uses: dict[int, SoleUse] = {}  # by the input's place among the gradients
        self._release = weakref.finalize(
            self, driver.dispatcher.release_later, self.run, caller.weights.address
        )

    def join(self, answer: Answer, inputs: list[Tensor]) -> list[Tensor]:
        """The answer's tensors, then the overwritten ones, as part of this process's graph."""
        outputs = [*answer.tensors, *answer.overwritten.values()]
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in outputs)):
            self._release.detach()
            return [each.detach() for each in outputs]
        reached = [inputs[place] for place in answer.differentiable]
        self._input_devices = [each.device for each in reached]
        self._runs_user_code = answer.runs_user_code
        for place in answer.hooked:
            use = SoleUse(inputs[place], _label(self._path))
            weakref.finalize(self, use.handle.remove)
            if place in answer.differentiable:
                self._sole_uses[answer.differentiable.index(place)] = use
        return attach(reached, outputs, self)

    def __call__(
        self, gradients: Sequence[Tensor | None], reaches_weights: bool, keeps_graph: bool
    ) -> list[Tensor | None]:
        if all(gradient is None for gradient in gradients):
            return [None] * len(self._input_devices)
        refuse_transforms(gradients, _label(self._path))
        # The worker takes one backward at a time, so it alone can tell which of two came too late.
        found = self._caller.backward(
            Backward(
                self.run,
                self._path,
                [None if each is None else readable(each) for each in gradients],
                reaches_weights,
                keeps_graph,
                torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled(),
                current_settings(),
            ),
            self._runs_user_code,
        )
        if not keeps_graph:
            self._release.detach()
        for kept, gradient in zip(self.keeping, found.of_results, strict=True):
            if (result := kept()) is not None and gradient is not None:
                result.grad = adapt(gradient, result.device, result.dtype)
        results = [adapt(*pair) for pair in zip(found.of_inputs, self._input_devices, strict=True)]
        for place, use in self._sole_uses.items():
            use.gradient = None if results[place] is None else results[place].clone()
        return results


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
