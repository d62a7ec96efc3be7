"""Moves modules to their workers, and back. Until all have arrived, the model is untouched."""

import contextlib
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from hetero.errors import HeteroError, StorageError
from hetero.split.calling.caller import ModuleCaller
from hetero.split.calling.chains import let_loops_chain
from hetero.split.calling.proxies import (
    Proxy,
    ProxyLocation,
    SplitModel,
    make_proxy,
)
from hetero.split.placement.delivery import Delivery, delivery_of, install
from hetero.split.placement.device_map import Roots
from hetero.split.recovery.recovery import Recovery
from hetero.split.results.kept_results import KeptResults
from hetero.split.sharing.inventory import Inventory
from hetero.split.weights.hosted import HostedWeights
from hetero.split.weights.plain_optimizers import watch_for_plain_optimizers
from hetero.split.weights.remote_tensors import (
    Location,
    RemoteTensor,
    RemoteView,
    make_real,
    make_remote_tensor,
)
from hetero.split.weights.remote_weights import RemoteWeights
from hetero.split.weights.state_dict_hooks import check_shapes_first, save_plain_tensors
from hetero.split.weights.views import views_in
from hetero.split.workers.driver import SplitOptions, SplitWorkers

logger = logging.getLogger(__name__)


class Split:
    """One model's modules on their workers."""

    def __init__(
        self,
        model: nn.Module,
        assigned: Mapping[str, Roots],
        options: SplitOptions,
        dtype: torch.dtype | None = None,
        outer_dtype: torch.dtype | None = None,
        on_host: Roots | None = None,
    ) -> None:
        inventories = {device: Inventory(roots) for device, roots in assigned.items()}
        deliveries = {
            device: delivery_of(model, inventory, on_host or {})
            for device, inventory in inventories.items()
        }
        views = views_in(model, [inventory.weights for inventory in inventories.values()])
        paths = {device: list(roots) for device, roots in assigned.items()}
        self.workers = SplitWorkers(paths, options)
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
            self._install(deliveries)
            self._send_weights()
        except BaseException:
            self.workers.close()
            raise
        self._hollow_out(model, views)
        watch_for_plain_optimizers()
        if options.snapshot_every is not None:
            self._start_snapshots(model, deliveries, options.snapshot_every)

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
        fetched = [(weight, weight.cache(), weight.grad) for weight in remote_tensors.values()]
        gradients = [
            gradient.cache() if isinstance(gradient, RemoteTensor) else None
            for *_, gradient in fetched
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

    def _start_snapshots(
        self, model: nn.Module, deliveries: Mapping[str, Delivery], every: int
    ) -> None:
        install = partial(self._install, deliveries)
        try:
            recovery = Recovery(model, self.workers, self._callers, install, every)
        except StorageError:
            self.gather()
            raise
        self._undo.enter_context(model.register_load_state_dict_post_hook(recovery.after_load))
        self._undo.enter_context(model.register_forward_pre_hook(recovery.before_forward))

    def _install(self, deliveries: Mapping[str, Delivery]) -> None:
        installing = [
            self.workers.driver.call(to, install, delivery) for to, delivery in deliveries.items()
        ]
        for installed in installing:
            installed.wait()

    def _send_weights(self) -> None:
        for caller in self._callers:
            caller.weights.write(caller.inventory.weights)
            for name, parameter in caller.inventory.parameters.items():
                if parameter.grad is not None:
                    caller.weights.call(HostedWeights.set_gradient, name, parameter.grad, False)

    def _hollow_out(self, model: nn.Module, views: Mapping[int, list[torch.Tensor]]) -> None:
        for caller in self._callers:
            hollow_out(caller, self, views, self._undo)
        let_loops_chain(model, self._undo)
        warn_of_ties(model, "")
        for module in model.modules():
            if isinstance(module, Proxy) or _remote_parameters(module):
                self._undo.enter_context(module.register_state_dict_post_hook(save_plain_tensors))
        self._undo.enter_context(model.register_load_state_dict_pre_hook(check_shapes_first))


def hollow_out(
    caller: ModuleCaller,
    split: SplitModel | None,
    views: Mapping[int, list[torch.Tensor]],
    undo: contextlib.ExitStack,
) -> None:
    """Turn what one worker holds into proxies and remote tensors. `views` are by a weight's id."""
    inventory = caller.inventory
    for name, weight in inventory.weights.items():
        if not isinstance(weight, RemoteTensor):  # a buffer may be listed under two names
            values = weight.detach()
            make_remote_tensor(weight, Location(caller.weights, name))
            _make_views(views.get(id(weight), []), weight, values)
    for path in inventory.paths.values():
        make_proxy(
            inventory.modules[path], ProxyLocation(split, caller, inventory.callee((path,))), undo
        )


def warn_of_ties(model: nn.Module, prefix: str) -> None:
    for path, module in model.named_modules(prefix=prefix):
        if not isinstance(module, Proxy) and (tied := _remote_parameters(module)):
            logger.warning(
                "'%s' stays in the caller, and will fetch the tied weight '%s' for every "
                "call; add it to the device map to avoid that",
                *(path, tied[0].location.name),
            )


def _remote_parameters(module: nn.Module) -> list[Any]:
    return [weight for weight in module._parameters.values() if isinstance(weight, RemoteTensor)]


def _make_views(views: list[Any], weight: Any, values: torch.Tensor) -> None:
    """`values` is the memory that the weight had, and that the views still have."""
    if views:
        cache = weight.reference().cache(values.device, values)
        for view in views:
            view.__class__, view.cache = RemoteView, cache
