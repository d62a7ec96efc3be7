"""How modules that exist in the caller get to a worker. Their weights follow, in pieces."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetero.adapters import adapt
from hetero.errors import SpecError, summarize
from hetero.modules.experts.implementation import use_cpu_kernels
from hetero.spec.device_maps import is_within
from hetero.split.calling.host import host_modules
from hetero.split.calling.proxies import proxy_class
from hetero.split.placement.device_map import Roots
from hetero.split.results.held import info_of
from hetero.split.sharing.attributes import plain_attributes
from hetero.split.sharing.inventory import Inventory
from hetero.split.sharing.pickling import SharedObjects
from hetero.storage.state_dicts import TensorInfo
from hetero.worker.gpu_modules import prepare_for_gpu
from hetero.worker.placing import adapt_host_parts
from hetero.worker.worker import Worker

HOOK_TABLES = [name for name in vars(nn.Module()) if "hook" in name]


class Delivery(NamedTuple):
    """Modules by their path, without their hooks, and with weights that are yet to be written."""

    data: bytes
    tensors: list[Tensor]
    parameters: dict[str, TensorInfo]
    buffers: dict[str, TensorInfo]
    hook_tables: int
    trainable_buffers: list[str]
    on_host: list[str]  # the paths of its host parts


def delivery_of(model: nn.Module, inventory: Inventory, on_host: Roots) -> Delivery:
    """Hooks are left behind, since they run in the caller."""
    modules = inventory.modules.values()
    tables = [table for module in modules for name in HOOK_TABLES if (table := vars(module)[name])]
    tables = [table for table in tables if isinstance(table, dict)]
    what = ", ".join(f"'{path}'" for path in inventory.roots if path) or type(model).__name__
    try:
        pickled = SharedObjects([*inventory.weights.values(), *tables]).ship(dict(inventory.roots))
        for original in map(type, modules):
            proxy_class(original)  # a class may refuse to have subclasses
    except Exception as error:
        raise SpecError(
            f"{what} cannot be sent to a worker ({summarize(error)}); keep what cannot be pickled "
            "out of a module's attributes, or leave that module in the caller"
        ) from error
    shipped = set(map(id, pickled.mutables))
    for path, module in model.named_modules():
        if id(module) in shipped and id(module) not in inventory.paths:
            raise SpecError(
                f"an attribute within {what} refers to '{path or type(model).__name__}', which "
                "would not be on the same worker; move them together, or drop the reference"
            )
    return Delivery(
        pickled.data,
        [tensor.detach() for tensor in pickled.tensors],
        {name: info_of(weight) for name, weight in inventory.parameters.items()},
        {name: info_of(buffer) for name, buffer in inventory.buffers.items()},
        len(tables),
        [name for name, buffer in inventory.buffers.items() if buffer.requires_grad],
        [inventory.paths[id(part)] for part in on_host.values() if id(part) in inventory.paths],
    )


def install(worker: Worker, delivery: Delivery) -> None:
    """Take in the modules. The caller then writes their weights into the host's `state_dict`."""
    context = worker.context

    def empty(name: str, info: TensorInfo) -> Tensor:
        is_on_host = any(is_within(name, path) for path in delivery.on_host)
        return torch.empty(info[1], dtype=info[0], device="cpu" if is_on_host else context.device)

    parameters = [nn.Parameter(empty(*item), False) for item in delivery.parameters.items()]
    buffers = [
        empty(name, info).requires_grad_(name in delivery.trainable_buffers)
        for name, info in delivery.buffers.items()
    ]
    hook_tables: list[Any] = [OrderedDict() for _ in range(delivery.hook_tables)]
    roots, _ = SharedObjects([*parameters, *buffers, *hook_tables]).receive(
        delivery.data, adapt(delivery.tensors, context.device)
    )
    modules = Inventory(roots).modules if delivery.on_host else {}
    on_host = [modules[path] for path in delivery.on_host]
    for member in (member for part in on_host for member in part.modules()):
        vars(member).update(adapt(plain_attributes(member), "cpu", strict=False))
    adapt_host_parts(on_host, context)
    use_cpu_kernels(roots.values())
    if context.is_on_gpu:
        prepare_for_gpu(roots.values(), context.device)
    context.weights.replace(roots)
    host_modules(worker, roots)
