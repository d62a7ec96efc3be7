"""The caller's side of buffers that a forward has replaced, reshaped or registered."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hetero.spec.device_maps import dotted
from hetero.split.sharing.attributes import replaced
from hetero.split.sharing.inventory import Callee, Inventory
from hetero.split.weights.empty_tensors import no_data, set_data
from hetero.split.weights.hosted import BufferState
from hetero.split.weights.remote_tensors import Location, RemoteTensor, make_remote_tensor
from hetero.split.weights.remote_weights import RemoteWeights


def refuse_local_buffers(callee: Callee) -> None:
    """The caller has put one in the place of a remote one, or added it."""
    for path, module in callee.modules.items():
        for key, buffer in module._buffers.items():
            if buffer is not None and not isinstance(buffer, RemoteTensor):
                raise replaced(dotted(path, key))


def update_buffers(
    states: Mapping[str, BufferState],
    inventory: Inventory,
    weights: RemoteWeights,
    device: torch.device,
) -> None:
    weights.forget_shapes()
    for name, state in states.items():
        path, _, key = name.rpartition(".")
        module = inventory.modules[path]
        old: Any = module._buffers.get(key)
        new = None if state.info is None else no_data(*state.info, device)
        if new is not None and old is not None and state.replaced is None:
            set_data(old, new)
            old.location.has_graph = state.has_graph
            continue
        if new is not None:
            make_remote_tensor(new, Location(weights, name, has_graph=state.has_graph))
        module._buffers[key] = new
        unsaved = module._non_persistent_buffers_set
        (unsaved.discard if state.is_saved else unsaved.add)(key)
        if state.replaced is not None:  # whoever kept the old buffer goes on seeing the old one
            reference = weights.reference(name, state.replaced)
            if isinstance(old, RemoteTensor) and (other_name := _name_of(old, inventory)):
                old.location.name = other_name
            elif isinstance(old, RemoteTensor):
                old.location.reference = reference


def _name_of(buffer: Tensor, inventory: Inventory) -> str | None:
    """Only a buffer that moved with the model can have a second name."""
    for path, module in inventory.modules.items() if buffer in inventory.shared else ():
        for key, candidate in module._buffers.items():
            if candidate is buffer:
                return dotted(path, key)
    return None
