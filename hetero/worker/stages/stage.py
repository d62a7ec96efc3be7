"""A stage's arithmetic: its modules forward, and torch's own graph backward."""

import contextlib
import re
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from msgspec import msgpack
from torch import Tensor, nn

from hetero.adapters import adapt, map_tensors, ragged
from hetero.errors import ModuleError, summarize
from hetero.kernels import L1Penalty, l1_penalty
from hetero.modules import Invocation, is_foreign, pick
from hetero.modules.construction.generators import seed_python
from hetero.modules.hf.answers import Tell
from hetero.modules.hf.continuous import Generation
from hetero.modules.ids import bad_id_behind
from hetero.scheduler.plan import CALLER
from hetero.scheduler.shards import whole_name
from hetero.spec import ModuleSpec, PipelineSpec, source_of
from hetero.transport.messages import RunMeta
from hetero.transport.values import FlatValue, pack
from hetero.worker.stages.wiring import StageWiring
from hetero.worker.state.dry_run import dry_run
from hetero.worker.tasks.overlap import WeightUses
from hetero.worker.torch_settings import autocast_in

_ABOUT_A_LOW_TYPE = re.compile("Half|BFloat16|bf16|autocast|primitive descriptor")  # or oneDNN's


@dataclass(slots=True)
class Activations:
    """The two ends of one micro-batch's graph. Tensors are by the stage at the edge's far end."""

    meta: RunMeta
    received: dict[int, Sequence[Tensor]]
    sent: dict[int, Sequence[Tensor]]
    seeded: list[tuple[Tensor, Tensor]]
    uses: WeightUses | None = None  # where its backward may overlap others

    def leaves(self) -> list[Tensor]:
        """The inputs that take a gradient."""
        return [
            tensor
            for tensors in self.received.values()
            for tensor in tensors
            if tensor.requires_grad
        ]


@dataclass(frozen=True, slots=True)
class _Step:
    """One module of a stage, with all that is the same from call to call worked out."""

    spec: ModuleSpec
    name: str
    type: str
    module: nn.Module
    invocation: Invocation
    autocast: torch.dtype | None  # the spec's, which wins over the caller's
    references: tuple[str, ...]
    is_foreign: bool
    gets_copies: bool  # it may write to its input, and something else could see that
    spent: list[str]  # results of this stage that nothing reads after it


class _Values(dict[str, Any]):
    """What a stage has received or computed. A reference such as `name.0` picks from it."""

    def __missing__(self, reference: str) -> Any:
        return pick(self[source_of(reference)], reference)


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
    """Runs the modules that one run needs of a stage. It keeps nothing between calls."""

    def __init__(
        self,
        index: int,
        wiring: StageWiring,
        modules: Mapping[str, nn.Module],
        device: torch.device,
        spec: PipelineSpec,
        shares_inputs: bool,
    ) -> None:
        """`shares_inputs`: some arrive from this very worker, which may still need them."""
        self.index = index
        self.wiring = wiring
        self.names = ", ".join(dict.fromkeys(f"'{whole_name(e.name)}'" for e in wiring.modules))
        self.peers = sum(len(module.part_workers) for module in wiring.modules)  # that it calls
        self.overlaps = all(module.overlap for module in wiring.modules if module.device_map)
        self.generates = any(module.type == "hf.Generate" for module in wiring.modules)
        self._spec = spec
        self._has_ragged_inputs = any(declared.ragged for declared in spec.inputs.values())
        self._device = device
        self._device_type = device.type
        self._is_on_gpu = device.type != "cpu"
        self._for_caller = [
            reference
            for edge in wiring.outgoing
            if edge.target == CALLER
            for reference in edge.references
        ]
        shares_values = shares_inputs or not _is_chain(wiring)
        spent_after = _spent_after(wiring)
        self._steps = [
            _Step(
                module,
                module.name,
                module.type,
                modules[module.name],
                Invocation(module, getattr(torch, spec.dtype), device),
                getattr(torch, low) if (low := spec.autocast_of(module)) else None,
                module.references,
                is_foreign(module.type),
                getattr(modules[module.name], "inplace", False)
                or (shares_values and is_foreign(module.type)),
                spent_after[module.name],
            )
            for module in wiring.modules
        ]

    def forward(
        self, meta: RunMeta, arrivals: Mapping[int, FlatValue]
    ) -> tuple[dict[int, FlatValue], Activations | None]:
        """From a payload by source stage to a payload by target stage."""
        with self._leaving_no_trace(meta):
            return self._forward(meta, arrivals)

    def _leaving_no_trace(self, meta: RunMeta) -> contextlib.AbstractContextManager[None]:
        if not meta.is_dry:
            return contextlib.nullcontext()
        modules = [step.module for step in self._steps]
        return dry_run(modules, self._device, quiet=meta.randomness is not None)

    def _forward(
        self, meta: RunMeta, arrivals: Mapping[int, FlatValue]
    ) -> tuple[dict[int, FlatValue], Activations | None]:
        values, keywords = self._receive(meta, arrivals), _keywords_of(meta)
        for step in self._steps:
            self._call(step, meta, values, keywords.get(step.name))
        return self._depart(meta, arrivals, values)

    def generate(
        self, meta: RunMeta, arrivals: Mapping[int, FlatValue], tell: Tell
    ) -> Generator[Generation, None, tuple[dict[int, FlatValue], Activations | None]]:
        """`forward` in eval mode, for a stage that `generates`. It yields what it must wait for."""
        values, keywords = self._receive(meta, arrivals), _keywords_of(meta)
        may_wait = not (self.peers or autocast_in(meta.settings, self._device_type))
        for step in self._steps:
            own = keywords.get(step.name, {})
            if step.type == "hf.Generate":
                own |= {"tell": tell, "may_wait": may_wait}
            self._call(step, meta, values, own)
            if isinstance(generation := values[step.name], Generation):
                yield generation
                torch.set_grad_enabled(meta.differentiable)
                try:
                    if generation.error is not None:
                        raise generation.error
                    values[step.name] = generation.result()
                except Exception as error:
                    raise self._failure(step, [], meta, error) from error
        return self._depart(meta, arrivals, values)

    def _receive(self, meta: RunMeta, arrivals: Mapping[int, FlatValue]) -> _Values:
        if torch.is_grad_enabled() != meta.differentiable:
            torch.set_grad_enabled(meta.differentiable)
        values = _Values()
        for edge in self.wiring.incoming:
            payload = arrivals[edge.source]
            if meta.differentiable or self._is_on_gpu:
                payload = FlatValue(payload.skeleton, list(map(self._enter, payload.tensors)))
            values.update(zip(edge.references, payload.unpack(), strict=True))
        return values

    def _call(
        self, step: _Step, meta: RunMeta, values: _Values, keywords: Mapping[str, Any] | None
    ) -> None:
        autocast = step.autocast
        if meta.is_dry:  # a trial compares in the weights' own types, which are the more exact
            autocast = None
        elif not (autocast or step.spec.dtype):
            autocast = autocast_in(meta.settings, self._device_type)
        compute = step.module if meta.randomness is None else self._in_training(step, meta)
        if keywords:
            compute = partial(compute, **keywords)
        arguments = [*map(values.__getitem__, step.references)]
        try:
            if step.gets_copies:
                arguments = map_tensors(Tensor.clone, arguments, strict=False)
            if self._has_ragged_inputs and len(arguments) > 1:
                arguments = ragged.aligned(arguments)
            values[step.name] = step.invocation.call(compute, arguments, autocast)
        except Exception as error:
            raise self._failure(step, arguments, meta, error) from error
        for name in step.spent:
            del values[name]  # its memory is used again while it is still in the cache

    def _depart(
        self, meta: RunMeta, arrivals: Mapping[int, FlatValue], values: _Values
    ) -> tuple[dict[int, FlatValue], Activations | None]:
        departures = {}
        for edge in self.wiring.outgoing:
            departures[edge.target] = pack([*map(values.__getitem__, edge.references)])
        if not meta.differentiable:
            return departures, None
        return departures, Activations(
            meta,
            {source: payload.tensors for source, payload in arrivals.items()},
            {target: payload.tensors for target, payload in departures.items()},
            [
                pair
                for reference in self._for_caller
                if meta.seeds and reference in meta.seeds
                for pair in _seed(
                    reference, values[reference], meta.seeds[reference] * meta.loss_scale
                )
            ],
        )

    def backward(
        self,
        activations: Activations,
        arrivals: Mapping[int, FlatValue],
        reaches_weights: bool,
        keeps_graph: bool,
    ) -> dict[int, FlatValue]:
        """From gradients by consuming stage, summed in plan order, to gradients by source."""
        pairs = activations.seeded + [
            (tensor, adapt(gradient, tensor.device))
            for target in sorted(arrivals)
            for tensor, gradient in zip(
                activations.sent[target], arrivals[target].unpack(), strict=True
            )
            if gradient is not None and tensor.requires_grad
        ]
        leaves = activations.leaves()
        if pairs and (reaches_weights or leaves):
            roots, gradients = zip(*pairs, strict=True)
            if activations.meta.is_dry:
                # Given tensors, torch would suspend the dry run's modes, and a checkpoint's second
                # forward would differ from its first.
                roots = tuple(map(torch.autograd.graph.get_gradient_edge, roots))
            inputs = None if reaches_weights else leaves
            try:
                with self._leaving_no_trace(activations.meta):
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

    def _failure(
        self, step: _Step, arguments: list[Any], meta: RunMeta, error: Exception
    ) -> ModuleError:
        cause, name = summarize(error), whole_name(step.name)
        if isinstance(error, ModuleError) and source_of(error.field or "") == name:  # in a part
            return ModuleError(str(error), f"modules.{name}")
        if (bad := bad_id_behind(error)) is not None:
            given = zip(step.references, arguments, strict=False)
            needed = self._spec.needed([k for k, v in given if v is bad.ids] or step.references)
            inputs = " or ".join(f"'{source}'" for source in self._spec.inputs if source in needed)
            place = f" in row {meta.first_row + bad.row} of input {inputs}" if inputs else ""
            cause = f"IndexError: {bad.sentence(place)}"
        elif step.autocast and _ABOUT_A_LOW_TYPE.search(str(error)):
            cause += (
                f"; if the {self._device_type} cannot compute it in "
                f"{self._spec.autocast_of(step.spec)}, give it `dtype: float32` and no autocast"
            )
        return ModuleError(f"module '{name}' ({step.type}) raised {cause}", f"modules.{name}")

    def _enter(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = _Entry.apply(tensor)
        return adapt(tensor, self._device)

    def _in_training(self, step: _Step, meta: RunMeta) -> Callable[..., Any]:
        """Seeds the module's random numbers, and gives what is to be called for it."""
        seed = zlib.crc32(step.name.encode(), meta.randomness or 0)
        torch.default_generator.manual_seed(seed)
        if self._is_on_gpu:
            torch.cuda.manual_seed(seed)
        if step.is_foreign:
            seed_python(seed)
        module = step.module
        if meta.share == meta.loss_scale == 1 or not isinstance(module, L1Penalty):
            return module
        return _penalty_in_step(module, meta)


def _keywords_of(meta: RunMeta) -> dict[str, dict[str, Any]]:
    return msgpack.decode(meta.keywords) if meta.keywords else {}


def _reads(wiring: StageWiring) -> list[str]:
    reads = [reference for spec in wiring.modules for reference in spec.references]
    return reads + [reference for edge in wiring.outgoing for reference in edge.references]


def _spent_after(wiring: StageWiring) -> dict[str, list[str]]:
    """By module: the results of this stage that nothing reads after it."""
    last_reader = {
        source_of(reference): spec.name for spec in wiring.modules for reference in spec.references
    }
    sent = {source_of(reference) for edge in wiring.outgoing for reference in edge.references}
    spent: dict[str, list[str]] = {spec.name: [] for spec in wiring.modules}
    for name in spent.keys() - sent:
        spent[last_reader[name]].append(name)
    return spent


def _is_chain(wiring: StageWiring) -> bool:
    """Whether one value comes in, and each value is read once."""
    reads = _reads(wiring)
    arriving = sum(len(edge.references) for edge in wiring.incoming)
    return arriving <= 1 and len(reads) == len(set(map(source_of, reads)))


def _penalty_in_step(penalty: L1Penalty, meta: RunMeta) -> Any:
    """Its gradient comes from no loss, so it must take on the loss's scale by itself.

    An averaged one divides by a micro-batch's size, where the whole batch's is meant.
    """
    weight = penalty.weight * meta.loss_scale * (meta.share if penalty.size_average else 1)
    return lambda input: l1_penalty(input, weight, penalty.size_average)


def _seed(reference: str, value: Any, scale: float) -> list[tuple[Tensor, Tensor]]:
    """A scalar from which backward starts by itself, with its gradient; empty if it has none."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
        raise ModuleError(
            f"'{reference}' must be a scalar to be differentiated, but it {found}; "
            "reduce it with a loss module first",
            field=f"modules.{source_of(reference)}",
        )
    if not value.requires_grad:
        return []
    if not scale:
        _drop_nans_below(value.grad_fn)
    wide = torch.promote_types(value.dtype, torch.float32)  # torch refuses to fill with an overflow
    return [(value, torch.full_like(value, scale, dtype=wide).to(value.dtype))]


def _drop_nans_below(node: Any) -> None:
    """A mean over no targets is 0/0. Its weights must still get zeros, as in the whole batch."""
    if node is None:
        return
    following = [next_node for next_node, _ in node.next_functions]

    def hook(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        for gradient, next_node in zip(gradients, following, strict=True):
            if gradient is not None and gradient.numel() == 1:
                _drop_nans_below(next_node)
        return tuple(
            own if own is None or own.is_sparse else own.masked_fill(own.isnan(), 0)
            for own in gradients
        )

    node.register_hook(hook)
