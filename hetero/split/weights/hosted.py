"""A split model's weights on the worker that holds them: what the caller may do to each by name."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hetero.adapters import adapt
from hetero.adapters.host import OnHost
from hetero.spec.device_maps import dotted, is_within
from hetero.split.results.held import Held, HeldTensors, info_of
from hetero.split.sharing.inventory import Inventory
from hetero.storage.state_dicts import ChunkedStateDict, TensorInfo
from hetero.worker.gpu_modules import flatten_recurrent_weights
from hetero.worker.state.weights import note_write

FROM_CALLER = "_hetero_from_caller"  # marks a leaf whose gradient belongs in the caller's graph


class BufferState(NamedTuple):
    info: TensorInfo | None
    is_saved: bool
    has_graph: bool
    replaced: Held | None = None  # the tensor that had this name before


class HostedWeights:
    def __init__(self, inventory: Inventory, held: HeldTensors, device: torch.device) -> None:
        self._modules = inventory.modules
        self._tensors = dict(inventory.weights)
        self._held = held
        self._device = device
        self._set_aside: dict[str, tuple[Tensor, Tensor]] = {}
        self._buffers: dict[str, tuple[Tensor | None, BufferState]] = {}
        self.changed_buffers(self._modules)

    def state_dict(self) -> ChunkedStateDict:
        """Every parameter and buffer, each under one name."""
        return ChunkedStateDict(self._tensors)

    def changed_buffers(self, modules: Mapping[str, nn.Module]) -> dict[str, BufferState]:
        """Those that a forward has replaced, reshaped or registered since this was last asked."""
        changed = {}
        for path, module in modules.items():
            for key, buffer in module._buffers.items():
                name, is_saved = dotted(path, key), key not in module._non_persistent_buffers_set
                if buffer is None:
                    state = BufferState(None, is_saved, False)
                else:
                    state = BufferState(info_of(buffer), is_saved, not buffer.is_leaf)
                    self._tensors[name] = buffer
                old, old_state = self._buffers.get(name, (None, None))
                self._buffers[name] = buffer, state
                if old is not None and old is not buffer:
                    changed[name] = state._replace(replaced=self._held.add(old.detach()))
                elif state != old_state:
                    changed[name] = state
        return changed

    def allocate(
        self, infos: Mapping[str, TensorInfo], unsaved: Container[str]
    ) -> dict[str, BufferState]:
        """For the weights of a snapshot, whose types, and whose buffers, may have changed since."""
        for name, (dtype, shape) in infos.items():
            path, _, key = name.rpartition(".")
            if name not in self._tensors:
                buffer = self._tensors[name] = torch.empty(0, device=self._device_of(path))
                self._modules[path].register_buffer(key, buffer, persistent=name not in unsaved)
            if info_of(self._tensors[name]) != (dtype, shape):
                self._tensors[name].data = self._tensors[name].new_empty(shape, dtype=dtype)
        flatten_recurrent_weights(self._modules.values())
        self._buffers.clear()
        return self.changed_buffers(self._modules)

    def cast(self, name: str, dtype: torch.dtype) -> None:
        weight = self._tensors[name]
        gradient, weight.grad = weight.grad, None
        weight.data = weight.data.to(dtype)
        weight.grad = None if gradient is None else gradient.to(dtype)
        flatten_recurrent_weights([self._modules[name.rpartition(".")[0]]])

    def renew(self, name: str, dtype: torch.dtype) -> None:
        """Give the weight new memory for the caller to fill, and leave the old to its views."""
        if dtype != self._tensors[name].dtype:
            self.cast(name, dtype)
        else:
            self._tensors[name].data = torch.empty_like(self._tensors[name])

    def share_memory(self, name: str, handle: int, as_gradient: bool) -> None:
        weight, held = self._tensors[name], self._held.whole(handle)
        if as_gradient:
            weight.grad = held
        else:
            weight.data = held

    def hold(self, name: str, of_gradient: bool) -> Held | None:
        weight = self._tensors[name]
        if not of_gradient:
            return self._held.add(weight.detach())
        return None if not weight.is_leaf or weight.grad is None else self._held.add(weight.grad)

    def set_aside(self, name: str) -> bool:
        """Before a dry run in the caller writes to the weight. False if it has done so already."""
        if name in self._set_aside:
            return False
        weight = self._tensors[name]
        self._set_aside[name] = weight.data, weight.data.clone()
        return True

    def put_back(self, name: str) -> None:
        weight, (memory, values) = self._tensors[name], self._set_aside.pop(name)
        note_write(weight)
        weight.data = memory.copy_(values)

    def mark_graph(self, name: str, has_graph: bool) -> None:
        """A backward that reaches the buffer's graph in the caller is refused."""
        buffer = self._tensors[name]
        if has_graph:
            source = buffer.detach().clone().requires_grad_()
            setattr(source, FROM_CALLER, True)
            with torch.enable_grad():
                buffer.copy_(source)
        else:
            buffer.detach_()

    def set_gradient(self, name: str, gradient: Tensor | None, accumulates: bool) -> None:
        weight = self._tensors[name]
        if gradient is not None:
            gradient = adapt(gradient.detach(), weight.device)
            earlier = weight.grad if accumulates else None
            if earlier is None:
                gradient = gradient.clone()  # off the link's buffer
            elif earlier.is_sparse and not gradient.is_sparse:
                gradient = gradient + earlier  # torch cannot add them the other way round
            else:
                gradient = earlier.add_(gradient)
        weight.grad = gradient

    def _device_of(self, path: str) -> torch.device:
        around = (outer for outer in self._modules if is_within(path, outer))
        is_on_host = any(isinstance(self._modules[outer], OnHost) for outer in around)
        return torch.device("cpu") if is_on_host else self._device
