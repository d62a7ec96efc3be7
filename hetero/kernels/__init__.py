"""The L1 cost: a CUDA kernel, a CPU path, and the modules built on them. Needs torch alone."""

from hetero.kernels.gpu import load_kernel
from hetero.kernels.l1 import L1Cost, L1Penalty, l1_cost, l1_cost_and_grad, l1_penalty

__all__ = ["L1Cost", "L1Penalty", "l1_cost", "l1_cost_and_grad", "l1_penalty", "load_kernel"]
