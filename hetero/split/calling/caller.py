"""The caller's side of a call: it sends the arguments, and repeats here what the call changed."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from hetero import compat
from hetero.adapters import adapt
from hetero.errors import ConversionError, HeteroError, summarize
from hetero.runtime.derived_results import separated
from hetero.spec.device_maps import dotted
from hetero.split.calling.host import ModuleHost
from hetero.split.calling.limits import refuse_overlap, refuse_saved_tensor_hooks, refuse_transforms
from hetero.split.calling.messages import (
    Answer,
    Backward,
    Forward,
    Given,
    Surroundings,
    decode_answer,
    decode_gradients,
    encode,
    from_slots,
    to_slots,
    values_in,
)
from hetero.split.calling.mirror import MirrorSlot
from hetero.split.calling.randomness import random_state, set_random_state
from hetero.split.calling.tape import Tape
from hetero.split.results.held import HeldTensors, info_of
from hetero.split.results.kept_results import Claim, KeptResults, Maker
from hetero.split.sharing.attributes import Attributes, Change
from hetero.split.sharing.hugging_face import is_idle_recorder
from hetero.split.sharing.inventory import Callee, Inventory
from hetero.split.sharing.pickling import Pickled
from hetero.split.weights.buffers import refuse_local_buffers, update_buffers
from hetero.split.weights.hosted import BufferState, HostedWeights
from hetero.split.weights.remote_tensors import readable
from hetero.split.weights.remote_weights import RemoteWeights
from hetero.storage.state_dicts import Source, copy
from hetero.worker.torch_settings import current_settings

logger = logging.getLogger(__name__)

_requires_grad = attrgetter("requires_grad")


class ModuleCaller:
    """Calls the modules of one worker."""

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
        self.mirror = MirrorSlot(results, weights.address)
        self._workers, self._address = weights.workers, weights.address
        self._outer_dtype = outer_dtype
        self._outer_device = torch.device("cpu")
        self._attributes = Attributes(inventory)
        self._sent_random_state: bytes | None = None
        self._lock = threading.RLock()  # changes must reach the worker in the order of their making
        self._has_warned = False

    def call(self, callee: Callee, calls: tuple[Given, ...]) -> Any:
        """Each of the callee's modules but the first also gets the result of the one before."""
        workers, results = self._workers, self.results
        call_id, has_grad = next(workers.caller.ids), torch.is_grad_enabled()
        in_inference_mode = torch.is_inference_mode_enabled()
        tape = Tape(call_id, callee, self.weights, self._backward) if has_grad else None
        given = values_in(calls)
        claims: list[Claim] = []  # so that no other thread's read frees what this call names
        mirror = self.mirror.take(given, claims, has_grad, in_inference_mode)
        mirrored = mirror.contents() if mirror else []
        changes, pending = list[Change](), None
        try:
            with self._lock:
                if callee.has_buffers():
                    refuse_local_buffers(callee)
                changes = self._attributes.changes(callee, with_graphs=True)
                sent = self._pickle(callee, (calls, changes), mirrored)
                refuse_transforms(sent.tensors, callee.label)
                inputs = [t if type(t) is Tensor else readable(t) for t in sent.tensors]
                trainable = _trainable(callee)
                if has_grad:
                    if any(trainable) or any(map(_requires_grad, inputs)):
                        refuse_saved_tensor_hooks(callee.label)
                    workers.note_use(callee.parameters)
                    workers.forwards += 1
                results.note_passed_to(self._address, inputs if has_grad else given)
                beside: list[Tensor] = []
                message = Forward(
                    call_id,
                    callee.paths,
                    sent.data,
                    to_slots([results.to_send(tensor, claims) for tensor in inputs], beside),
                    trainable,
                    results.rule_for((callee.paths, "forward")),
                    current_settings(),
                    torch.get_default_dtype(),
                    has_grad=has_grad,
                    in_inference_mode=in_inference_mode,
                    has_all_cores=workers.has_all_cores(self._address),
                    mirror=mirror.claim.handle if mirror else None,
                    random_state=self._new_random_state(),
                    dtype=self.dtype,
                )
                workers.make_room(self._address)
                pending = workers.send(self._address, ModuleHost.forward, encode(message), *beside)
                if changes:
                    self._attributes.mark_sent(changes)
            encoded, buffers, *beside = pending.wait()
        except BaseException:
            self._give_up(changes, None if pending is None else call_id)
            with workers.explaining_absence():
                raise
        answer = decode_answer(encoded)
        tensors = self._results_of(answer, beside, callee, sent.tensors + mirrored, inputs, tape)
        known = sent.tensors + mirrored + sent.mutables
        (result, refills, changes), _ = self.inventory.shared.receive(
            answer.pickled, tensors, known
        )
        for target, contents in refills:
            contents.put_into(target)
        if changes or buffers or answer.random_state:
            self._repeat(changes, buffers, answer.random_state)
        if answer.mirrored is not None:
            changed = [target for target, _ in refills]
            self.mirror.put(answer.mirrored, mirror, given, changed, in_inference_mode)
        return result

    def must_run_here(self, callee: Callee, with_own_hooks: bool = False) -> bool:
        """Hooks are the caller's code, so the calls that they watch must start from here.

        Likewise, under `parametrize.cached()` a weight is computed once, in the caller's cache.
        """
        modules = list(callee.modules.values())
        if compat.caches_parametrizations() and any(map(parametrize.is_parametrized, modules)):
            return True
        watched = modules if with_own_hooks else modules[1:]
        if watched and compat.has_global_hooks():
            return True
        for table in filter(None, chain.from_iterable(map(compat.call_hooks_of, watched))):
            if not all(map(is_idle_recorder, table.values())):
                return True
        return False

    def follow(self, change: Callable[[Tensor], Tensor]) -> None:
        """Take note of a cast or a move of the model around these modules."""
        probe = change(torch.empty(0, dtype=self._outer_dtype, device=self._outer_device))
        self._outer_dtype, self._outer_device = probe.dtype, probe.device

    def warn_of_wrapper(self, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "'%s' was wrapped after it moved, so the modules around it now run in the caller; "
                "add adapters before hetero.distribute, and they run on the worker",
                name,
            )

    def start_again(self, saved: Source) -> None:
        """On a new worker, which has the modules as they were when they moved."""
        weights, parameters = self.weights, self.inventory.parameters
        self.mirror.clear()
        weights.exports.clear()
        infos = saved.describe() | {name: info_of(weight) for name, weight in parameters.items()}
        unsaved = [
            dotted(path, key)
            for path, module in self.inventory.modules.items()
            for key in module._non_persistent_buffers_set
        ]
        self._repeat([], weights.call(HostedWeights.allocate, infos, unsaved), None)
        self._attributes.mark_all_unsent()
        self._sent_random_state = None
        weights.forget_shapes()
        copy(saved, weights.state)

    def _results_of(
        self,
        answer: Answer,
        beside: list[Tensor],
        callee: Callee,
        arguments: list[Any],
        inputs: list[Tensor],
        tape: Tape | None,
    ) -> list[Tensor]:
        """The answer's tensors, in this process's graph. Arguments get their new values too."""
        first = next((t for t in inputs if t.is_floating_point()), None)
        device = (
            self._outer_device if not inputs else (inputs[0] if first is None else first).device
        )
        dtype = self.dtype and (self._outer_dtype if first is None else first.dtype)
        outputs = [
            self.results.tensor(result, device, ((callee.paths, "forward"), place))
            for place, result in enumerate(from_slots(answer.tensors, beside))
        ]
        count, recorded = len(outputs), answer.recorded
        outputs += map(beside.__getitem__, answer.overwritten.values())
        for place in answer.unfrozen:
            inputs[place].requires_grad_()
        if tape is not None and recorded is not None:
            outputs = tape.join(recorded, inputs, outputs)
        else:
            outputs = [output.detach() if output.requires_grad else output for output in outputs]
        if answer.overwritten:
            for place in answer.overwritten.keys() & range(len(inputs)):  # not those of a mirror
                refuse_overlap(inputs, place, callee.label)
            for place, value in zip(answer.overwritten, outputs[count:], strict=True):
                _overwrite(arguments[place], value)
        tensors = [adapt(output, device, dtype) for output in outputs[:count]]
        if tape is not None and recorded is not None:
            for place in recorded.retained:
                inputs[place].retain_grad()
            if recorded.sources:
                tensors = separated(tensors, recorded.sources, callee.label)
            tape.watch([tensors[place] for place in recorded.results_with_grad])
        return tensors

    def _backward(
        self, tape: Tape, gradients: Sequence[Tensor | None], reaches_weights: bool, keeps: bool
    ) -> tuple[list[Any], list[Any]]:
        """The gradients of the call's inputs, and those of its results that retain theirs."""
        callee, workers, results = tape.callee, self._workers, self.results
        refuse_transforms(gradients, callee.label)
        results.note_passed_to(self._address, gradients)
        workers.await_earlier_gradients(callee.parameters)
        claims, beside = list[Claim](), list[Tensor]()
        maker: Maker = callee.paths, "backward"
        given = [None if g is None else results.to_send(readable(g), claims) for g in gradients]
        message = Backward(
            tape.call_id,
            callee.paths,
            to_slots(given, beside),
            _trainable(callee),
            results.rule_for(maker),
            current_settings(),
            reaches_weights,
            keeps,
            torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled(),
        )
        changes: list[Change] = []
        workers.make_room(self._address)
        try:
            with self._lock:
                changes, before = self._attributes.changes(callee), None
                # A hook, or a checkpoint that repeats the forward, sees attributes as they are now.
                if changes or tape.runs_user_code:
                    sent = self._pickle(callee, changes)
                    tensors = list(map(readable, sent.tensors))
                    before = Surroundings(sent.data, tensors, random_state(), {})
                encoded = encode(message)
                pending = workers.send(self._address, ModuleHost.backward, encoded, before, *beside)
                self._attributes.mark_sent(changes)
            encoded, after, *beside = pending.wait()
        except BaseException:
            self._give_up(changes, None)
            with workers.explaining_absence():
                raise
        if after is not None:
            tensors = adapt([tensor.detach() for tensor in after.tensors], self._outer_device)
            changes, _ = self.inventory.shared.receive(after.pickled, tensors)
            self._repeat(changes, after.buffers, after.random_state)
        found = decode_gradients(encoded)
        pairs = zip(from_slots(found.of_inputs, beside), tape.input_devices, strict=True)
        of_inputs = [
            None if gradient is None else adapt(results.tensor(gradient, to, (maker, at)), to)
            for at, (gradient, to) in enumerate(pairs)
        ]
        return of_inputs, from_slots(found.of_results, beside)

    def _new_random_state(self) -> bytes | None:
        if (state := random_state()) == self._sent_random_state:
            return None
        self._sent_random_state = state
        return state

    def _give_up(self, changes: list[Change], call_id: int | None) -> None:
        """A call failed or was interrupted, so what it carried may or may not have arrived."""
        with self._lock:
            self._attributes.mark_unsent(changes)
            self._sent_random_state = None
        if call_id is not None:
            with contextlib.suppress(HeteroError):
                self._workers.caller.call(self._address, HeldTensors.drop_results, call_id)

    def _repeat(
        self, changes: list[Change], buffers: dict[str, BufferState] | None, state: bytes | None
    ) -> None:
        """What the worker did to its attributes, its buffers and its random generator."""
        with self._lock:
            self._attributes.apply(changes)
            if buffers:
                update_buffers(buffers, self.inventory, self.weights, self._outer_device)
        if state is not None:
            set_random_state(state)

    def _pickle(self, callee: Callee, value: Any, also: Sequence[Any] = ()) -> Pickled:
        try:
            return self.inventory.shared.ship(value, also)
        except Exception as error:
            raise ConversionError(
                f"an argument or attribute of {callee.label} cannot cross to its worker "
                f"({summarize(error)}); use tensors, plain data and objects that can be pickled"
            ) from error


def _trainable(callee: Callee) -> list[bool]:
    with compat.as_plain_tensors():
        return list(map(_requires_grad, callee.parameters))


def _overwrite(argument: Tensor, value: Tensor) -> None:
    # A leaf that needs a gradient can only have been changed outside autograd.
    is_leaf = argument.is_leaf and argument.requires_grad
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
        argument.copy_(value)
