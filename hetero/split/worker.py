"""The worker of a split model: it holds real modules, and runs one of them for each call."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetero.actors.weights import Shelf, TensorInfo, Weights
from hetero.actors.worker import Seat, Worker
from hetero.adapters import adapt
from hetero.errors import ConversionError, HeteroError, ModuleError, summarize
from hetero.split.attributes import Attributes, dotted
from hetero.split.calls import Answer, Call, Cargo, Inventory, info_of
from hetero.split.changes import Snapshot, version_of
from hetero.split.hugging_face import prepare_recording
from hetero.split.shipping import Shipment, Twins


class _Activations(NamedTuple):
    path: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    differentiable: list[int]


class _Argument:
    """A tensor of a call. The module gets a copy, so that any change to it can be seen."""

    def __init__(self, received: Tensor, device: torch.device, dtype: torch.dtype | None) -> None:
        self._before = adapt(received, device, dtype)
        self.tensor = self._before.clone()
        self._version = version_of(self.tensor)

    def is_overwritten(self) -> bool:
        if version_of(self.tensor) != self._version:
            return True
        # Writes through `.data` or NumPy, and batch norm's own, leave the version as it was.
        return not self.tensor.is_sparse and not torch.equal(
            _bytes_of(self.tensor), _bytes_of(self._before)
        )


class SplitWorker(Worker):
    def __init__(self, name: str, seat: Seat) -> None:
        super().__init__(seat)
        self._activations: dict[int, _Activations] = {}

    def install(self, cargo: Cargo) -> None:
        """Take in the modules. The caller then fills `shelf` with their weights."""
        self._tensors: dict[str, Tensor] = {
            **{
                name: nn.Parameter(self._empty(info), requires_grad=False)
                for name, info in cargo.parameters.items()
            },
            **{name: self._empty(info) for name, info in cargo.buffers.items()},
        }
        hook_tables: list[Any] = [OrderedDict() for _ in range(cargo.hook_tables)]
        roots, _ = Twins([*self._tensors.values(), *hook_tables]).receive(
            cargo.data, adapt(cargo.tensors, self.device)
        )
        self.weights = Weights(roots)
        self._inventory = Inventory(roots)
        self._tensors = dict(self._inventory.weights)
        self.shelf = Shelf(self._tensors)
        prepare_recording(self._inventory.modules.values())
        self._attributes = Attributes(self._inventory.modules, self._inventory.twins)
        self._buffer_infos = self._describe_buffers(self._inventory.modules)

    def forward(self, call: Call) -> Answer:
        try:
            with torch.set_grad_enabled(call.modes.has_grad):
                return self._forward(call)
        except HeteroError:
            raise
        except Exception as error:
            raise self._failure_in(call.path, error) from error

    def backward(
        self, run: int, gradients: list[Tensor | None], reaches_weights: bool, keeps_graph: bool
    ) -> list[Tensor | None]:
        """The gradients of the call's differentiable inputs."""
        held = self._activations[run] if keeps_graph else self._activations.pop(run)
        pairs = zip(held.outputs, adapt(gradients, self.device), strict=True)
        outputs, seeds = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
        inputs = [held.inputs[place] for place in held.differentiable]
        try:
            only = None if reaches_weights else inputs
            torch.autograd.backward(outputs, seeds, retain_graph=keeps_graph, inputs=only)
            self.synchronize()
        except Exception as error:
            raise self._failure_in(held.path, error) from error
        results = [each.grad for each in inputs]
        for each in inputs:
            each.grad = None
        if any(each.grad is not None for each in held.inputs):
            raise ModuleError(
                f"{self._label(held.path)} uses an input outside its graph, as a reentrant "
                "checkpoint does with keywords; checkpoint with use_reentrant=False"
            )
        return results

    def release(self, runs: Iterable[int]) -> None:
        for run in runs:
            self._activations.pop(run, None)

    def count_runs(self) -> int:
        """The calls whose activations are held here."""
        return len(self._activations)

    def cast(self, name: str, dtype: torch.dtype) -> None:
        weight = self._tensors[name]
        gradient, weight.grad = weight.grad, None
        weight.data = weight.data.to(dtype)
        weight.grad = None if gradient is None else gradient.to(dtype)

    def gradient(self, name: str) -> Tensor | None:
        return self._tensors[name].grad

    def gradient_layout(self, name: str) -> torch.layout | None:
        gradient = self.gradient(name)
        return None if gradient is None else gradient.layout

    def set_gradient(self, name: str, gradient: Tensor | None, accumulates: bool) -> None:
        weight = self._tensors[name]
        if gradient is not None:
            gradient = adapt(gradient.detach(), self.device)
            earlier = weight.grad if accumulates else None
            if earlier is None:
                gradient = gradient.clone()  # off the link's buffer
            else:  # torch adds a sparse tensor to a dense one, but not the reverse
                gradient = earlier + gradient if gradient.is_sparse else gradient + earlier
        weight.grad = gradient

    def _forward(self, call: Call) -> Answer:
        inventory, paths = self._inventory, self._inventory.paths_under(call.path)
        arguments = [_Argument(tensor, self.device, call.dtype) for tensor in call.tensors]
        tensors = [argument.tensor for argument in arguments]
        (args, kwargs, changes), mutables = inventory.twins.receive(call.data, tensors)
        self._attributes.apply(changes)
        flags = zip(inventory.parameters_under(call.path), call.trainable, strict=True)
        for parameter, is_trainable in flags:
            parameter.requires_grad = is_trainable

        before = Snapshot(mutables)
        with call.modes.in_force(self.device):
            result = inventory.modules[call.path].forward(*args, **kwargs)
        self.synchronize()

        changes = self._attributes.changes(paths)
        shipment = self._ship(call.path, (result, before.changes(), changes), tensors + mutables)
        self._attributes.note(changes)
        overwritten = {
            place: each.tensor for place, each in enumerate(arguments) if each.is_overwritten()
        }
        outputs = [*shipment.tensors, *overwritten.values()]
        differentiable = _places_reached(outputs, call.tensors)
        if call.modes.has_grad and any(output.requires_grad for output in outputs):
            self._activations[call.run] = _Activations(
                call.path, call.tensors, outputs, differentiable
            )
        return Answer(
            shipment.data,
            shipment.tensors,
            overwritten,
            differentiable,
            self._changed_buffers(paths),
            call.modes.new_random_state(),
        )

    def _ship(self, path: str, value: Any, received: list[Any]) -> Shipment:
        try:
            return self._inventory.twins.ship(value, received)
        except Exception as error:
            raise ConversionError(
                f"{self._label(path)} returned or kept something that cannot cross to the caller "
                f"({summarize(error)}); use tensors, plain data and objects that can be pickled"
            ) from error

    def _changed_buffers(self, paths: list[str]) -> dict[str, tuple[TensorInfo | None, bool]]:
        """A forward may replace a buffer, or register a new one."""
        now = self._describe_buffers(paths)
        changed = {name: info for name, info in now.items() if self._buffer_infos.get(name) != info}
        self._buffer_infos |= changed
        return changed

    def _describe_buffers(self, paths: Iterable[str]) -> dict[str, tuple[TensorInfo | None, bool]]:
        described = {}
        for path in paths:
            module = self._inventory.modules[path]
            for key, buffer in module._buffers.items():
                name, is_saved = dotted(path, key), key not in module._non_persistent_buffers_set
                described[name] = None if buffer is None else info_of(buffer), is_saved
                if buffer is not None:
                    self._tensors[name] = buffer
        return described

    def _empty(self, info: TensorInfo) -> Tensor:
        return torch.empty(info[1], dtype=info[0], device=self.device)

    def _label(self, path: str) -> str:
        kind = type(self._inventory.modules[path]).__name__
        return f"module '{path}' ({kind})" if path else kind

    def _failure_in(self, path: str, error: Exception) -> ModuleError:
        where = f"{self._label(path)} on worker '{self.exchange.address}'"
        return ModuleError(f"{where} raised {summarize(error)}", path or None)


def _places_reached(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[int]:
    """The caller joins only these to its graph: the others' own graphs may be spent."""
    if not any(each.requires_grad for each in inputs):
        return []
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    leaves = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return [place for place, each in enumerate(inputs) if id(each) in leaves]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)
