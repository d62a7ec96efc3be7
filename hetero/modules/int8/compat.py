"""torch's private kernels for 8-bit weights. As for `hetero.compat`, a release may change them."""

import torch

int8_weight_mm = torch._weight_int8pack_mm
int_mm = torch._int_mm


def is_int_mm_fast() -> bool:
    """On the CPU. Without oneDNN and AVX-512's VNNI instructions, it is three plain loops."""
    return bool(torch.backends.mkldnn.enabled) and torch.cpu._is_vnni_supported()
