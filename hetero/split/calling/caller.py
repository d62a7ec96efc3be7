"""The caller's side of one worker: it sends calls, and joins their answers to the local graph."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from hetero.adapters import adapt
from hetero.errors import ConversionError, HeteroError, summarize
from hetero.runtime.autograd import attach
from hetero.runtime.derived_results import separated
from hetero.split.calling.aliases import refuse_overlap
from hetero.split.calling.host import ModuleHost
from hetero.split.calling.limits import (
    SoleUse,
    refuse_saved_tensor_hooks,
    refuse_transforms,
)
from hetero.split.calling.messages import (
    Answer,
    Backward,
    BufferState,
    Call,
    Gradients,
    Inventory,
    ModuleState,
    info_of,
)
from hetero.split.calling.mirror_slot import MirrorSlot
from hetero.split.calling.modes import Modes, random_state, set_random_state
from hetero.split.results.held import HeldTensors
from hetero.split.results.kept_results import Claim, KeptResults
from hetero.split.sharing.attributes import Attributes, Change, dotted, replaced
from hetero.split.sharing.hugging_face import is_idle_recorder
from hetero.split.sharing.pickling import Pickled
from hetero.split.weights.empty_tensors import no_data, plainly, set_data
from hetero.split.weights.remote_tensors import Location, RemoteTensor, make_remote_tensor, readable
from hetero.split.weights.remote_weights import RemoteWeights
from hetero.storage.state_dicts import Source, copy
from hetero.worker.calls import Pending
from hetero.worker.torch_settings import current_settings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_CPU = torch.device("cpu")
_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks = attrgetter(*_CALL_HOOKS)
_global_hooks = attrgetter(*[f"_global{table}" for table in _CALL_HOOKS])


class ModuleCaller:
    def __init__(
        self,
        weights: RemoteWeights,
        results: KeptResults,
        inventory: Inventory,
        dtype: torch.dtype | None = None,
        outer_dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype` the modules keep to it, and results are cast to the type around them.

        That is the type of the first floating input, or else `outer_dtype`.
        """
        self.weights = weights
        self.results = results
        self.inventory = inventory
        self.dtype = dtype
        self._outer_dtype = outer_dtype
        self._outer_device = _CPU
        self._attributes = Attributes(inventory.modules, inventory.shared)
        self.mirror = MirrorSlot(results, weights.address)
        self._lock = threading.RLock()
        self._has_warned = False

    def follow(self, change: Callable[[Tensor], Tensor]) -> None:
        """Take note of a cast or a move of the model around these modules."""
        probe = change(torch.empty(0, dtype=self._outer_dtype, device=self._outer_device))
        self._outer_dtype, self._outer_device = probe.dtype, probe.device

    def has_hooks_below(self, path: str) -> bool:
        below = self.inventory.modules_under(path)[1:]
        if below and any(_global_hooks(torch_module)):
            return True
        tables = filter(None, chain.from_iterable(map(_hooks, below)))
        return not all(is_idle_recorder(hook) for table in tables for hook in table.values())

    def caches_parametrizations(self, path: str) -> bool:
        """Under `parametrize.cached()` a weight is computed once, and the cache is the caller's."""
        if not parametrize._cache_enabled:
            return False
        return any(map(parametrize.is_parametrized, self.inventory.modules[path].modules()))

    def warn_of_wrapper(self, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "'%s' was wrapped after it moved, so the modules around it now run in the caller; "
                "add adapters before hetero.distribute, and they run on the worker",
                name,
            )

    def call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = _Tape(self, path)
        modes = Modes.current(with_autocast=self.dtype is None)
        given = [*args, *kwargs.values()]
        claims: list[Claim] = []  # so that no other thread's read frees what this call names
        held = self.mirror.take(given, claims, modes)
        mirrored = [*held.mirror.tensors, *held.mirror.objects] if held else []
        with self._lock:  # attributes must reach the worker in the order in which they changed
            self._check_buffers(path)
            changes = self._attributes.changes(self.inventory.paths_under(path), True)
            sent = self._ship(path, (args, kwargs, changes), mirrored)
            refuse_transforms(sent.tensors, _label(path))
            inputs = [readable(tensor) for tensor in sent.tensors]
            trainable = self.trainable_under(path)
            if modes.has_grad and (any(trainable) or any(each.requires_grad for each in inputs)):
                refuse_saved_tensor_hooks(_label(path))
            self.weights.workers.note_use(self.inventory.parameters_under(path))
            self.weights.workers.forwards += modes.has_grad
            self.results.note_passed_to(self.weights.address, inputs if modes.has_grad else given)
            call = Call(
                tape.run,
                path,
                sent.data,
                [self.results.to_send(each, claims) for each in inputs],
                modes,
                self.dtype,
                trainable,
                self.results.keeping(path, "forward"),
                held.claim.handle if held else None,
            )
            self.weights.workers.make_room(self.weights.address)
            pending = self.weights.send(ModuleHost.forward, call)
            self._attributes.note(changes)
        answer = self._await(pending, changes, tape.run)
        known = sent.tensors + mirrored + sent.mutables
        result, changed = self._take_in(answer, tape, inputs, known, path)
        if answer.mirrored is not None:
            self.mirror.put(answer.mirrored, held, given, changed, modes)
        return result

    def trainable_under(self, path: str) -> list[bool]:
        with plainly():
            return [each.requires_grad for each in self.inventory.parameters_under(path)]

    def backward(self, call: Backward, runs_user_code: bool) -> Gradients:
        """A hook, or a checkpoint that repeats the forward, sees the attributes as they are now."""
        self.weights.workers.make_room(self.weights.address)
        with self._lock:
            changes = self._attributes.changes(self.inventory.paths_under(call.path))
            before = None
            if changes or runs_user_code:
                sent = self._ship(call.path, changes)
                tensors = [readable(each) for each in sent.tensors]
                before = ModuleState(sent.data, tensors, random_state(), {})
            pending = self.weights.send(ModuleHost.backward, call, before)
            self._attributes.note(changes)
        gradients = self._await(pending, changes, None)
        if (after := gradients.module_state) is None:
            return gradients
        tensors = adapt([each.detach() for each in after.tensors], self._outer_device)
        changes, _ = self.inventory.shared.receive(after.data, tensors)
        self._catch_up(changes, after.buffers, after.random_state)
        return gradients

    def start_again(self, saved: Source) -> None:
        """On a new worker, which has the modules as they were when they moved."""
        weights, parameters = self.weights, self.inventory.parameters
        self.mirror.clear()
        weights.exports.clear()
        infos = saved.describe() | {name: info_of(each) for name, each in parameters.items()}
        unsaved = [
            dotted(path, key)
            for path, module in self.inventory.modules.items()
            for key in module._non_persistent_buffers_set
        ]
        self._catch_up([], weights.call(ModuleHost.make_room, infos, unsaved), None)
        self._attributes.doubt_all()
        weights.forget_shapes()
        copy(saved, weights.state)

    def _await(self, pending: Pending[Result], changes: list[Change], run: int | None) -> Result:
        try:
            with self.weights.workers.explaining_absence():
                return pending.wait()
        except BaseException:
            with self._lock:
                self._attributes.doubt(changes)
            if run is not None:
                with contextlib.suppress(HeteroError):
                    self.weights.workers.caller.call(
                        self.weights.address, HeldTensors.drop_results, run
                    )
            raise

    def _take_in(
        self, answer: Answer, tape: "_Tape", inputs: list[Tensor], known: list[Any], path: str
    ) -> tuple[Any, list[Any]]:
        """Repeat here all that the call changed. Gives its result, and the objects it changed.

        `known` is what the answer may name by number, the call's tensors first.
        """
        device, dtype = self._surroundings(inputs)
        tensors = [
            self.results.tensor(each, device, (path, "forward", place))
            for place, each in enumerate(answer.tensors)
        ]
        for place in answer.thawed:
            inputs[place].requires_grad_()
        outputs = tape.join(answer, inputs, [*tensors, *answer.overwritten.values()])
        results, overwritten = outputs[: len(answer.tensors)], outputs[len(answer.tensors) :]
        for place in answer.overwritten:
            refuse_overlap(inputs, place, _label(path))
        for place, value in zip(answer.overwritten, overwritten, strict=True):
            _overwrite(known[place], value)
        for place in answer.retaining:
            inputs[place].retain_grad()
        results = separated(
            [adapt(each, device, dtype) for each in results], answer.sources, _label(path)
        )
        tape.keeping = [weakref.ref(results[place]) for place in answer.keeping]
        (result, refills, changes), _ = self.inventory.shared.receive(answer.data, results, known)
        for target, contents in refills:
            contents.put_into(target)
        self._catch_up(changes, answer.buffers, answer.random_state)
        return result, [target for target, _ in refills]

    def _catch_up(
        self, changes: list[Change], buffers: dict[str, BufferState], drawn_to: bytes | None
    ) -> None:
        with self._lock:
            self._attributes.apply(changes)
            for name, state in buffers.items():
                self._update_buffer(name, state)
        if drawn_to is not None:
            set_random_state(drawn_to)

    def _ship(self, path: str, value: Any, also: Sequence[Any] = ()) -> Pickled:
        try:
            return self.inventory.shared.ship(value, also)
        except Exception as error:
            raise ConversionError(
                f"an argument or attribute of {_label(path)} cannot cross to its worker "
                f"({summarize(error)}); use tensors, plain data and objects that can be pickled"
            ) from error

    def _surroundings(self, inputs: list[Tensor]) -> tuple[torch.device, torch.dtype | None]:
        """The device and the type to which the adapter rule brings results."""
        floating = [each for each in inputs if each.is_floating_point()]
        device = (floating or inputs)[0].device if inputs else self._outer_device
        if self.dtype is None:
            return device, None
        return device, floating[0].dtype if floating else self._outer_dtype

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
        workers = caller.weights.workers
        self.run = next(workers.caller.ids)
        self.keeping: list[weakref.ref[Tensor]] = []
        self._caller = caller
        self._path = path
        self._input_devices: list[torch.device] = []
        self._runs_user_code = False
        self._sole_uses: dict[int, SoleUse] = {}  # by the input's place among the gradients
        self._release = weakref.finalize(
            self, workers.caller.release_later, self.run, caller.weights.address
        )

    def join(self, answer: Answer, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """The answer's tensors, then the overwritten ones, as part of this process's graph."""
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in outputs)):
            self._release.detach()
            return [each.detach() if each.requires_grad else each for each in outputs]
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
        kept, claims, weights = self._caller.results, list[Claim](), self._caller.weights
        kept.note_passed_to(weights.address, gradients)
        weights.workers.await_turn(self._caller.inventory.parameters_under(self._path))
        found = self._caller.backward(
            Backward(
                self.run,
                self._path,
                [
                    None if each is None else kept.to_send(readable(each), claims)
                    for each in gradients
                ],
                reaches_weights,
                keeps_graph,
                torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled(),
                current_settings(),
                kept.keeping(self._path, "backward"),
                self._caller.trainable_under(self._path),
            ),
            self._runs_user_code,
        )
        if not keeps_graph:
            self._release.detach()
        for watched, gradient in zip(self.keeping, found.of_results, strict=True):
            if (result := watched()) is not None and gradient is not None:
                result.grad = adapt(gradient, result.device, result.dtype)
        results = [
            None if each is None else adapt(kept.tensor(each, to, (self._path, "backward", at)), to)
            for at, (each, to) in enumerate(zip(found.of_inputs, self._input_devices, strict=True))
        ]
        for place, use in self._sole_uses.items():
            gradient = results[place]
            use.gradient = None if gradient is None else gradient.clone()
        return results


def _overwrite(argument: Tensor, value: Tensor) -> None:
    # A leaf that needs a gradient can only have been changed outside autograd.
    is_leaf = argument.is_leaf and argument.requires_grad
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
        argument.copy_(value)


def _label(path: str) -> str:
    return f"module '{path}'" if path else "the remote module"
