"""The types that the L1 cost takes, each with the type of its sum."""

import torch

COST_TYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}
