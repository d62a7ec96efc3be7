"""Gives a worker its share of a module that has a `device_map`.

Every one of its workers has the whole tree of modules, and so knows each weight by the model's own
names, but has the data of its own weights alone. The worker that runs the model's `forward` calls
the others through the same proxies as a model that `distribute` has split.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from hetero.adapters import map_tensors
from hetero.modules.construction.partial import build_partly
from hetero.modules.experts.implementation import lay_out_for_cpu, use_cpu_kernels
from hetero.pipeline.device_maps import host_parts_of, parts_of
from hetero.spec import ModuleSpec
from hetero.split.calling.caller import ModuleCaller
from hetero.split.calling.chains import let_loops_chain
from hetero.split.calling.host import host_modules
from hetero.split.placement.device_map import Roots
from hetero.split.placement.moving import hollow_out, warn_of_ties
from hetero.split.results.kept_results import KeptResults
from hetero.split.results.kept_tensors import KeptTensor
from hetero.split.sharing import changes
from hetero.split.sharing.attributes import plain_attributes
from hetero.split.sharing.inventory import Inventory
from hetero.split.weights.empty_tensors import no_data
from hetero.split.weights.hosted import HostedWeights
from hetero.split.weights.remote_tensors import readable
from hetero.split.weights.remote_weights import RemoteWeights
from hetero.split.workers.parts import PartWorkers
from hetero.worker.gpu_modules import prepare_for_gpu
from hetero.worker.placing import adapt_host_parts
from hetero.worker.state.dry_run import undoing
from hetero.worker.state.weights import ELSEWHERE
from hetero.worker.worker import Worker

Compile = Callable[..., None]
"""`Compiler.compile`."""


def set_up_share(
    worker: Worker, module: ModuleSpec, build: Callable[[], nn.Module], compile: Compile | None
) -> nn.Module:
    """`build` makes the whole module, on the CPU."""
    name, device = worker.context.name, worker.context.device

    def needed(built: nn.Module) -> list[Tensor]:
        modules, weights = _share_of(name, built, parts_of(module, built))
        values = tuple(value for member in modules for value in plain_attributes(member).values())
        held = changes.parts_of(values, (nn.Module, nn.Parameter, np.ndarray))
        return weights + [part for part in held if isinstance(part, Tensor)]

    model = build_partly(build, needed)
    parts = parts_of(module, model)
    modules, weights = _share_of(name, model, parts)
    own = set(map(id, weights))
    on_host = [part for part in host_parts_of(module, model) if part in modules]
    staying = set(map(id, _weights_of(on_host)))
    for weight in _weights_of([model]):
        if id(weight) not in own:
            weight.data = no_data(weight.dtype, weight.shape, device)
        elif id(weight) not in staying:
            weight.data = weight.data.to(device)
    adapt_host_parts(on_host, worker.context)
    if worker.context.is_on_gpu:
        prepare_for_gpu([model], device, only=set(modules))
    use_cpu_kernels([model])
    lay_out_for_cpu(modules)
    if compile is not None:
        compile(model, partial(_is_here, set(modules), own), _with_its_data)
    if name in parts:
        for weight in _weights_of([model]):
            setattr(weight, ELSEWHERE, id(weight) not in own)
        host_modules(worker, parts[name])
    else:
        _call_parts(worker, module.name, model, parts)
    return model


def _is_here(modules: set[nn.Module], weights: set[int], module: nn.Module) -> bool:
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return module in modules and weights.issuperset(map(id, own))


class _Peers(PartWorkers):
    """A worker that is busy with the next batch would be slow to hand a kept result over."""

    learns_to_send = True

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.peers)
        self.keeps_results = not worker.context.is_in_process
        self._overlap = worker.context.overlap

    def before_write(self, address: str, name: str) -> None:
        undo = undoing.get()
        if undo is not None and self.caller.call(address, HostedWeights.set_aside, name).wait():
            undo.callback(self._put_back, address, name)

    def note_use(self, weights: Iterable[Tensor]) -> None:
        self._overlap.note_use(weights)

    def await_earlier_gradients(self, weights: Iterable[Tensor]) -> None:
        self._overlap.await_earlier_gradients(weights)

    def _put_back(self, address: str, name: str) -> None:
        self.note_change()
        self.caller.call(address, HostedWeights.put_back, name).wait()


def _call_parts(worker: Worker, name: str, model: nn.Module, parts: Mapping[str, Roots]) -> None:
    context, peers = worker.context, _Peers(worker)
    results = KeptResults(peers)
    replica = f"#{context.replica}" if context.replica else ""
    callers = [
        ModuleCaller(RemoteWeights(peers, address + replica), results, Inventory(roots))
        for address, roots in parts.items()
    ]
    for caller in callers:
        caller.follow(lambda probe: probe.to(context.device))
        hollow_out(caller, None, {}, contextlib.ExitStack())
    let_loops_chain(model, contextlib.ExitStack())
    warn_of_ties(model, name)

    def before(*_: Any) -> None:
        peers.note_change()  # a step or a load may have come between

    def after(_: nn.Module, args: Any, result: Any) -> Any:
        for caller in callers:
            caller.mirror.clear()
        return map_tensors(_with_its_data, result, strict=False)

    model.register_forward_pre_hook(before)
    model.register_forward_hook(after)


def _with_its_data(tensor: Tensor) -> Tensor:
    if type(tensor) is KeptTensor:
        return tensor.view_as(tensor)
    return readable(tensor)


def _share_of(
    worker: str, model: nn.Module, parts: Mapping[str, Roots]
) -> tuple[list[nn.Module], list[Tensor]]:
    """The modules that run on a worker, and the weights that lie there."""
    if worker in parts:
        roots = parts[worker].values()
        return [module for root in roots for module in root.modules()], _weights_of(roots)
    moved = [root for roots in parts.values() for root in roots.values()]
    gone = {id(member) for root in moved for member in (*root.modules(), *_weights_of([root]))}
    return (
        [module for module in model.modules() if id(module) not in gone],
        [weight for weight in _weights_of([model]) if id(weight) not in gone],
    )


def _weights_of(roots: Iterable[nn.Module]) -> list[Tensor]:
    return [weight for root in roots for weight in (*root.parameters(), *root.buffers())]
