"""`distribute` and `remote`, and the ways to end what they start."""

import copy
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from hetero.adapters import dtype_of
from hetero.adapters.host import keep_on_host, release_from_host
from hetero.errors import SpecError, summarize
from hetero.modules.analysis.sizes import most_copies
from hetero.modules.construction.casting import cast_module, is_fp8
from hetero.modules.experts.implementation import use_cpu_kernels, use_default_kernels
from hetero.runtime.resources import find_resources
from hetero.scheduler.capacities import capacities
from hetero.spec.fields import memory_limits
from hetero.split.calling.proxies import Proxy, close, splits_in
from hetero.split.placement.auto_map import DeviceMap, check_gpu_memory, choose_device_map
from hetero.split.placement.delivery import HOOK_TABLES
from hetero.split.placement.device_map import assign, host_parts
from hetero.split.placement.moving import Split
from hetero.split.sharing.changes import parts_of
from hetero.split.weights.plain_optimizers import note_original
from hetero.split.workers.driver import SplitOptions

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)
MaxMemory = Mapping[Any, int | str]


def distribute(
    model: Model,
    device_map: Mapping[str, torch.device | str | int] | Literal["auto"],
    fallback: str | None = None,
    *,
    max_memory: MaxMemory | None = None,
    optimizer: type[torch.optim.Optimizer] | str | None = None,
    address: str | None = None,
    timeout: float = 300.0,
    snapshot_every: int | None = None,
    in_process: bool = False,
) -> Model:
    """Move submodules of `model` into actors, one for each device, and return the same model.

    After an error the model is as it was. End the actors with `gather` or `close`.

    Args:
        device_map: names as in `named_modules()`, or patterns with `*`, each with "cpu", "cuda",
            "cuda:N" or "host". The longest name that matches decides. What no name covers stays in
            this process. A "host" part computes on the CPU, in the process of the module around it.
            With "auto", `auto_device_map` chooses, by `max_memory` and `optimizer`.
        fallback: "cpu" runs a cuda worker on the CPU if the cluster has no GPU.
        address: the Ray cluster to join, as for `Pipeline`.
        timeout: seconds after which a busy worker counts as hung.
        snapshot_every: optimizer steps between snapshots. After the loss of a worker the model goes
            back to the last, and the `WorkerLostError` has that `step`.
        in_process: for debugging: run the workers on the calling thread, with no Ray or timeout.
    """
    _check_is_module(model, "distribute")
    options = SplitOptions(fallback, address, timeout, in_process, snapshot_every)
    if isinstance(device_map, str) and device_map == "auto":
        device_map = auto_device_map(
            model, max_memory, optimizer=optimizer, address=address, in_process=in_process
        )
        logger.info("devices chosen for %s:\n%s", type(model).__name__, device_map.explain())
    elif max_memory is not None or optimizer is not None:
        raise SpecError(
            "max_memory and optimizer only guide the device map 'auto'; pass that, or drop them"
        )
    assigned, on_host = assign(model, device_map), host_parts(model, device_map)
    check_gpu_memory(assigned, options, on_host)
    with ExitStack() as undo:
        use_cpu_kernels([model])
        undo.callback(use_default_kernels, model)
        if assigned:
            Split(model, assigned, options, on_host=on_host)
        undo.pop_all()
    for part in on_host.values():
        if not isinstance(part, Proxy):
            keep_on_host(part)
    _add_close(model)
    return model


def auto_device_map(
    model: nn.Module,
    max_memory: MaxMemory | None = None,
    *,
    optimizer: type[torch.optim.Optimizer] | str | None = None,
    address: str | None = None,
    in_process: bool = False,
) -> DeviceMap:
    """The map that `distribute(model, "auto")` uses. Its `explain()` gives the reasons.

    It starts nothing, and the model may be on the meta device.

    Args:
        max_memory: the most to put on each device, such as {"cuda": "20GiB"}. It also says which
            GPUs to plan for. Default: what the cluster's GPUs have free.
        optimizer: a torch.optim class or its name, to leave room for gradients and its state.
    """
    _check_is_module(model, "auto_device_map")
    try:
        limits = None if max_memory is None else memory_limits(max_memory)
    except ValueError as error:
        raise SpecError(f"max_memory: {error}", "max_memory") from None
    copies = None if optimizer is None else most_copies(optimizer)
    resources = find_resources(address, in_process, with_memory=True)
    return choose_device_map(model, capacities(limits, resources), copies, resources)


def remote(
    module: Model,
    device: torch.device | str | int = "cuda",
    dtype: torch.dtype | str | None = None,
    fallback: str | None = None,
    *,
    address: str | None = None,
    timeout: float = 300.0,
    in_process: bool = False,
) -> Model:
    """A copy of `module` that runs in an actor of its own, until its `close()` is called.

    With a `dtype` it computes in that type, whatever surrounds it: floating inputs are cast to it,
    and results are cast back. The other arguments are those of `distribute`.
    """
    _check_is_module(module, "remote")
    own_dtype = None if dtype is None else dtype_of(dtype)
    if own_dtype is not None and not own_dtype.is_floating_point:
        raise SpecError(f"dtype is {own_dtype}; pass a floating type such as float16", "dtype")
    if not assign(module, {"": device}):
        raise SpecError("'host' stands for no worker; pass cpu, or use distribute", "device")
    proxy = _copy_sharing_memory(module)
    if own_dtype is not None:
        cast_module(proxy, own_dtype)
    floating = (weight for weight in module.parameters() if weight.is_floating_point())
    types = (weight.dtype for weight in floating if not is_fp8(weight))
    outer_dtype = next(types, torch.get_default_dtype())
    options = SplitOptions(fallback, address, timeout, in_process)
    assigned = assign(proxy, {"": device})
    check_gpu_memory(assigned, options, {})
    Split(proxy, assigned, options, own_dtype, outer_dtype)
    for original, remote_tensor in zip(module.parameters(), proxy.parameters(), strict=True):
        note_original(original, remote_tensor)
    return proxy


def gather(model: Model) -> Model:
    """Bring every remote module of `model` back, with its weights, and end the actors."""
    for split in splits_in(model):
        split.gather()
    release_from_host(model)
    use_default_kernels(model)
    for module in model.modules():
        if getattr(vars(module).get("close"), "func", None) is close:
            del module.close
    return model


def workers(model: nn.Module) -> list[dict[str, Any]]:
    """One entry for each actor of `model`'s remote modules, as `Pipeline.workers()` gives."""
    return [
        worker for split in splits_in(model) for worker in split.workers.driver.workers.describe()
    ]


def _add_close(model: nn.Module) -> None:
    if not hasattr(model, "close"):
        vars(model)["close"] = partial(close, model)


def _check_is_module(value: Any, function: str) -> None:
    if not isinstance(value, nn.Module):
        raise SpecError(f"{function} got a {type(value).__name__}; pass an nn.Module")


def _copy_sharing_memory(module: Model) -> Model:
    """The copy's weights are about to be sent away, so they need no memory of their own."""
    copies: dict[int, Any] = {id(buffer): buffer.detach() for buffer in module.buffers()}
    for parameter in module.parameters():
        copies[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
    for member in module.modules():
        for name, value in vars(member).items():
            if name not in HOOK_TABLES:
                for part in parts_of(value, (nn.Module, np.ndarray)):
                    if isinstance(part, Tensor) and not part.is_leaf:  # torch would not copy it
                        copies.setdefault(id(part), part.detach().clone())
            elif name.startswith(("_forward", "_backward")):
                # A hook must go on writing to the user's objects, not to copies of them.
                for hook in value.values():
                    if not isinstance(getattr(hook, "__self__", None), nn.Module):
                        copies[id(hook)] = hook
    try:
        return copy.deepcopy(module, copies)
    except Exception as error:
        raise SpecError(
            f"{type(module).__name__} cannot be copied to a worker ({summarize(error)}); keep "
            "what cannot be pickled out of its attributes"
        ) from error
