"""A second device with real data and autograd, so that the copy paths run with no GPU.

Registering it changes the process's accelerator, so only test_stand_in.py's child process does.
"""

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

backend_registration._setup_privateuseone_for_python_backend(rename="standin")
DEVICE = torch.device("standin", 0)


class StandInTensor(torch.Tensor):
    """Claims to be on DEVICE, and keeps its values in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.stored = values
        return tensor

    def __repr__(self):
        return f"StandInTensor({self.stored})"

    def tolist(self):
        return self.stored.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_copy = operator is torch.ops.aten.copy_.default
        if not is_copy:
            tree_map_only(torch.Tensor, _refuse_cpu_operand, args)
        stays = kwargs.get("device", DEVICE).type == DEVICE.type
        if "device" in kwargs and stays:
            kwargs["device"] = torch.device("cpu")
        result = operator(*_unwrap(args), **_unwrap(kwargs))
        if operator._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, cls, result) if stays else result


def _unwrap(value):
    return tree_map_only(StandInTensor, lambda tensor: tensor.stored, value)


def _refuse_cpu_operand(tensor):
    assert not tensor.is_cpu or tensor.dim() == 0, "operands are on two devices"


@torch.library.impl("aten::empty_strided", "PrivateUse1")
def _empty_strided(size, stride, dtype=None, **_):
    return StandInTensor(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::empty.memory_format", "PrivateUse1")
def _empty(size, dtype=None, **_):
    return StandInTensor(torch.empty(size, dtype=dtype))


@torch.library.impl("aten::_copy_from", "PrivateUse1")
def _copy_from(source, target, non_blocking=False):
    _unwrap(target).copy_(_unwrap(source))
    return target


@torch.library.impl("aten::arange", "PrivateUse1")
def _arange(end, dtype=None, **_):
    return StandInTensor(torch.arange(end, dtype=dtype))
