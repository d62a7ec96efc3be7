"""The private names of torch that hetero uses.

Any release of torch may change these, and so pyproject.toml bounds its version. To raise the bound,
run the tests against the new release; tests/test_compat.py tries each name here. `nn.Module`'s own
`_parameters`, `_buffers`, `_modules` and `_apply` are used where they are needed.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Modules.

BatchNormBase = nn.modules.batchnorm._BatchNorm
ConvBase = nn.modules.conv._ConvNd
DropoutBase = nn.modules.dropout._DropoutNd
LossBase = nn.modules.loss._Loss
NormBase = nn.modules.batchnorm._NormBase  # of the batch norms and the instance norms


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


# Tensors.


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one storage, as long as that lives."""
    return tensor.untyped_storage()._cdata


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse COO tensor, which need not be coalesced."""
    return tensor._indices(), tensor._values()


def ragged_dim(jagged: Any) -> int:
    """The dimension in which a jagged tensor's rows differ in size."""
    return jagged._ragged_idx


def silence_jagged_warning() -> None:
    """In every process that makes a jagged tensor, torch warns of a call that it makes itself."""
    logging.getLogger("torch.fx._symbolic_trace").addFilter(
        lambda record: record.funcName != "is_fx_tracing_warning"
    )


# Operators.

below_autograd = torch._C._AutoDispatchBelowAutograd
"""A context in which an operator goes straight to its device's kernel."""


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not import torch's compiler, which takes a second or two."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
