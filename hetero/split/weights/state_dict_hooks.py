"""What a split model adds to `state_dict` and `load_state_dict`."""

import weakref
from typing import Any

from torch import Tensor, nn

from hetero.split.results.held import info_of
from hetero.split.weights.remote_tensors import RemoteTensor, RemoteView
from hetero.storage.state_dicts import check_fit


def save_plain_tensors(module: nn.Module, state_dict: Any, prefix: str, _: Any) -> None:
    """A `state_dict` hook. The names of a tied weight get one tensor, as savers look for that."""
    for name, weight in (*module._parameters.items(), *module._buffers.items()):
        key = prefix + name
        view = state_dict.get(key)
        if isinstance(view, RemoteView) and isinstance(weight, RemoteTensor):
            location = weight.location
            earlier_key, earlier = location.last_saved or (key, lambda: None)
            tensor = earlier()
            if tensor is None or state_dict.get(earlier_key) is not tensor:
                tensor = location.weights.exports.add(view.cache.reference, view.cache.values)
                location.last_saved = key, weakref.ref(tensor)
            state_dict[key] = tensor


def check_shapes_first(module: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    """A `load_state_dict` hook. torch would load all that fits, and only then complain."""
    held = {
        name: info_of(weight)
        for named in (module.named_parameters, module.named_buffers)
        for name, weight in named(prefix.removesuffix("."), remove_duplicate=False)
        if not nn.parameter.is_lazy(weight)
    }
    given = {
        name: info_of(value) for name, value in state_dict.items() if isinstance(value, Tensor)
    }
    check_fit(given, held, "the state dict", strict=False)
