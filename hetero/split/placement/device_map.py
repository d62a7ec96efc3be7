"""From a device map to the modules that each worker is to hold, or to a refusal that names one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from hetero import compat
from hetero.errors import SpecError, did_you_mean
from hetero.runtime.autograd import OnWorkers
from hetero.spec.fields import canonical_device
from hetero.split.sharing.attributes import plain_attributes
from hetero.split.sharing.inventory import dotted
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
    """By device. The longest key wins, and a module that is divided stays in the caller."""
    if not isinstance(device_map, Mapping) or not device_map:
        raise SpecError(
            f"device_map is {device_map!r:.60}; pass a dict from names of submodules to devices, "
            "such as {'encoder': 'cuda'}",
            "device_map",
        )
    devices = {_known_key(model, key): _device(key, value) for key, value in device_map.items()}
    assigned: defaultdict[str, Roots] = defaultdict(dict)
    for path, module, device in _undivided(model, "", None, devices):
        assigned[device][path] = module
    _check_nothing_is_on_two_workers(assigned)
    return dict(assigned)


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


def _known_key(model: nn.Module, key: Any) -> str:
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    if key in paths:
        return key
    if key in (name for name, _ in _weights(model, "")):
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


def _device(key: str, value: Any) -> str:
    text = f"cuda:{value}" if type(value) is int else str(value)
    device = canonical_device(text)
    if device is None:
        hint = did_you_mean(text, ["cpu", "cuda"]) or "; use cpu, cuda or cuda:N"
        raise SpecError(f"{value!r:.60}, given for {_label(key)}, is not a device{hint}", key)
    return device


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
