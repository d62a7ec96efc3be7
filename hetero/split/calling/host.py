"""The worker's side of a call: it runs the real modules, and tells all that they changed."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hetero.adapters import adapt
from hetero.errors import ConversionError, HeteroError, ModuleError, summarize
from hetero.split.calling.activations import Activations
from hetero.split.calling.arguments import Arguments
from hetero.split.calling.messages import (
    Answer,
    Forward,
    Given,
    Gradients,
    Mirrored,
    Surroundings,
    decode_backward,
    decode_forward,
    encode,
    from_slots,
    to_slots,
    values_in,
)
from hetero.split.calling.mirror import Mirror
from hetero.split.calling.randomness import CallersGenerator, random_state, set_random_state
from hetero.split.results.held import HeldTensors
from hetero.split.results.kept_tensors import Kept, KeptTensor
from hetero.split.sharing.attributes import Attributes
from hetero.split.sharing.changes import Contents, Snapshot
from hetero.split.sharing.hugging_face import prepare_recording
from hetero.split.sharing.inventory import Callee, Inventory
from hetero.split.sharing.pickling import Pickled
from hetero.split.weights.hosted import HostedWeights
from hetero.worker.calls import runs_modules
from hetero.worker.gpu_modules import guarding
from hetero.worker.state.dry_run import dry_run
from hetero.worker.threads.choosing import stop_idle_threads
from hetero.worker.torch_settings import autocast_in
from hetero.worker.worker import Worker

_AS_IT_IS = nullcontext()


def host_modules(worker: Worker, roots: Mapping[str, nn.Module]) -> None:
    """From now on the worker answers calls of these modules, and questions about their weights."""
    inventory, held = Inventory(roots), HeldTensors(worker)
    weights = HostedWeights(inventory, held, worker.context.device)
    for part in (held, weights, ModuleHost(worker, inventory, held, weights)):
        worker.add_part(part)


class ModuleHost:
    def __init__(
        self, worker: Worker, inventory: Inventory, held: HeldTensors, weights: HostedWeights
    ) -> None:
        prepare_recording(inventory.modules.values())
        self._context, self._device = worker.context, worker.context.device
        self._inventory = inventory
        self._held = held
        self._weights = weights
        self._attributes = Attributes(inventory)
        self._generator = CallersGenerator()
        self._has_hooks = False  # a forward has registered one, which may outlast its call
        self._running = ""  # the path of the module that an error belongs to

    @runs_modules
    def forward(self, encoded: bytes, *beside: Tensor) -> list[Any]:
        """Gives the encoded `Answer`, the buffers that changed, and the tensors beside it."""
        call = decode_forward(encoded)
        if call.random_state is not None:
            self._generator.follow(call.random_state)
        callee, self._running = self._inventory.callee(call.paths), call.paths[0]
        self._context.settings.follow(call.settings)
        try:
            with torch.set_grad_enabled(True) if call.has_grad else _AS_IT_IS:
                return self._answer(call, callee, from_slots(call.tensors, beside))
        except HeteroError:
            raise
        except Exception as error:
            raise self._failure(error) from error

    @runs_modules
    def backward(self, encoded: bytes, before: Surroundings | None, *beside: Tensor) -> list[Any]:
        """Gives the encoded `Gradients`, the surroundings afterwards, and the tensors."""
        call, held = decode_backward(encoded), self._context.held
        callee, self._running = self._inventory.callee(call.paths), call.paths[0]
        if call.id not in held:
            raise ModuleError(
                f"{self._label()} freed this call's activations in an earlier backward; pass "
                "retain_graph=True to that one, or add the outputs up and call backward once"
            )
        self._context.settings.follow(call.settings)
        self._context.choose_threads(is_inference=False)
        _set_trainable(callee, call.trainable)
        activations: Activations = held[call.id] if call.keeps_graph else held.pop(call.id)
        if before is not None:
            tensors = adapt([tensor.detach() for tensor in before.tensors], self._device)
            self._attributes.apply(self._inventory.shared.receive(before.pickled, tensors)[0])
            set_random_state(before.random_state or b"")
        given = from_slots(call.gradients, beside)
        given = [self._held.fetch(g) if isinstance(g, Kept) else g for g in given]
        try:
            with self._dry_run_if_asked(callee):
                found = activations.backward(call, adapt(given, self._device), self._label())
                self._context.synchronize()
        except HeteroError:
            raise
        except Exception as error:
            raise self._failure(error) from error
        rule = replace(call.keep, but=(*call.keep.but, *activations.sent_by_value))
        answered: list[Tensor] = []
        gradients = Gradients(
            to_slots(self._held.keep(found, rule, call.id), answered),
            to_slots(activations.gradients_of_results(), answered),
        )
        return [encode(gradients), before and self._surroundings(callee, before), *answered]

    def _answer(self, call: Forward, callee: Callee, given: list[Tensor | Kept]) -> list[Any]:
        mirror: Mirror | None = None if call.mirror is None else self._context.held[call.mirror]
        mirrored = mirror.contents() if mirror else []
        arguments = Arguments(
            call, given, mirror.tensors if mirror else [], self._held, self._device
        )
        tensors = arguments.tensors[: len(given)]
        (calls, changes), mutables = self._inventory.shared.receive(call.pickled, tensors, mirrored)
        values = values_in(calls)
        for value in values:
            if type(value) is KeptTensor:
                value.read()  # it will be used, and a C++ extension could not fetch it
        if changes:
            self._attributes.apply(changes)
        _set_trainable(callee, call.trainable)

        with self._dry_run_if_asked(callee):
            before = Snapshot(mutables)
            result = self._compute(call, calls)
            arguments.check(self._label)

            changes = self._attributes.changes(callee)
            changed = mirror.changed() if mirror else []
            refills = [*before.changes(), *[(part, Contents.of(part)) for part in changed]]
            pickled = self._pickle((result, refills, changes), tensors + mirrored + mutables)
            if changes:
                self._attributes.mark_sent(changes)
            buffers = self._weights.changed_buffers(callee.modules) if callee.has_buffers() else {}

            beside: list[Tensor] = []
            results = self._held.keep(pickled.tensors, call.keep, call.id)
            answer = Answer(pickled.data, to_slots(results, beside))
            answer.random_state = self._generator.new_state()
            answer.unfrozen = arguments.unfrozen()
            overwritten = arguments.overwritten()
            for place, tensor in overwritten.items():
                answer.overwritten[place] = len(beside)
                beside.append(tensor)
            if call.has_grad:
                hookable = calls if self._has_hooks else None
                activations = Activations(arguments, pickled.tensors, overwritten, hookable)
                answer.recorded = activations.recorded
                if activations.has_graph:
                    self._context.held[call.id] = activations
            elif call.dtype is None and (staying := arguments.staying(pickled.tensors, results)):
                answer.mirrored = self._mirror_after(call, mirror, changed, values, staying)
        return [encode(answer), buffers or None, *beside]

    def _compute(self, call: Forward, calls: tuple[Given, ...]) -> Any:
        """A lone module's hooks run in the caller. Each block of a loop gets the last's result."""
        context, modules = self._context, self._inventory.modules
        module, hooks_before = modules[call.paths[0]], RemovableHandle.next_id
        only_infers = not (call.has_grad or module.training)
        # In training the number of threads must not vary, since a sum's last bits depend on it.
        borrows_cores = only_infers and call.has_all_cores
        context.choose_threads(only_infers and not borrows_cores, int(borrows_cores))
        if torch.get_default_dtype() is not call.default_dtype:
            torch.set_default_dtype(call.default_dtype)
        self._generator.start()
        args, kwargs = calls[0][0], dict(calls[0][1])
        with self._modes_of(call):
            if len(calls) == 1:
                with guarding(module, args, kwargs) if context.is_on_gpu else _AS_IT_IS:
                    result = module.forward(*args, **kwargs)
            else:
                result = module(*args, **kwargs)
                for self._running, (args, keywords) in zip(call.paths[1:], calls[1:], strict=True):
                    result = modules[self._running](result, *args, **dict(keywords))
        context.synchronize()
        if borrows_cores or len(calls) > 1:
            stop_idle_threads()  # or they would spin while another process computes
        self._has_hooks |= RemovableHandle.next_id != hooks_before
        return result

    def _modes_of(self, call: Forward) -> AbstractContextManager[Any]:
        autocast = None if call.dtype else autocast_in(call.settings, self._device.type)
        if not (call.in_inference_mode or autocast or self._context.is_on_gpu):
            return _AS_IT_IS
        with ExitStack() as modes:
            if call.in_inference_mode:
                modes.enter_context(torch.inference_mode())
                modes.enter_context(torch.set_grad_enabled(call.has_grad))
            if autocast:
                modes.enter_context(torch.autocast(self._device.type, autocast))
            if self._device.type == "cuda":
                modes.enter_context(self._generator.on_gpu(self._device))
            return modes.pop_all()

    def _mirror_after(
        self,
        call: Forward,
        mirror: Mirror | None,
        changed: list[Any],
        given: list[Any],
        staying: set[int],
    ) -> Mirrored | None:
        """Hold on to those of the arguments that the next call may name by number."""

        def stay(tensors: list[Tensor]) -> bool:
            return staying.issuperset(map(id, tensors))

        handle = call.mirror
        if not (mirror and mirror.follow(changed, stay) and stay(mirror.tensors)):
            mirror = Mirror.around(given, stay)
            handle = self._held.hold(mirror, call.id) if mirror else None
        if mirror is None or handle is None:
            return None
        ids = list(map(id, given))
        places = [ids.index(id(root)) for root in mirror.roots]
        return Mirrored(handle, places, len(mirror.objects), len(mirror.tensors))

    def _surroundings(self, callee: Callee, before: Surroundings) -> Surroundings:
        changes = self._attributes.changes(callee)
        pickled, state = self._pickle(changes, []), random_state()
        self._attributes.mark_sent(changes)
        buffers = self._weights.changed_buffers(callee.modules)
        new_state = None if state == before.random_state else state
        return Surroundings(pickled.data, pickled.tensors, new_state, buffers)

    def _dry_run_if_asked(self, callee: Callee) -> AbstractContextManager[None]:
        """A call that is part of a pipeline's dry run must leave no trace."""
        run = self._context.called_for
        if run is None or not run.is_dry:
            return _AS_IT_IS
        modules = [self._inventory.modules[path] for path in callee.paths]
        return dry_run(modules, self._device, run.randomness is not None)

    def _pickle(self, value: Any, received: list[Any]) -> Pickled:
        try:
            return self._inventory.shared.ship(value, received)
        except Exception as error:
            raise ConversionError(
                f"{self._label()} returned or kept something that cannot cross to the caller "
                f"({summarize(error)}); use tensors, plain data and objects that can be pickled"
            ) from error

    def _label(self) -> str:
        kind = type(self._inventory.modules[self._running]).__name__
        return f"module '{self._running}' ({kind})" if self._running else kind

    def _failure(self, error: Exception) -> ModuleError:
        where = f"{self._label()} on worker '{self._context.transport.address}'"
        return ModuleError(f"{where} raised {summarize(error)}", self._running or None)


def _set_trainable(callee: Callee, flags: list[bool]) -> None:
    for parameter, is_trainable in zip(callee.parameters, flags, strict=True):
        if parameter.requires_grad is not is_trainable:
            parameter.requires_grad = is_trainable
