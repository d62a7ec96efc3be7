"""Moves modules to their workers, and back. Until all have arrived, the model is untouched."""

import contextlib
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from hetero.errors import HeteroError, SpecError, summarize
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
from hetero.split.stand_ins import Home, Loan, StandIn
from hetero.split.store import Store
from hetero.split.team import Team
from hetero.split.views import views_in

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
        views = views_in(model, [each.weights for each in inventories.values()])
        paths = {device: list(roots) for device, roots in assigned.items()}
        self.team = Team(paths, fallback, address, timeout)
        self._undo = contextlib.ExitStack()
        try:
            self._hosts = [
                Host(Store(self.team, device), inventory, dtype, outer_dtype)
                for device, inventory in inventories.items()
            ]
            self._send(cargoes)
        except BaseException:
            self.team.close()
            raise
        self._hollow_out(model, views)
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
        for host in self._hosts:
            host.store.exports.write_back()
            host.store.exports.clear()
        fetched = [(each, each.cache(), each.grad) for each in stand_ins.values()]
        gradients = [each.cache() if isinstance(each, StandIn) else None for *_, each in fetched]
        self._bring_views_home(with_unread=True)
        for (weight, cache, _), gradient in zip(fetched, gradients, strict=True):
            make_real(weight, cache.values, gradient.values if gradient else None)
        self._undo.close()
        self.team.close()

    def close(self) -> None:
        """Views of weights that the program has kept stay readable, with their last values."""
        try:
            with contextlib.suppress(HeteroError):  # if a worker is gone, their next use says so
                self._bring_views_home(with_unread=False)
        finally:
            self.team.close()
            self.team.note_change()
            for host in self._hosts:
                host.store.exports.clear()

    def _bring_views_home(self, with_unread: bool) -> None:
        """All are fetched before any is cut off, so that a failure leaves them as they were."""
        unread = [torch.device("cpu")] if with_unread else []
        caches = [
            reference.cache(device)
            for host in self._hosts
            for reference in host.store.references()
            for device in list(reference.caches) or unread
        ]
        for cache in caches:
            cache.refresh()
        for cache in caches:
            cache.reference.keep_local(cache)

    def _send(self, cargoes: Mapping[str, Cargo]) -> None:
        installing = [self.team.crew.call(to, "install", cargo) for to, cargo in cargoes.items()]
        for host, installed in zip(self._hosts, installing, strict=True):
            installed.result()
            host.store.write(host.inventory.weights)
            for name, parameter in host.inventory.parameters.items():
                if parameter.grad is not None:
                    host.store.call("set_gradient", name, parameter.grad, False)

    def _hollow_out(self, model: nn.Module, views: Mapping[int, list[torch.Tensor]]) -> None:
        moved: set[int] = set()
        for host in self._hosts:
            inventory = host.inventory
            for name, weight in inventory.weights.items():
                if not isinstance(weight, StandIn):  # a buffer may be listed under two names
                    values = weight.detach()
                    make_stand_in(weight, Home(host.store, name))
                    _make_loans(views.get(id(weight), []), weight, values)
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


def _make_loans(views: list[Any], weight: Any, values: torch.Tensor) -> None:
    """`values` is the memory that the weight had, and that the views still have."""
    if views:
        cache = weight.reference().cache(values.device, values)
        for view in views:
            view.__class__, view.cache = Loan, cache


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
        [name for name, each in inventory.buffers.items() if each.requires_grad],
    )
