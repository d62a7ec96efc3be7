"""`distribute(model, "auto")`: cuts a model into blocks, and has the chooser place them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from torch import nn

from hetero.modules.analysis import sizes
from hetero.modules.analysis.families import TABLES
from hetero.runtime.resources import find_resources
from hetero.scheduler import WorkerRequest, place
from hetero.scheduler.auto import check_fit_on_cpu
from hetero.scheduler.choosing import choose
from hetero.scheduler.costs import CPU, Edge, Problem, Unit, crossing_seconds
from hetero.scheduler.plan import Choice, choices_table
from hetero.split.placement.device_map import Roots
from hetero.split.sharing.inventory import dotted
from hetero.split.workers.driver import SplitOptions

_POSITIONS = 64  # that a call is taken to have, since its inputs are not known
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class DeviceMap(dict[str, str]):
    """A device map, with the `choices` behind it: each block's device, bytes and reason."""

    choices: tuple[Choice, ...] = ()

    def explain(self) -> str:
        return choices_table(self.choices)


def choose_device_map(
    model: nn.Module, capacities: Mapping[str, float], copies: sizes.Copies | None
) -> DeviceMap:
    """`copies` are the optimizer's, or None for inference."""
    on_gpus = [size for device, size in capacities.items() if device != CPU]
    blocks = _blocks(model, max(on_gpus, default=capacities[CPU]), copies)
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


def check_gpu_memory(assigned: Mapping[str, Roots], options: SplitOptions) -> None:
    """Refuse weights that the GPUs have no room for, before any worker starts."""
    if set(assigned) <= {CPU}:
        return
    resources = find_resources(options.address, options.in_process, with_memory=True)
    if any(node.gpu_memory for node in resources.nodes):
        requests = [
            WorkerRequest(device, device, tuple(roots), held=_weight_bytes(roots))
            for device, roots in assigned.items()
        ]
        # Whether Ray has a GPU free is for the start to find, which waits for one to be released.
        idle = (
            replace(node, free_cpus=node.cpus, free_gpus=node.gpus, gpu_usage=())
            for node in resources.nodes
        )
        place(requests, replace(resources, nodes=tuple(idle)), fallback=options.fallback)


def _weight_bytes(roots: Roots) -> dict[str, int]:
    return {
        path or type(roots[path]).__name__: sizes.bytes_of(weights)
        for path, weights in sizes.own_weights(roots).items()
    }


def _blocks(model: nn.Module, most_bytes: float, copies: sizes.Copies | None) -> Roots:
    """The submodules that move as a whole, by their paths."""
    # A transformers model names the classes of its blocks.
    unsplit = {
        name for part in model.modules() for name in getattr(part, "_no_split_modules", None) or ()
    }

    def blocks_in(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        fits = sizes.held_bytes(module, sizes.weights_of(module), copies) <= most_bytes
        if _is_block(module, unsplit, fits, is_root=not path):
            yield path, module
            return
        for name, child in module._modules.items():
            if child is not None:
                yield from blocks_in(child, dotted(path, name))

    return dict(blocks_in(model, ""))


def _edges(blocks: Roots) -> Iterator[Edge]:
    """The order in which a model lists its blocks is taken for the order in which it calls them."""
    width = 1
    for path, following in pairwise(blocks):
        width = _width_of(blocks[path]) or width
        yield Edge(path, following, crossing_seconds(4 * _POSITIONS * width))


def _is_block(module: nn.Module, unsplit: set[str], fits: bool, is_root: bool) -> bool:
    """Whether it moves as a whole. Torch's own layers read their children's weights directly."""
    parts = list(module.modules())[1:]
    if not parts or type(module).__name__ in unsplit:
        return True
    if is_root or isinstance(module, _CONTAINERS):
        return False
    holds_blocks = any(isinstance(part, (*_CONTAINERS, *TABLES)) for part in parts)
    has_own_weights = bool(list(module.parameters(recurse=False)))
    is_torchs = type(module).__module__.startswith("torch.nn.")
    if is_torchs:
        return not holds_blocks
    return fits and (has_own_weights or not holds_blocks)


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
