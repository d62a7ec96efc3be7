"""`distribute(model, "auto")`: cuts a model into blocks, and has the chooser place them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from torch import nn

from hetero.modules.analysis import sizes
from hetero.modules.analysis.blocks import blocks_of, pieces_of
from hetero.modules.analysis.families import TABLES
from hetero.runtime.resources import find_resources
from hetero.scheduler import Resources, WorkerRequest, place
from hetero.scheduler.auto import check_fit_on_cpu
from hetero.scheduler.auto_parts import Use, choose_places, rooms_for
from hetero.scheduler.choosing import choose
from hetero.scheduler.costs import CPU, Edge, Problem, Unit, crossing_seconds
from hetero.scheduler.plan import Choice, choices_table
from hetero.spec.device_maps import dotted
from hetero.spec.fields import device_of_place
from hetero.split.placement.device_map import Roots
from hetero.split.workers.driver import SplitOptions

_POSITIONS = 64  # that a call is taken to have, since its inputs are not known


class DeviceMap(dict[str, str]):
    """A device map, with the `choices` behind it: each block's device, bytes and reason."""

    choices: tuple[Choice, ...] = ()

    def explain(self) -> str:
        return choices_table(self.choices)


def choose_device_map(
    model: nn.Module,
    capacities: Mapping[str, float],
    copies: sizes.Copies | None,
    resources: Resources,
) -> DeviceMap:
    """`copies` are the optimizer's, or None for inference."""
    pieces = pieces_of(model, copies)
    if capacities.keys() - {CPU} and any(piece.use is Use.EXPERTS for piece in pieces):
        total = sizes.held_bytes(model, sizes.weights_of(model), copies)
        gpu = max(sorted(capacities.keys() - {CPU}), key=capacities.__getitem__)
        rooms = rooms_for(gpu, capacities, resources)
        places, of_parts = choose_places(type(model).__name__, pieces, total, rooms)
        device_map = DeviceMap({"": gpu} | places)
        staying = total - sum(piece.bytes for piece in pieces if piece.paths[0] in places)
        device_map.choices = Choice("", gpu, staying, "every token uses it, or it fits"), *of_parts
        return device_map
    return _by_cost(model, capacities, copies)


def _by_cost(
    model: nn.Module, capacities: Mapping[str, float], copies: sizes.Copies | None
) -> DeviceMap:
    on_gpus = [size for device, size in capacities.items() if device != CPU]
    blocks = blocks_of(model, max(on_gpus, default=capacities[CPU]), copies)
    weights = sizes.own_weights(blocks)
    units = [
        Unit(
            path,
            sizes.held_bytes(block, weights[path], copies),
            *sizes.estimate_seconds(block, _POSITIONS, result_bytes=0),
        )
        for path, block in blocks.items()
    ]
    # The weights of the modules that are cut into blocks stay with those modules.
    in_blocks = {id(weight) for own in weights.values() for weight in own}
    loose = {
        name: sizes.held_bytes(model, [weight], copies)
        for name, weight in (*model.named_parameters(), *model.named_buffers())
        if id(weight) not in in_blocks
    }
    units += [Unit(name, size, 0.0, 0.0, CPU) for name, size in loose.items()]
    ties = sizes.sharing_pairs(
        {path: [*sizes.weights_of(block), *block.modules()] for path, block in blocks.items()}
    )
    choices = choose(Problem(units, list(_edges(blocks)), capacities, ties))

    devices = {choice.module: choice.device for choice in choices}
    device, *others = set(devices.values()) or [CPU]
    if not others and sum(unit.bytes for unit in units) <= capacities[device]:
        device_map, reason = DeviceMap({"": device}), "the whole model fits there"
    else:
        check_fit_on_cpu(loose, capacities[CPU])
        device_map = DeviceMap(_merged(model, "", devices))
        device, reason = CPU, "its module is cut, so it stays in your process"
    of_loose = [Choice(name, device, size, reason) for name, size in loose.items()]
    device_map.choices = (*choices, *of_loose)
    return device_map


def check_gpu_memory(assigned: Mapping[str, Roots], options: SplitOptions, on_host: Roots) -> None:
    """Refuse weights that the GPUs have no room for, before any worker starts."""
    if set(map(device_of_place, assigned)) <= {CPU}:
        return
    resources = find_resources(options.address, options.in_process, with_memory=True)
    if any(node.gpu_memory for node in resources.nodes):
        requests = [
            WorkerRequest(
                name, device_of_place(name), tuple(roots), held=_weight_bytes(roots, on_host)
            )
            for name, roots in assigned.items()
        ]
        # Whether Ray has a GPU free is for the start to find, which waits for one to be released.
        idle = (
            replace(node, free_cpus=node.cpus, free_gpus=node.gpus, gpu_usage=())
            for node in resources.nodes
        )
        place(requests, replace(resources, nodes=tuple(idle)), fallback=options.fallback)


def _weight_bytes(roots: Roots, on_host: Roots) -> dict[str, int]:
    apart = {id(weight) for part in on_host.values() for weight in sizes.weights_of(part)}
    return {
        path or type(roots[path]).__name__: sizes.bytes_of(w for w in weights if id(w) not in apart)
        for path, weights in sizes.own_weights(roots).items()
    }


def _edges(blocks: Roots) -> Iterator[Edge]:
    """The order in which a model lists its blocks is taken for the order in which it calls them."""
    width = 1
    for path, following in pairwise(blocks):
        width = _width_of(blocks[path]) or width
        yield Edge(path, following, crossing_seconds(4 * _POSITIONS * width))


def _width_of(block: nn.Module) -> int:
    """A guess at the last size of its result, or 0."""
    for part in reversed(list(block.modules())):
        weight = part._parameters.get("weight")
        if weight is not None and not nn.parameter.is_lazy(weight) and weight.dim():
            return weight.shape[-1 if isinstance(part, TABLES) else 0]
    return 0


def _merged(module: nn.Module, path: str, devices: Mapping[str, str]) -> dict[str, str]:
    """A module whose blocks share a device moves whole, and so is called once."""
    if path in devices:
        return {path: devices[path]}
    inside: dict[str, str] = {}
    for name, child in module._modules.items():
        inside |= _merged(child, dotted(path, name), devices) if child is not None else {}
    has_own_weights = any([*module._parameters, *module._buffers])
    if len(used := set(inside.values())) == 1 and not has_own_weights:
        return {path: used.pop()}
    return inside
