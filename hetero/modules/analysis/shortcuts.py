"""The results of the commonest modules, told without torch's meta kernels.

The first of those kernels to run imports torch's compiler, which takes longer than importing torch,
and a recurrent layer's runs once for each step of its sequence. A shortcut answers only where the
call is plainly valid. Otherwise it gives None, and the meta kernel finds the fault.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hetero.compat import LossBase
from hetero.kernels import L1Cost, L1Penalty
from hetero.modules.builtin import operations as builtin

ELEMENTWISE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Dropout),
    *(builtin.Scale, L1Penalty),
)
BROADCASTING_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


def is_reducing(module: nn.Module) -> bool:
    """Whether it gives one number for the whole batch."""
    is_loss = isinstance(module, L1Cost | LossBase)
    return is_loss and getattr(module, "reduction", None) in ("mean", "sum", "batchmean")


def reduced(module: nn.Module, dtype: torch.dtype) -> Tensor:
    widens = isinstance(module, L1Cost) and dtype.itemsize < 4
    return torch.empty((), dtype=torch.float32 if widens else dtype, device="meta")


def shortcut(module: nn.Module, *arguments: Any) -> Any:
    if isinstance(module, nn.RNNBase):
        return _recurrent(module, *arguments)
    if not arguments or not all(isinstance(argument, Tensor) for argument in arguments):
        return None
    first, *others = arguments
    if type(module) is nn.Embedding and first.is_floating_point():  # torch 2.11 lets these pass
        raise TypeError("its ids must be int32 or int64")
    if isinstance(module, nn.Embedding) and first.dtype in (torch.int32, torch.int64):
        return module.weight.new_empty((*first.shape, module.embedding_dim))
    if not first.is_floating_point():
        return None
    return _of_several(module, first, others) if others else _of_one(module, first)


def _of_one(module: nn.Module, x: Tensor) -> Tensor | None:
    match module:
        case nn.Linear() if x.shape[-1:] == (module.in_features,):
            return x.new_empty((*x.shape[:-1], module.out_features))
        case nn.Softmax() | nn.LogSoftmax() if module.dim in range(-x.ndim, x.ndim):
            return x
        case nn.LayerNorm() if x.shape[-len(module.normalized_shape) :] == module.normalized_shape:
            return x
        case nn.BatchNorm1d() if x.ndim in (2, 3) and x.shape[1] == module.num_features:
            return x
        case L1Cost():
            return reduced(module, x.dtype)
    return x if isinstance(module, ELEMENTWISE) else None


def _of_several(module: nn.Module, first: Tensor, others: list[Tensor]) -> Tensor | None:
    if isinstance(module, nn.CrossEntropyLoss | nn.NLLLoss) and is_reducing(module):
        labels = others[0]
        fits = first.ndim == 2 and labels.shape == first.shape[:1] and labels.dtype is torch.int64
        return reduced(module, first.dtype) if fits else None
    if any(other.dtype != first.dtype or other.ndim != first.ndim for other in others):
        return None
    if isinstance(module, builtin.Concat) and module.dim in range(-first.ndim, first.ndim):
        return _joined([first, *others], module.dim % first.ndim)
    if any(other.shape != first.shape for other in others):
        return None
    if isinstance(module, (*BROADCASTING_LOSSES, nn.BCELoss, nn.BCEWithLogitsLoss)):
        return reduced(module, first.dtype) if is_reducing(module) else first
    return first if isinstance(module, builtin.Add | builtin.Mul) else None


def _joined(tensors: list[Tensor], dim: int) -> Tensor | None:
    around = {(tensor.shape[:dim], tensor.shape[dim + 1 :]) for tensor in tensors}
    if len(around) > 1:
        return None
    before, after = around.pop()
    return tensors[0].new_empty((*before, sum(tensor.shape[dim] for tensor in tensors), *after))


def _recurrent(module: nn.RNNBase, x: Any, state: Any = None) -> Any:
    """The state that it starts from is taken on trust."""
    if not isinstance(x, Tensor) or x.ndim not in (2, 3) or x.shape[-1] != module.input_size:
        return None
    directions = 2 if module.bidirectional else 1
    width = module.proj_size or module.hidden_size
    batch = [x.shape[0 if module.batch_first else 1]] if x.ndim == 3 else []
    layers = [directions * module.num_layers, *batch]
    output = x.new_empty((*x.shape[:-1], directions * width))
    hidden = x.new_empty((*layers, width))
    if isinstance(module, nn.LSTM):
        return output, (hidden, x.new_empty((*layers, module.hidden_size)))
    return output, hidden
