"""Moves modules to their workers, and back. Until all have arrived, the model is untouched."""

import contextlib
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from hetero.errors import HeteroError, SpecError, summarize
from hetero.split.device_map import Roots
from hetero.split.kept_results import KeptResults
from hetero.split.messages import Delivery, Inventory, info_of
from hetero.split.module_caller import ModuleCaller
from hetero.split.module_host import ModuleHost, install
from hetero.split.pickling import SharedObjects
from hetero.split.plain_optimizers import watch_for_plain_optimizers
from hetero.split.proxies import (
    ProxyLocation,
    check_shapes_first,
    close,
    make_proxy,
    proxy_class,
    save_plain_tensors,
)
from hetero.split.remote_tensors import (
    Location,
    RemoteTensor,
    RemoteView,
    make_real,
    make_remote_tensor,
)
from hetero.split.remote_weights import RemoteWeights
from hetero.split.split_workers import SplitWorkers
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
        deliveries = {device: _delivery_of(model, each) for device, each in inventories.items()}
        views = views_in(model, [each.weights for each in inventories.values()])
        paths = {device: list(roots) for device, roots in assigned.items()}
        self.workers = SplitWorkers(paths, fallback, address, timeout)
        self._results = KeptResults(self.workers)
        self._undo = contextlib.ExitStack()
        try:
            self._callers = [
                ModuleCaller(
                    RemoteWeights(self.workers, device),
                    self._results,
                    inventory,
                    dtype,
                    outer_dtype,
                )
                for device, inventory in inventories.items()
            ]
            self._send(deliveries)
        except BaseException:
            self.workers.close()
            raise
        self._hollow_out(model, views)
        watch_for_plain_optimizers()

    def gather(self) -> None:
        """Make the model plain again, with the weights and gradients that the workers have."""
        remote_tensors = {
            id(weight): weight
            for caller in self._callers
            for module in caller.inventory.modules.values()
            for weight in (*module._parameters.values(), *module._buffers.values())
            if isinstance(weight, RemoteTensor)
        }
        for caller in self._callers:
            caller.weights.exports.write_back()
            caller.weights.exports.clear()
        fetched = [(each, each.cache(), each.grad) for each in remote_tensors.values()]
        gradients = [
            each.cache() if isinstance(each, RemoteTensor) else None for *_, each in fetched
        ]
        self._bring_views_home(self._callers, with_unread=True)
        for (weight, cache, _), gradient in zip(fetched, gradients, strict=True):
            make_real(weight, cache.values, gradient.values if gradient else None)
        self._undo.close()
        self.workers.close()

    def close(self) -> None:
        """Results, and views of weights, that the program has kept stay readable."""
        try:
            for caller in self._callers:
                with contextlib.suppress(HeteroError):  # if it is gone, their next use says so
                    self._bring_views_home([caller], with_unread=False)
        finally:
            self.workers.close()
            self.workers.note_change()
            for caller in self._callers:
                caller.weights.exports.clear()

    def _bring_views_home(self, callers: list[ModuleCaller], with_unread: bool) -> None:
        """All are fetched before any is cut off, so that a failure leaves them as they were."""
        for caller in callers:
            self._results.read_all(caller.weights.address)
        unread = [torch.device("cpu")] if with_unread else []
        caches = [
            reference.cache(device)
            for caller in callers
            for reference in caller.weights.references()
            for device in list(reference.caches) or unread
        ]
        for cache in caches:
            cache.refresh()
        for cache in caches:
            cache.reference.keep_local(cache)

    def _send(self, deliveries: Mapping[str, Delivery]) -> None:
        installing = [
            self.workers.driver.call(to, install, delivery) for to, delivery in deliveries.items()
        ]
        for caller, installed in zip(self._callers, installing, strict=True):
            installed.wait()
            caller.weights.write(caller.inventory.weights)
            for name, parameter in caller.inventory.parameters.items():
                if parameter.grad is not None:
                    caller.weights.call(ModuleHost.set_gradient, name, parameter.grad, False)

    def _hollow_out(self, model: nn.Module, views: Mapping[int, list[torch.Tensor]]) -> None:
        moved: set[int] = set()
        for caller in self._callers:
            inventory = caller.inventory
            for name, weight in inventory.weights.items():
                if not isinstance(weight, RemoteTensor):  # a buffer may be listed under two names
                    values = weight.detach()
                    make_remote_tensor(weight, Location(caller.weights, name))
                    _make_views(views.get(id(weight), []), weight, values)
            for path in inventory.paths.values():
                make_proxy(inventory.modules[path], ProxyLocation(self, caller, path), self._undo)
            moved |= inventory.paths.keys()
        for path, module in model.named_modules():
            tied = [each for each in module._parameters.values() if isinstance(each, RemoteTensor)]
            if tied and id(module) not in moved:
                logger.warning(
                    "'%s' stays in the caller, and will fetch the tied weight '%s' for every "
                    "call; add it to the device map to avoid that",
                    *(path, tied[0].location.name),
                )
            if tied or id(module) in moved:
                self._undo.enter_context(module.register_state_dict_post_hook(save_plain_tensors))
        self._undo.enter_context(model.register_load_state_dict_pre_hook(check_shapes_first))
        if not hasattr(model, "close"):
            vars(model)["close"] = partial(close, model)
            self._undo.callback(vars(model).pop, "close", None)


def _make_views(views: list[Any], weight: Any, values: torch.Tensor) -> None:
    """`values` is the memory that the weight had, and that the views still have."""
    if views:
        cache = weight.reference().cache(values.device, values)
        for view in views:
            view.__class__, view.cache = RemoteView, cache


def _delivery_of(model: nn.Module, inventory: Inventory) -> Delivery:
    """Hooks are left behind, since they run in the caller."""
    modules = inventory.modules.values()
    tables = [table for each in modules for name in HOOK_TABLES if (table := vars(each)[name])]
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
        {name: info_of(each) for name, each in inventory.parameters.items()},
        {name: info_of(each) for name, each in inventory.buffers.items()},
        len(tables),
        [name for name, each in inventory.buffers.items() if each.requires_grad],
    )
