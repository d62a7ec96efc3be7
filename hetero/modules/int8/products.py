"""Products with 8-bit weights, which equal those with the dequantized ones but for rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hetero import compat
from hetero.modules.experts.products import type_for_many_rows
from hetero.modules.experts.routing import runs_of
from hetero.modules.int8.weights import dequantize, signed, sizes_of

_FEW_ROWS = 64  # up to which reading the weights is most of a product's cost
_MOST_BAGS = 12  # for each expert; with more rows, a product of matrices is quicker
_CACHED_ELEMENTS = 1 << 18  # as floats, these stay in a core's cache
_MOST_ELEMENTS = 1 << 22  # that a forward dequantizes at once
_MOST_TERMS = 1 << 16  # whose sum is sure to fit 32 bits
_BASE = 254  # what rounding leaves, times this, lies within ±127


def linear(
    x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, experts: Tensor | None = None
) -> Tensor:
    """With `experts`, the weights are a stack, and these say which of them each row takes."""
    device, dtype = x.device.type, scale.dtype
    if device != "meta" and torch.is_autocast_enabled(device) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device)
        x = x.to(dtype)
    outputs, inputs = sizes_of(values)
    if x.is_nested or x.is_meta or x.dtype is not dtype or x.shape[-1] != inputs:
        if experts is None:  # torch's own handles these, or names the fault
            return functional.linear(x, dequantize(values, scale), bias)
        x = x.to(dtype)
    is_traced = torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled())
    product = _operator if is_traced else _product
    result = product(x.reshape(-1, x.shape[-1]), values, scale, experts, False)
    result = result.view(*x.shape[:-1], outputs)
    if bias is None:
        return result
    return result + bias.to(dtype) if is_traced else result.add_(bias)


def _product(
    x: Tensor, values: Tensor, scale: Tensor, experts: Tensor | None, is_backward: bool
) -> Tensor:
    multiply = _backward if is_backward else _forward
    if experts is None:
        return multiply(x, values, scale)
    runs = list(runs_of(experts))
    if x.is_cpu and x.itemsize <= 4 and not is_backward and 0 < len(x) <= _MOST_BAGS * len(runs):
        return _by_bags(x, values, experts).mul_(scale.index_select(0, experts)).to(x.dtype)
    parts = [multiply(x[own], signed(values[expert]), scale[expert]) for expert, own in runs]
    return torch.cat(parts) if parts else _like_product(x, values, scale, experts, is_backward)


def _forward(x: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    rows, width = x.shape
    has_few_rows = x.is_cpu and 0 < rows <= _FEW_ROWS
    # This kernel is vectorized for bfloat16 alone, and reads whole, aligned vectors.
    is_packed = x.dtype is torch.bfloat16 and width % 16 == 0 and values.is_contiguous()
    if has_few_rows and rows <= _FEW_ROWS // 4 and is_packed:
        aligned = x.clone(memory_format=torch.contiguous_format)
        return compat.int8_weight_mm(aligned, values, scale.to(x.dtype))
    dtype = _type_for(x)
    fits_digits = dtype is torch.float32 and 1 < width <= _MOST_TERMS
    if has_few_rows and fits_digits and compat.is_int_mm_fast():
        return _by_digits(x.float(), values).mul_(scale).to(x.dtype)
    is_cached = has_few_rows and dtype.itemsize > 2
    count = max((_CACHED_ELEMENTS if is_cached else _MOST_ELEMENTS) // width, 1)
    wide, pairs = x.to(dtype), zip(values.split(count), scale.split(count), strict=True)
    if rows <= width and x.dtype is not torch.float16:  # in which unscaled sums would overflow
        columns = [functional.linear(wide, part.to(dtype)).mul_(own) for part, own in pairs]
    else:
        columns = [functional.linear(wide, _in_type(*pair, dtype)) for pair in pairs]
    return (columns[0] if len(columns) == 1 else torch.cat(columns, 1)).to(x.dtype)


def _by_bags(x: Tensor, tables: Tensor, experts: Tensor) -> Tensor:
    """A bag is one thread's work, so with many threads each row's inputs are cut into several."""
    (count, inputs), cuts = x.shape, 1
    while count * cuts < torch.get_num_threads() and inputs % (2 * cuts) == 0:
        cuts *= 2
    ids = (experts.unsqueeze(1) * inputs + torch.arange(inputs)).view(-1)
    sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
        tables.flatten(0, 1),
        ids,
        torch.arange(0, len(ids), inputs // cuts),
        per_sample_weights=x.float().reshape(-1),
    )
    return sums.view(count, cuts, -1).sum(1) if cuts > 1 else sums


def _type_for(x: Tensor) -> torch.dtype:
    return type_for_many_rows(x.dtype) if x.is_cpu else x.dtype


def _in_type(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return dequantize(values, scale.to(torch.promote_types(scale.dtype, dtype))).to(dtype)


def _by_digits(x: Tensor, values: Tensor) -> Tensor:
    """In integers. Three 8-bit digits hold a row as exactly as float32 holds its largest number."""
    step = x.abs().amax(1, keepdim=True).div_(127).clamp_(min=torch.finfo(x.dtype).tiny)
    rest = x / step
    high = rest.round()
    middle = rest.sub_(high).mul_(_BASE).round()
    low = rest.sub_(middle).mul_(_BASE).round_()
    digits = torch.cat([high, middle, low]).to(torch.int8, memory_format=torch.contiguous_format)
    high, middle, low = compat.int_mm(digits, values.T).float().chunk(3)
    return high.add(middle, alpha=1 / _BASE).add_(low, alpha=_BASE**-2).mul_(step)


def _backward(gradient: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    wide = gradient.to(_type_for(gradient))
    return (wide @ _in_type(values, scale, wide.dtype)).to(gradient.dtype)


def _like_product(
    x: Tensor, values: Tensor, scale: Tensor, experts: Tensor | None, is_backward: bool
) -> Tensor:
    return x.new_empty(x.shape[0], sizes_of(values)[is_backward])


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.is_backward = inputs[4]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _operator(gradient, *ctx.saved_tensors, not ctx.is_backward), None, None, None, None


# As one operator, it leaves autograd no float weight to keep, and the compiler none to fold into
# a constant, nor a choice by the number of rows to compile again for.
_operator = torch.library.custom_op("hetero::int8_product", _product, mutates_args=())
_operator.register_fake(_like_product)
_operator.register_autograd(_differentiate, setup_context=_remember)
