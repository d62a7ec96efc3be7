"""torch's private kernels for 8-bit weights. As for `hetero.compat`, a release may change them."""

import torch

int8_weight_mm = torch._weight_int8pack_mm
