"""The numerics in plain PyTorch: the path for the CPU, and the bits that kernels must give."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core.formats import E4M3, E4M3_MAX, E8M0, WHOLE, Scaling
from lineal.core.operand import Operand, copy_operand, scale_of

_NAN_BYTE = 0x7F
_NAN_EXPONENT = 0xFF
_MANTISSA_BITS = 23
_SMALLEST_SCALE = 2.0**-126


@torch.no_grad()
def quantize(
    x: Tensor, rowwise: Operand | None, columnwise: Operand | None, amax_limit: float | None
) -> None:
    """Fill `rowwise` from the matrix `x` and `columnwise` from its transpose."""
    for source, destination in ((x, rowwise), (x.T, columnwise)):
        if destination is not None:
            copy_operand(destination, _quantized(source, destination.scaling, amax_limit))


@torch.no_grad()
def quantize_static(x: Tensor, scale: Tensor, data: Tensor) -> None:
    scaled = x.float() * (torch.ones_like(scale) / scale)
    data.copy_(_to_e4m3(torch.where(x.isfinite(), scaled, torch.nan)))


@torch.no_grad()
def dequantize(operand: Operand, out: Tensor) -> None:
    out.copy_(operand.data.float() * _scale_per_element(operand))


def sum_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    total = terms[0].to(torch.float32, copy=True)
    for term in terms[1:]:
        total += term
    out.copy_(total)


def transpose(operand: Operand, out: Operand) -> None:
    """Fill the columnwise copy `out` from the rowwise one's values in bf16."""
    values = torch.empty(operand.data.shape, dtype=torch.bfloat16, device=operand.data.device)
    dequantize(operand, values)
    quantize(values, None, out, None)


@torch.no_grad()
def matmul_nt(a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str) -> None:
    """`out = a @ b.T + bias`, summed in fp32 whatever `accumulate` says."""
    (left, left_scale), (right, right_scale) = _factor(a), _factor(b)
    with torch.autocast(out.device.type, enabled=False):
        product = left @ right.T
    if a.data.shape[1] > 0:
        product *= left_scale * right_scale.T
    out.copy_(product if bias is None else product.add_(bias))


def rebase(operand: Operand) -> Operand:
    """Shift the blocks of an MXFP8 matrix to their row's largest scale, where that is safe.

    Rounding then moves an element by at most 2^-10, half of E4M3's smallest step. So a block
    shifts if its amax stays at 1 or more, or if it is zero; any other keeps its own scale.
    """
    blocks = _blocks(operand.data.float(), operand.scaling)
    exponent = scale_of(operand).view(torch.uint8).int()[:, None, :, None]
    row_exponent = exponent.amax(2, keepdim=True)
    factor = _power_of_two((exponent - row_exponent + 127).clamp_min(1))
    amax = blocks.abs().amax(3, keepdim=True)
    shifts = (amax * factor >= 1) | (amax == 0) | (row_exponent == _NAN_EXPONENT)
    data = _to_e4m3(_matrix(blocks * torch.where(shifts, factor, 1), operand.data.shape))
    scale = torch.where(shifts, row_exponent, exponent)[:, 0, :, 0].to(torch.uint8).view(E8M0)
    return Operand(data, scale, operand.scaling.for_matmul())


def _quantized(x: Tensor, scaling: Scaling, amax_limit: float | None) -> Operand:
    blocks = _blocks(x.float(), scaling)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    finite = amax.isfinite()
    if amax_limit is not None:
        amax = torch.minimum(amax, amax.new_full((), amax_limit))
    if scaling.power_of_two:
        exponent = _scale_exponent(amax, scaling)
        inverse = _power_of_two(254 - exponent)
        scale = torch.where(finite, exponent, _NAN_EXPONENT).to(torch.uint8).view(E8M0)
    else:
        # Dividing by a Python number may multiply by its rounded reciprocal instead.
        scale = (amax / amax.new_full((), E4M3_MAX)).clamp_min(_SMALLEST_SCALE)
        inverse = torch.ones_like(scale) / scale
        scale = torch.where(finite, scale, torch.nan)
    data = _to_e4m3(_matrix(blocks * torch.where(finite, inverse, torch.nan), x.shape))
    return Operand(data, scale[:, 0, :, 0], scaling)


def _scale_exponent(amax: Tensor, scaling: Scaling) -> Tensor:
    """The biased exponent of a power-of-two scale."""
    if scaling.rule == "round-down":
        # 2^8 is the largest power of two in E4M3.
        return ((amax.view(torch.int32) >> _MANTISSA_BITS) - 8).clamp_min(0)
    target = amax * (1 / E4M3_MAX)
    rounded_up = (target.view(torch.int32) + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS
    return torch.where(target <= 2.0**-127, 0, rounded_up)


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << _MANTISSA_BITS).view(torch.float32)


def _to_e4m3(x: Tensor) -> Tensor:
    """Saturate and round. NaN gets one bit pattern, since its sign differs between devices."""
    data = x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)
    return data.masked_fill_(x.isnan(), _NAN_BYTE).view(E4M3)


def _blocks(matrix: Tensor, scaling: Scaling) -> Tensor:
    """Pad with zeros and split: [blocks down, rows of a block, blocks across, columns of one]."""
    rows, columns = matrix.shape
    down, across = scaling.scale_shape(rows, columns)
    height, width = scaling.rows or max(rows, 1), scaling.columns or max(columns, 1)
    if (down * height, across * width) != (rows, columns):
        matrix = F.pad(matrix, (0, across * width - columns, 0, down * height - rows))
    return matrix.reshape(down, height, across, width)


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def _scale_per_element(operand: Operand) -> Tensor:
    """The scales, repeated until they broadcast against the data."""
    scale = scale_of(operand).float()
    for dim, block in enumerate((operand.scaling.rows, operand.scaling.columns)):
        if block > 1:
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, operand.data.shape[dim])
    return scale


def _factor(operand: Operand) -> tuple[Tensor, Tensor]:
    """Split into an fp32 matrix and the part of the scale that can wait until after the sum."""
    data = operand.data.float()
    if operand.scale is None:
        return data, data.new_ones(1, 1)
    if operand.scaling.columns == WHOLE:
        return data, operand.scale
    return data * _scale_per_element(operand), data.new_ones(1, 1)
