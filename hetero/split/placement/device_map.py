"""From a device map to the modules that each worker is to hold, or to a refusal that names one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher, get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from hetero import compat
from hetero.errors import SpecError, did_you_mean
from hetero.runtime.autograd import OnWorkers
from hetero.spec.device_maps import dotted, expand, is_pattern
from hetero.spec.fields import HOST, canonical_place
from hetero.split.sharing.attributes import plain_attributes
from hetero.split.weights.remote_tensors import RemoteTensor

Roots = dict[str, nn.Module]
"""The outermost modules that move to one worker, by their path in the model."""


def assign(model: nn.Module, device_map: Any) -> dict[str, Roots]:
    """As `divide`, for a model that has its weights, and every part of which can move."""
    assigned = divide(model, device_map)
    for roots in assigned.values():
        for prefix, root in roots.items():
            for path, module in root.named_modules(prefix=prefix):
                _check_movable(path, module)
    _check_no_weight_is_a_view(model, assigned)
    return assigned


def divide(model: nn.Module, device_map: Any) -> dict[str, Roots]:
    """By worker. The longest key wins, and a module that is divided stays in the caller."""
    places = _places(model, device_map)
    workers = {path: place for path, place in places.items() if place != HOST}
    assigned: defaultdict[str, Roots] = defaultdict(dict)
    for path, module, place in _undivided(model, "", None, workers):
        assigned[place][path] = module
    _check_nothing_is_on_two_workers(assigned)
    if HOST in places.values():
        _check_no_tie_leaves_the_host(model, host_parts(model, device_map))
    return dict(assigned)


def host_parts(model: nn.Module, device_map: Any) -> Roots:
    """Each stays in the process that `divide` gives it to, by the other keys."""
    parts = _undivided(model, "", None, _places(model, device_map))
    return {path: module for path, module, place in parts if place == HOST}


def _places(model: nn.Module, device_map: Any) -> dict[str, str]:
    """With each pattern replaced by the paths that it stands for."""
    if not isinstance(device_map, Mapping) or not device_map:
        raise SpecError(
            f"device_map is {device_map!r:.60}; pass a dict from names of submodules to devices, "
            "such as {'encoder': 'cuda'}",
            "device_map",
        )
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    places = {_known_key(model, paths, key): _place(key, to) for key, to in device_map.items()}
    if not any(map(is_pattern, places)):
        return places
    return {key: place for path in paths for key, place in expand(path, places).items()}


def check_stand_alone(model: nn.Module, assigned: Mapping[str, Roots]) -> None:
    """Where each worker builds its own parts, a plain attribute cannot lead to another's."""
    homes = {
        _identity_of(part): device
        for device, roots in assigned.items()
        for root in roots.values()
        for part in (*root.modules(), *root.parameters(), *root.buffers())
    }
    names = {id(module): path for path, module in model.named_modules()}
    names |= {_identity_of(weight): name for name, weight in _weights(model, "")}
    for path, module in model.named_modules():
        home = homes.get(id(module))
        for key, value in plain_attributes(module).items():
            for part in _modules_and_tensors_in(value):
                identity = _identity_of(part)
                is_proxied = home is None and type(part) is not Tensor
                if identity in names and homes.get(identity) != home and not is_proxied:
                    raise SpecError(
                        f"the attribute '{dotted(path, key)}' refers to "
                        f"{_label(names[identity])}, which would be on another worker; move them "
                        "together, or drop the reference",
                        dotted(path, key),
                    )


def _modules_and_tensors_in(value: Any) -> Iterator[Any]:
    leaves = (getattr(leaf, "__self__", leaf) for leaf in compat.tree_leaves(value))
    return (leaf for leaf in leaves if isinstance(leaf, nn.Module | Tensor))


def _identity_of(part: Any) -> int:
    is_dense = isinstance(part, Tensor) and _fault_of(part) is None
    return compat.storage_id(part) if is_dense else id(part)


def _known_key(model: nn.Module, paths: list[str], key: Any) -> str:
    if key in paths:
        return key
    if isinstance(key, str) and is_pattern(key):
        if any(fnmatchcase(path, key) for path in paths if path):
            return key
        nearest = ", ".join(f"'{name}'" for name in _nearest(key, paths[1:]))
        hint = f"; the nearest names are {nearest}" if nearest else "; it has none"
    elif key in (name for name, _ in _weights(model, "")):
        hint = f"; it is a weight, so name its module '{key.rpartition('.')[0]}'"
    elif longer := [path for path in paths if path.endswith(f".{key}")]:
        hint = f"; did you mean '{min(longer, key=len)}'?"
    else:
        children = ", ".join(f"'{name}'" for name in list(model._modules)[:10]) or "''"
        hint = did_you_mean(str(key), paths) or f"; its names start with {children}"
        if others := [f"'{path}'" for path in get_close_matches(str(key), paths, n=4)[1:]]:
            hint += f" (or {', '.join(others)})"
    raise SpecError(
        f"device_map key {key!r} matches no submodule of {type(model).__name__}{hint}", str(key)
    )


def _nearest(pattern: str, paths: list[str]) -> list[str]:
    """By how alike their endings are, and only one of those that differ in a number alone."""
    wanted = pattern.replace("*", "").strip(".")[-200:]
    first_of_kind = {re.sub(r"\d+", "0", path): path for path in reversed(paths)}

    def likeness(path: str) -> float:
        ending = ".".join(path.split(".")[-wanted.count(".") - 1 :])
        return SequenceMatcher(None, wanted, ending).ratio()

    return sorted(first_of_kind.values(), key=likeness, reverse=True)[:4]


def _place(key: str, value: Any) -> str:
    text = f"cuda:{value}" if type(value) is int else str(value)
    place = canonical_place(text)
    if place is None:
        hint = did_you_mean(text, ["cpu", "cuda", HOST]) or "; use cpu, cuda, cuda:N or host"
        raise SpecError(f"{value!r:.60}, given for {_label(key)}, is not a device{hint}", key)
    return place


def _undivided(
    module: nn.Module, path: str, device: str | None, devices: Mapping[str, str]
) -> Iterator[tuple[str, nn.Module, str]]:
    device = devices.get(path, device)
    inside = {target for key, target in devices.items() if key.startswith(dotted(path, ""))}
    if inside <= {device}:
        if device is not None:
            yield path, module, device
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _undivided(child, dotted(path, name), device, devices)


def _check_nothing_is_on_two_workers(assigned: Mapping[str, Roots]) -> None:
    first_seen: dict[int, tuple[str, str]] = {}
    for device, roots in assigned.items():
        for prefix, root in roots.items():
            for name, part in (*root.named_modules(prefix=prefix), *_weights(root, prefix)):
                other, other_device = first_seen.setdefault(id(part), (name, device))
                if other_device != device:
                    kind = "module" if isinstance(part, nn.Module) else "tied weight"
                    raise SpecError(
                        f"'{other}' on {other_device} and '{name}' on {device} are one {kind}, "
                        "which cannot be on two workers; give them the same device",
                        name,
                    )


def _check_no_tie_leaves_the_host(model: nn.Module, on_host: Roots) -> None:
    inside = {
        name: weight for path, part in on_host.items() for name, weight in _weights(part, path)
    }
    names = {id(weight): name for name, weight in inside.items()}
    for name, weight in _weights(model, ""):
        if id(weight) in names and name not in inside:
            raise SpecError(
                f"'{names[id(weight)]}' on the host and '{name}' are one tied weight, which cannot "
                "lie in two memories; put both on the host, or neither",
                name,
            )


def _check_movable(path: str, module: nn.Module) -> None:
    if isinstance(module, OnWorkers):
        raise _immovable(path, "is on a worker already; leave it out, or hetero.gather it first")
    if isinstance(module, torch.jit.ScriptModule) or "forward" in vars(module):
        raise _immovable(path, "is scripted, compiled or has a patched forward; pass the plain one")
    for key, weight in (*module._parameters.items(), *module._buffers.items()):
        if weight is not None and (fault := _fault_of(weight)):
            raise _immovable(dotted(path, key), fault)


def _fault_of(weight: Tensor) -> str | None:
    if isinstance(weight, RemoteTensor):
        return "is tied to a weight that is on a worker already; split the model in one call"
    if nn.parameter.is_lazy(weight):
        return "has no shape yet; run the model once first"
    if weight.is_meta:
        return "is on the meta device; load its values first"
    is_dense = weight.layout is torch.strided and not (weight.is_quantized or weight.is_nested)
    if type(weight) not in (Tensor, nn.Parameter) or not is_dense:
        return "is sparse, quantized or of a tensor subclass; leave its module in the caller"
    if weight.is_inference() or not weight.is_leaf:
        return "was made in inference mode or is part of a graph; replace it with a detached clone"
    if compat.hooks_of(weight) or compat.accumulation_hooks_of(weight):
        return "has a gradient hook, which would not be called; remove the hook"
    return None


def _check_no_weight_is_a_view(model: nn.Module, assigned: Mapping[str, Roots]) -> None:
    """Two tensors over one memory would part silently, as each moves by itself."""
    moving = {
        id(weight)
        for roots in assigned.values()
        for root in roots.values()
        for _, weight in _weights(root, "")
    }
    dense = [
        named for named in _weights(model, "") if _fault_of(named[1]) is None and named[1].numel()
    ]
    other_name, other, end = "", None, 0
    for name, weight in sorted(dense, key=lambda named: named[1].data_ptr()):
        start = weight.data_ptr()
        if start < end and other is not weight and moving & {id(other), id(weight)}:
            raise _immovable(
                name, f"shares memory with '{other_name}'; tie them as one Parameter instead"
            )
        # Others may lie in the gaps of one that is not contiguous.
        own_end = start + (weight.nbytes if weight.is_contiguous() else 1)
        if own_end > end:
            other_name, other, end = name, weight, own_end


def _weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(prefix, remove_duplicate=False)
    yield from module.named_buffers(prefix, remove_duplicate=False)


def _immovable(name: str, fault: str) -> SpecError:
    return SpecError(f"{_label(name)} cannot move to a worker, as it {fault}", name or None)


def _label(path: str) -> str:
    return f"'{path}'" if path else "the module"
