"""Moves modules to their workers, and back. Until all have arrived, the model is untouched."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from hetero.errors import SpecError, summarize
from hetero.split.calls import Cargo, Inventory, info_of
from hetero.split.device_map import Roots
from hetero.split.host import Host
from hetero.split.plain_optimizers import watch_for_plain_optimizers
from hetero.split.proxies import (
    Place,
    check_shapes_first,
    close,
    make_proxy,
    make_real,
    make_stand_in,
    proxy_class,
    save_plain_tensors,
)
from hetero.split.shipping import Twins
from hetero.split.stand_ins import Home, StandIn
from hetero.split.store import Store
from hetero.split.team import Team

logger = logging.getLogger(__name__)

HOOK_TABLES = [name for name in vars(nn.Module()) if "hook" in name]


class Split:
    """One model's modules on their workers."""

    def __init__(
        self,
        model: nn.Module,
        assigned: Mapping[str, Roots],
        fallback: str | None,
        address: str | None,
        timeout: float,
        dtype: torch.dtype | None = None,
        outer_dtype: torch.dtype | None = None,
    ) -> None:
        inventories = {device: Inventory(roots) for device, roots in assigned.items()}
        cargoes = {device: _cargo_of(model, each) for device, each in inventories.items()}
        paths = {device: list(roots) for device, roots in assigned.items()}
        self.team = Team(paths, fallback, address, timeout)
        self._undo = ExitStack()
        try:
            self._hosts = [
                Host(Store(self.team, device), inventory, dtype, outer_dtype)
                for device, inventory in inventories.items()
            ]
            self._send(cargoes)
        except BaseException:
            self.team.close()
            raise
        self._hollow_out(model)
        watch_for_plain_optimizers()

    def gather(self) -> None:
        """Make the model plain again, with the weights and gradients that the workers have."""
        stand_ins = {
            id(weight): weight
            for host in self._hosts
            for module in host.inventory.modules.values()
            for weight in (*module._parameters.values(), *module._buffers.values())
            if isinstance(weight, StandIn)
        }
        fetched = [(each, each.read(), each.grad) for each in stand_ins.values()]
        gradients = [each.read() if isinstance(each, StandIn) else None for *_, each in fetched]
        for (weight, data, _), gradient in zip(fetched, gradients, strict=True):
            make_real(weight, data, gradient)
        self._undo.close()
        self.team.close()

    def _send(self, cargoes: Mapping[str, Cargo]) -> None:
        installing = [self.team.crew.call(to, "install", cargo) for to, cargo in cargoes.items()]
        for host, installed in zip(self._hosts, installing, strict=True):
            installed.result()
            host.store.write(host.inventory.weights)
            for name, parameter in host.inventory.parameters.items():
                if parameter.grad is not None:
                    host.store.call("set_gradient", name, parameter.grad, False)

    def _hollow_out(self, model: nn.Module) -> None:
        moved: set[int] = set()
        for host in self._hosts:
            inventory = host.inventory
            for name, weight in inventory.weights.items():
                if not isinstance(weight, StandIn):  # a buffer may be listed under two names
                    make_stand_in(weight, Home(host.store, name))
            for path in inventory.paths.values():
                make_proxy(inventory.modules[path], Place(self, host, path), self._undo)
            moved |= inventory.paths.keys()
        for path, module in model.named_modules():
            tied = [each for each in module._parameters.values() if isinstance(each, StandIn)]
            if tied and id(module) not in moved:
                logger.warning(
                    "'%s' stays in the caller, and will fetch the tied weight '%s' for every "
                    "call; add it to the device map to avoid that",
                    *(path, tied[0].home.name),
                )
            if tied or id(module) in moved:
                self._undo.enter_context(module.register_state_dict_post_hook(save_plain_tensors))
        self._undo.enter_context(model.register_load_state_dict_pre_hook(check_shapes_first))
        if not hasattr(model, "close"):
            vars(model)["close"] = partial(close, model)
            self._undo.callback(vars(model).pop, "close", None)


def _cargo_of(model: nn.Module, inventory: Inventory) -> Cargo:
    """Hooks are left behind, since they run in the caller."""
    modules = inventory.modules.values()
    tables = [table for each in modules for name in HOOK_TABLES if (table := vars(each)[name])]
    tables = [table for table in tables if isinstance(table, dict)]
    what = ", ".join(f"'{path}'" for path in inventory.roots if path) or type(model).__name__
    try:
        shipment = Twins([*inventory.weights.values(), *tables]).ship(dict(inventory.roots))
        for original in map(type, modules):
            proxy_class(original)  # a class may refuse to have subclasses
    except Exception as error:
        raise SpecError(
            f"{what} cannot be sent to a worker ({summarize(error)}); keep what cannot be pickled "
            "out of a module's attributes, or leave that module in the caller"
        ) from error
    shipped = set(map(id, shipment.mutables))
    for path, module in model.named_modules():
        if id(module) in shipped and id(module) not in inventory.paths:
            raise SpecError(
                f"an attribute within {what} refers to '{path or type(model).__name__}', which "
                "would not be on the same worker; move them together, or drop the reference"
            )
    return Cargo(
        shipment.data,
        [tensor.detach() for tensor in shipment.tensors],
        {name: info_of(each) for name, each in inventory.parameters.items()},
        {name: info_of(each) for name, each in inventory.buffers.items()},
        len(tables),
    )
