"""The part of a worker that holds a split model's real modules, and runs one for each call."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hetero.adapters import adapt
from hetero.errors import ConversionError, HeteroError, ModuleError, summarize
from hetero.split.calling.arguments import FROM_CALLER, Arguments, fetch_direct
from hetero.split.calling.messages import (
    Answer,
    Backward,
    BufferState,
    Call,
    Gradients,
    Held,
    Inventory,
    Mirrored,
    ModuleState,
    info_of,
)
from hetero.split.calling.mirror import Mirror
from hetero.split.calling.modes import random_state_after, set_random_state
from hetero.split.results.held import HeldTensors
from hetero.split.results.kept_tensors import Kept
from hetero.split.sharing.attributes import Attributes, dotted
from hetero.split.sharing.changes import Contents, Snapshot, parts_of
from hetero.split.sharing.hugging_face import prepare_recording
from hetero.split.sharing.pickling import Pickled
from hetero.storage.state_dicts import ChunkedStateDict, TensorInfo
from hetero.worker.calls import runs_modules
from hetero.worker.context import WorkerContext
from hetero.worker.gpu_modules import flatten_recurrent_weights, guarding
from hetero.worker.stages.graphs import Graph
from hetero.worker.state.dry_run import dry_run
from hetero.worker.state.weights import note_write


class _Activations(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    differentiable: list[int]
    keeping: list[int]
    hooks_may_change: list[Any]  # the lists, dicts and other objects among the arguments
    reaches_other_calls: bool
    came_by_handle: list[bool]  # for each differentiable input; its gradient then stays here


class ModuleHost:
    def __init__(
        self, context: WorkerContext, held: HeldTensors, roots: Mapping[str, nn.Module]
    ) -> None:
        self._context = context
        self._device = context.device
        self._held = held
        self._activations: dict[int, _Activations] = context.held
        self._has_hooks = False  # a forward has registered one, which may outlast its call
        self._inventory = Inventory(roots)
        self._tensors = dict(self._inventory.weights)
        prepare_recording(self._inventory.modules.values())
        self._attributes = Attributes(self._inventory.modules, self._inventory.shared)
        self._buffers: dict[str, tuple[Tensor | None, BufferState]] = {}
        self._changed_buffers(self._inventory.modules)
        self._set_aside: dict[str, tuple[Tensor, Tensor]] = {}

    def state_dict(self) -> ChunkedStateDict:
        """Every parameter and buffer, each under one name."""
        return ChunkedStateDict(self._tensors)

    @runs_modules
    def forward(self, call: Call) -> Answer:
        self._context.settings.follow(call.modes.settings)
        try:
            with torch.set_grad_enabled(call.modes.has_grad), ExitStack() as until_answered:
                return self._forward(call, until_answered)
        except HeteroError:
            raise
        except Exception as error:
            raise self._failure_in(call.path, error) from error

    @runs_modules
    def backward(self, call: Backward, before: ModuleState | None) -> Gradients:
        if call.run not in self._activations:
            raise ModuleError(
                f"{self._label(call.path)} freed this call's activations in an earlier backward; "
                "pass retain_graph=True to that one, or add the outputs up and call backward once"
            )
        self._context.settings.follow(call.settings)
        self._context.choose_threads(is_inference=False)
        self._set_trainable(call)
        held = self._activations[call.run] if call.keeps_graph else self._activations.pop(call.run)
        if before is not None:
            tensors = adapt([each.detach() for each in before.tensors], self._device)
            self._attributes.apply(self._inventory.shared.receive(before.data, tensors)[0])
            assert before.random_state is not None
            set_random_state(before.random_state)
        with self._leaving_no_trace(call.path):
            found = self._differentiate(call, held)
        sent = (
            place for place, came_by_handle in enumerate(held.came_by_handle) if not came_by_handle
        )
        keeping = call.keeping._replace(but=(*call.keeping.but, *sent))
        of_inputs = self._held.keep(found, keeping, call.run)
        of_results = [held.outputs[place].grad for place in held.keeping]
        if before is None:
            return Gradients(of_inputs, of_results, None)
        paths = self._inventory.paths_under(call.path)
        changes = self._attributes.changes(paths)
        pickled = self._ship(call.path, changes, [])
        self._attributes.note(changes)
        after = ModuleState(
            pickled.data,
            pickled.tensors,
            random_state_after(before.random_state),
            self._changed_buffers(paths),
        )
        return Gradients(of_inputs, of_results, after)

    def _differentiate(self, call: Backward, held: _Activations) -> list[Tensor | None]:
        """The gradients of the call's differentiable inputs."""
        label = self._label(call.path)
        given = [self._held.fetch(g) if isinstance(g, Kept) else g for g in call.gradients]
        pairs = zip(held.outputs, adapt(given, self._device), strict=True)
        outputs, seeds = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
        if held.reaches_other_calls and _reaches_other_calls(Graph(outputs), held.inputs):
            raise ModuleError(
                f"{label} keeps a tensor that needs a gradient in a buffer or a global variable, "
                "whose graph does not cross; detach it, or keep it in a plain attribute"
            )
        inputs = [held.inputs[place] for place in held.differentiable]
        if not (inputs or call.reaches_weights):
            return []
        arguments = Snapshot(held.hooks_may_change)
        try:
            torch.set_anomaly_enabled(call.checks_nan)
            only = None if call.reaches_weights else inputs
            torch.autograd.backward(outputs, seeds, retain_graph=call.keeps_graph, inputs=only)
            self._context.synchronize()
            found = [each.grad for each in held.inputs]
        except Exception as error:
            raise self._failure_in(call.path, error) from error
        finally:
            torch.set_anomaly_enabled(False)
            for each in held.inputs:
                each.grad = None  # or the next backward of this graph would add to it
        results = [found[place] for place in held.differentiable]
        if sum(each is not None for each in found) > sum(each is not None for each in results):
            raise ModuleError(
                f"{label} uses an input outside its graph, as a reentrant checkpoint does with "
                "keywords; checkpoint with use_reentrant=False"
            )
        if arguments.changes():
            raise ModuleError(
                f"{label} changed an argument during backward, which does not reach the caller; "
                "let its hook write to an attribute of the module instead"
            )
        return results

    def make_room(
        self, infos: Mapping[str, TensorInfo], unsaved: Container[str]
    ) -> dict[str, BufferState]:
        """For the weights of a snapshot, whose types, and whose buffers, may have changed since."""
        for name, (dtype, shape) in infos.items():
            path, _, key = name.rpartition(".")
            if name not in self._tensors:
                self._tensors[name] = torch.empty(0, device=self._device)
                module = self._inventory.modules[path]
                module.register_buffer(key, self._tensors[name], persistent=name not in unsaved)
            if info_of(self._tensors[name]) != (dtype, shape):
                self._tensors[name].data = torch.empty(shape, dtype=dtype, device=self._device)
        flatten_recurrent_weights(self._inventory.modules.values())
        self._buffers.clear()
        return self._changed_buffers(self._inventory.modules)

    def cast(self, name: str, dtype: torch.dtype) -> None:
        weight = self._tensors[name]
        gradient, weight.grad = weight.grad, None
        weight.data = weight.data.to(dtype)
        weight.grad = None if gradient is None else gradient.to(dtype)
        flatten_recurrent_weights([self._inventory.modules[name.rpartition(".")[0]]])

    def renew(self, name: str, dtype: torch.dtype) -> None:
        """Give the weight new memory for the caller to fill, and leave the old to its views."""
        if dtype != self._tensors[name].dtype:
            self.cast(name, dtype)
        else:
            self._tensors[name].data = torch.empty_like(self._tensors[name])

    def share_memory(self, name: str, handle: int, as_gradient: bool) -> None:
        weight, held = self._tensors[name], self._held.whole(handle)
        if as_gradient:
            weight.grad = held
        else:
            weight.data = held

    def hold(self, name: str, of_gradient: bool) -> Held | None:
        weight = self._tensors[name]
        if not of_gradient:
            return self._held.add(weight.detach())
        return None if not weight.is_leaf or weight.grad is None else self._held.add(weight.grad)

    def set_aside(self, name: str) -> bool:
        """Before a dry run in the caller writes to the weight. False if it has done so already."""
        if name in self._set_aside:
            return False
        weight = self._tensors[name]
        self._set_aside[name] = weight.data, weight.data.clone()
        return True

    def put_back(self, name: str) -> None:
        weight, (memory, values) = self._tensors[name], self._set_aside.pop(name)
        note_write(weight)
        weight.data = memory.copy_(values)

    def mark_graph(self, name: str, has_graph: bool) -> None:
        """A backward that reaches the buffer's graph in the caller is refused."""
        buffer = self._tensors[name]
        if has_graph:
            source = buffer.detach().clone().requires_grad_()
            setattr(source, FROM_CALLER, True)
            with torch.enable_grad():
                buffer.copy_(source)
        else:
            buffer.detach_()

    def set_gradient(self, name: str, gradient: Tensor | None, accumulates: bool) -> None:
        weight = self._tensors[name]
        if gradient is not None:
            gradient = adapt(gradient.detach(), self._device)
            earlier = weight.grad if accumulates else None
            if earlier is None:
                gradient = gradient.clone()  # off the link's buffer
            elif earlier.is_sparse and not gradient.is_sparse:
                gradient = gradient + earlier  # torch cannot add them the other way round
            else:
                gradient = earlier.add_(gradient)
        weight.grad = gradient

    def _forward(self, call: Call, until_answered: ExitStack) -> Answer:
        inventory, paths = self._inventory, self._inventory.paths_under(call.path)
        mirror: Mirror | None = None if call.mirror is None else self._context.held[call.mirror]
        arguments = Arguments(call, mirror.tensors if mirror else (), self._held, self._device)
        tensors = arguments.tensors[: len(call.tensors)]
        mirrored = [*mirror.tensors, *mirror.objects] if mirror else []
        (args, kwargs, changes), mutables = inventory.shared.receive(call.data, tensors, mirrored)
        given = [*args, *kwargs.values()]
        fetch_direct(given)
        self._attributes.apply(changes)
        self._set_trainable(call)

        until_answered.enter_context(self._leaving_no_trace(call.path))
        before, hooks_before = Snapshot(mutables), RemovableHandle.next_id
        module = inventory.modules[call.path]  # its own hooks run in the caller
        self._context.choose_threads(not (call.modes.has_grad or module.training))
        guard = guarding(module, args, kwargs) if self._context.is_on_gpu else nullcontext()
        with call.modes.in_force(self._device), guard:
            result = module.forward(*args, **kwargs)
        self._context.synchronize()
        self._has_hooks |= RemovableHandle.next_id != hooks_before
        if any(each.grad is not None for each in arguments.received):
            raise ModuleError(
                f"{self._label(call.path)} called backward() in its forward, which cannot reach "
                "the caller's graph; detach its arguments first, or return the loss"
            )

        if arguments.has_reshaped():
            raise ModuleError(
                f"{self._label(call.path)} changed the shape of an argument in place, which cannot "
                "be copied back; return the reshaped tensor instead"
            )

        changes = self._attributes.changes(paths)
        changed = mirror.changed() if mirror else []
        refills = [*before.changes(), *[(each, Contents.of(each)) for each in changed]]
        pickled = self._ship(call.path, (result, refills, changes), tensors + mirrored + mutables)
        self._attributes.note(changes)
        overwritten = arguments.overwritten()
        outputs = [*pickled.tensors, *overwritten.values()]
        inputs, thawed = arguments.received, []
        for place, each in enumerate(tensors):
            if each.requires_grad and each.is_leaf and not inputs[place].requires_grad:
                inputs[place], each.grad = each, None
                thawed.append(place)
        has_graph = call.modes.has_grad and any(output.requires_grad for output in outputs)
        graph = Graph(outputs if has_graph else [])
        # The caller joins only these to its graph: the others' own graphs may be spent.
        leaves = set(map(id, graph.leaves))
        differentiable = [place for place, each in enumerate(inputs) if id(each) in leaves]
        keeping = [
            place
            for place, each in enumerate(pickled.tensors if has_graph else [])
            if each.retains_grad or (each.requires_grad and each.is_leaf)
        ]
        if has_graph:
            objects = parts_of((args, kwargs), (nn.Module, Tensor)) if self._has_hooks else ()
            self._activations[call.run] = _Activations(
                inputs,
                outputs,
                differentiable,
                keeping,
                list(objects),
                _reaches_other_calls(graph, inputs),
                [isinstance(call.tensors[place], Kept) for place in differentiable],
            )
        unchanged = [pair for pair in enumerate(tensors) if pair[0] not in overwritten]
        buffers = self._changed_buffers(paths)
        results = self._held.keep(pickled.tensors, call.keeping, call.run)
        staying = arguments.staying() if arguments.may_stay else set()
        pairs = zip(pickled.tensors, results, strict=True) if arguments.may_stay else ()
        staying.update(id(tensor) for tensor, result in pairs if tensor is not result)
        return Answer(
            pickled.data,
            results,
            overwritten,
            differentiable,
            buffers,
            random_state_after(call.modes.random_state),
            graph.sources(len(pickled.tensors)),
            [place for place, each in unchanged if each._backward_hooks],
            [place for place, each in unchanged if each.retains_grad],
            thawed,
            keeping,
            self._has_hooks or graph.has_custom_functions(),
            self._mirror_after(call, mirror, changed, given, staying) if staying else None,
        )

    def _set_trainable(self, call: Call | Backward) -> None:
        flags = zip(self._inventory.parameters_under(call.path), call.trainable, strict=True)
        for parameter, is_trainable in flags:
            parameter.requires_grad = is_trainable

    def _mirror_after(
        self,
        call: Call,
        mirror: Mirror | None,
        changed: list[Any],
        given: list[Any],
        staying: set[int],
    ) -> Mirrored | None:
        """Hold on to those of the arguments that the next call may name by number."""

        def stay(tensors: Sequence[Tensor]) -> bool:
            return staying.issuperset(map(id, tensors))

        handle = call.mirror
        if not (mirror and mirror.follow(changed, stay) and stay(mirror.tensors)):
            mirror = Mirror.around(given, stay)
            handle = self._held.hold(mirror, call.run) if mirror else None
        if mirror is None or handle is None:
            return None
        roots = [place for place, each in enumerate(given) if any(each is r for r in mirror.roots)]
        return Mirrored(handle, roots, len(mirror.objects), len(mirror.tensors))

    def _ship(self, path: str, value: Any, received: list[Any]) -> Pickled:
        try:
            return self._inventory.shared.ship(value, received)
        except Exception as error:
            raise ConversionError(
                f"{self._label(path)} returned or kept something that cannot cross to the caller "
                f"({summarize(error)}); use tensors, plain data and objects that can be pickled"
            ) from error

    def _changed_buffers(self, paths: Iterable[str]) -> dict[str, BufferState]:
        """A forward may replace a buffer, or register a new one."""
        changed = {}
        for path in paths:
            module = self._inventory.modules[path]
            for key, buffer in module._buffers.items():
                name, is_saved = dotted(path, key), key not in module._non_persistent_buffers_set
                if buffer is None:
                    state = BufferState(None, is_saved, False)
                else:
                    state = BufferState(info_of(buffer), is_saved, not buffer.is_leaf)
                    self._tensors[name] = buffer
                old, old_state = self._buffers.get(name, (None, None))
                self._buffers[name] = buffer, state
                if old is not None and old is not buffer:
                    changed[name] = state._replace(replaced=self._held.add(old.detach()))
                elif state != old_state:
                    changed[name] = state
        return changed

    def _leaving_no_trace(self, path: str) -> AbstractContextManager[None]:
        """If the call is part of a pipeline's dry run."""
        meta = self._context.called_for
        if meta is None or not meta.is_dry:
            return nullcontext()
        return dry_run([self._inventory.modules[path]], self._device, meta.randomness is not None)

    def _label(self, path: str) -> str:
        kind = type(self._inventory.modules[path]).__name__
        return f"module '{path}' ({kind})" if path else kind

    def _failure_in(self, path: str, error: Exception) -> ModuleError:
        where = f"{self._label(path)} on worker '{self._context.transport.address}'"
        return ModuleError(f"{where} raised {summarize(error)}", path or None)


def _reaches_other_calls(graph: Graph, inputs: list[Tensor]) -> bool:
    own = set(map(id, inputs))
    return any(FROM_CALLER in vars(leaf) and id(leaf) not in own for leaf in graph.leaves)
