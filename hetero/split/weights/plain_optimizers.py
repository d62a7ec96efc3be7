"""A warning for a torch optimizer that is given remote weights, or their originals."""

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from hetero.split.weights.remote_tensors import RemoteTensor
from hetero.worker.training.optimizer_shard import is_shard

_copies = WeakIdKeyDictionary()  # from a parameter to the remote tensor that `remote` made of it
_judged: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


@functools.cache
def watch_for_plain_optimizers() -> None:
    """From now on, look at each optimizer of this process when it takes its first step."""
    register_optimizer_step_pre_hook(_judge)


def note_original(original: Tensor, remote_tensor: Any) -> None:
    remote_tensor.location.original = weakref.ref(original)
    _copies[original] = weakref.ref(remote_tensor)


def excuse(optimizer: torch.optim.Optimizer) -> None:
    _judged.add(optimizer)


def _judge(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer in _judged or is_shard(optimizer):
        return
    excuse(optimizer)
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    faults = (_fault_with(weight) for weight in parameters if weight.requires_grad)
    if fault := next(filter(None, faults), None):
        kind = type(optimizer).__name__
        warnings.warn(f"{kind} {fault}; use hetero.Optimizer(model, {kind}, ...)", stacklevel=3)


def _fault_with(parameter: Tensor) -> str | None:
    if isinstance(parameter, RemoteTensor):
        return (
            f"cannot train remote weights such as '{parameter.location.name}' on their worker, and "
            "copies each to this process and back at every step"
        )
    copy = _copies[parameter]() if parameter in _copies else None
    if isinstance(copy, RemoteTensor) and parameter.grad is None:
        return (
            f"holds the original of the remote weight '{copy.location.name}', and leaves the "
            "remote one untrained"
        )
    return None
