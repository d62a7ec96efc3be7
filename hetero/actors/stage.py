"""A stage's arithmetic: its modules forward, and torch's own graph backward."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hetero.actors.wiring import Junction
from hetero.adapters import adapt, map_tensors
from hetero.errors import ModuleError, summarize
from hetero.kernels import L1Penalty, l1_penalty
from hetero.modules import call_module, is_foreign, pick
from hetero.scheduler.plan import CALLER
from hetero.spec import ModuleSpec, source_of
from hetero.wire.messages import Ticket
from hetero.wire.values import Parcel, pack, unpack


@dataclass(slots=True)
class Activations:
    """The two ends of one micro-batch's graph. Tensors are by the stage at the edge's far end."""

    ticket: Ticket
    received: dict[int, Sequence[Tensor]]
    sent: dict[int, Sequence[Tensor]]
    seeded: list[tuple[Tensor, Tensor]]


class _Values(dict[str, Any]):
    """What a stage has received or computed. A reference such as `name.0` picks from it."""

    def __missing__(self, reference: str) -> Any:
        return pick(self[source_of(reference)], reference)

    def under(self, references: Sequence[str]) -> list[Any]:
        return list(map(self.__getitem__, references))


class _Entry(torch.autograd.Function):
    """The same memory, but no longer a leaf, so that a module may change it in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Stage:
    """Runs the modules of one junction. It keeps nothing between calls."""

    def __init__(
        self,
        index: int,
        junction: Junction,
        modules: Mapping[str, nn.Module],
        device: torch.device,
        dtype: torch.dtype,
        shares_inputs: bool,
    ) -> None:
        """`shares_inputs`: some arrive from this very worker, which may still need them."""
        self.index = index
        self.junction = junction
        self.names = ", ".join(f"'{spec.name}'" for spec in junction.modules)
        self._modules = modules
        self._device = device
        self._is_on_gpu = device.type == "cuda"
        self._dtype = dtype
        self._spent_after = _spent_after(junction)
        self._for_caller = [
            reference
            for edge in junction.outgoing
            if edge.target == CALLER
            for reference in edge.references
        ]
        # A module that may write to its input gets a copy, unless nothing else could see it.
        shares_values = shares_inputs or not _is_chain(junction)
        self._gets_copies = {
            spec.name
            for spec in junction.modules
            if getattr(modules[spec.name], "inplace", False)
            or (shares_values and is_foreign(spec.type))
        }

    def forward(
        self, ticket: Ticket, arrivals: Mapping[int, Parcel]
    ) -> tuple[dict[int, Parcel], Activations | None]:
        """From a parcel by source stage to a parcel by target stage."""
        if torch.is_grad_enabled() != ticket.differentiable:
            torch.set_grad_enabled(ticket.differentiable)
        values = _Values()
        for edge in self.junction.incoming:
            skeleton, tensors = arrivals[edge.source]
            if ticket.differentiable or self._is_on_gpu:
                tensors = [self._enter(tensor) for tensor in tensors]
            values.update(zip(edge.references, unpack(skeleton, tensors), strict=True))
        for spec in self.junction.modules:
            values[spec.name] = self._call(spec, values, ticket)
            for name in self._spent_after[spec.name]:
                del values[name]  # its memory is used again while it is still in the cache
        departures = {}
        for edge in self.junction.outgoing:
            departures[edge.target] = pack(values.under(edge.references))
        if not ticket.differentiable:
            return departures, None
        return departures, Activations(
            ticket,
            {source: parcel.tensors for source, parcel in arrivals.items()},
            {target: parcel.tensors for target, parcel in departures.items()},
            [
                pair
                for reference in self._for_caller
                if ticket.seeds and reference in ticket.seeds
                for pair in _seed(reference, values[reference], ticket.seeds[reference])
            ],
        )

    def backward(
        self,
        activations: Activations,
        arrivals: Mapping[int, Parcel],
        reaches_weights: bool,
        keeps_graph: bool,
    ) -> dict[int, Parcel]:
        """From gradients by consuming stage, summed in plan order, to gradients by source."""
        pairs = activations.seeded + [
            (tensor, adapt(gradient, tensor.device))
            for target in sorted(arrivals)
            for tensor, gradient in zip(
                activations.sent[target], arrivals[target].unpack(), strict=True
            )
            if gradient is not None and tensor.requires_grad
        ]
        leaves = [
            t for tensors in activations.received.values() for t in tensors if t.requires_grad
        ]
        if pairs and (reaches_weights or leaves):
            roots, gradients = zip(*pairs, strict=True)
            inputs = None if reaches_weights else leaves
            try:
                torch.autograd.backward(roots, gradients, keeps_graph, inputs=inputs)
            except Exception as error:
                raise ModuleError(
                    f"backward through {self.names} raised {summarize(error)}"
                ) from error
        departures = {
            source: pack([tensor.grad for tensor in tensors])
            for source, tensors in activations.received.items()
        }
        for leaf in leaves:
            leaf.grad = None
        return departures

    def _enter(self, tensor: Tensor) -> Tensor:
        return adapt(_Entry.apply(tensor) if tensor.requires_grad else tensor, self._device)

    def _call(self, spec: ModuleSpec, values: _Values, ticket: Ticket) -> Any:
        arguments: Any
        if isinstance(spec.inputs, dict):
            arguments = {key: values[each] for key, each in spec.inputs.items()}
        else:
            arguments = values.under(spec.references)
        module: Any = self._modules[spec.name]
        if ticket.randomness is not None:
            self._reseed(zlib.crc32(spec.name.encode(), ticket.randomness))
        if ticket.share != 1 and isinstance(module, L1Penalty) and module.size_average:
            module = _share_of_penalty(module.weight * ticket.share)
        try:
            if spec.name in self._gets_copies:
                arguments = map_tensors(Tensor.clone, arguments, strict=False)
            return call_module(spec, module, arguments, self._dtype)
        except Exception as error:
            raise ModuleError(
                f"module '{spec.name}' ({spec.type}) raised {summarize(error)}",
                field=f"modules.{spec.name}",
            ) from error

    def _reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._is_on_gpu:
            torch.cuda.manual_seed(seed)


def _spent_after(junction: Junction) -> dict[str, list[str]]:
    """By module: the results of this stage that nothing reads after it."""
    last_reader = {
        source_of(each): spec.name for spec in junction.modules for each in spec.references
    }
    sent = {source_of(each) for edge in junction.outgoing for each in edge.references}
    spent: dict[str, list[str]] = {spec.name: [] for spec in junction.modules}
    for name in spent.keys() - sent:
        spent[last_reader[name]].append(name)
    return spent


def _is_chain(junction: Junction) -> bool:
    """Whether one value comes in, and each value is read once."""
    reads = [reference for spec in junction.modules for reference in spec.references]
    reads += [reference for edge in junction.outgoing for reference in edge.references]
    arriving = sum(len(edge.references) for edge in junction.incoming)
    return arriving <= 1 and len(reads) == len(set(map(source_of, reads)))


def _share_of_penalty(weight: float) -> Any:
    """An averaged penalty divides by a micro-batch's size, where the whole batch's is meant."""
    return lambda input: l1_penalty(input, weight, True)


def _seed(reference: str, value: Any, scale: float) -> list[tuple[Tensor, Tensor]]:
    """A scalar from which backward starts by itself, with its gradient; empty if it has none."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
        raise ModuleError(
            f"'{reference}' must be a scalar to be differentiated, but it {found}; "
            "reduce it with a loss module first",
            field=f"modules.{source_of(reference)}",
        )
    return [(value, torch.full_like(value, scale))] if value.requires_grad and scale else []
