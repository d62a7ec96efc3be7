"""Families of module types, which the checks of shapes and of rows both go by."""

from torch import nn

from hetero.compat import LossBase
from hetero.kernels import L1Cost, L1Penalty
from hetero.modules.builtin import operations as builtin

ELEMENTWISE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Dropout),
    *(builtin.Scale, L1Penalty),
)
BROADCASTING_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
TABLES = (nn.Embedding, nn.EmbeddingBag)


def is_reducing(module: nn.Module) -> bool:
    """Whether it gives one number for the whole batch."""
    is_loss = isinstance(module, L1Cost | LossBase)
    return is_loss and getattr(module, "reduction", None) in ("mean", "sum", "batchmean")
