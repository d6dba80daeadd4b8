"""The numerics in plain PyTorch: the path for the CPU, and the bits that kernels must give.

A sparse operand is the dense one whose absent blocks are zero. A fused step is what eager PyTorch
gives step by step, followed by the usual quantization.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core import fp4, hadamard
from lineal.core.blocks import dense_operand, sparse_operand, to_blocks, to_matrix
from lineal.core.formats import E4M3, E4M3_MAX, E8M0, WHOLE, Scaling
from lineal.core.gate import Gate
from lineal.core.operand import Copies, Matmul, Operand, copy_operand, scale_of
from lineal.core.pattern import Pattern

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")

_NAN_BYTE = 0x7F
_NAN_EXPONENT = 0xFF
_MANTISSA_BITS = 23
_FP32_MAX = torch.finfo(torch.float32).max
SMALLEST_SCALE = 2.0**-126
INTEGER_DEPTH = 1 << 17
"""So many products of codes fit an int32. A longer sum is cut into such runs, added in fp32."""


@torch.no_grad()
def quantize(
    x: Tensor, rowwise: Operand | None, columnwise: Operand | None, amax_limit: float | None
) -> None:
    """Fill `rowwise` from `x` and `columnwise` from its transpose."""
    for source, copy in ((x, rowwise), (x.mT, columnwise)):
        if copy is not None:
            matrix = source if copy.pattern is None else to_matrix(source, copy.pattern)
            made = _quantized(matrix, copy.scaling, amax_limit)
            copy_operand(copy, sparse_operand(made, copy.pattern))


@torch.no_grad()
def quantize_static(x: Tensor, scale: Tensor, data: Tensor) -> None:
    scaled = x.float() * (torch.ones_like(scale) / scale)
    data.copy_(_to_e4m3(torch.where(x.isfinite(), scaled, torch.nan)))


@torch.no_grad()
def dequantize(operand: Operand, out: Tensor) -> None:
    """An `out` that is narrower than the codes leaves out their padding."""
    values, pattern = fp32_values(dense_operand(operand)), operand.pattern
    if pattern is None:
        out.copy_(values[:, : out.shape[1]])
    else:
        out.copy_(to_blocks(values[:, : pattern.shape[1]], pattern))


@torch.no_grad()
def write_gated(gate: Gate, outs: Sequence[Tensor]) -> None:
    for out, result in zip(outs, results_of(gate), strict=True):
        out.copy_(result)


@torch.no_grad()
def quantize_gated(
    gate: Gate, outs: Sequence[Copies], product: Operand | None, sums: Sequence[Tensor]
) -> None:
    """Beside the gradients, fill the `product`'s columnwise copy, and the `sums` of their rows."""
    results = results_of(gate)
    for copies, result in zip(outs, results, strict=True):
        quantize(result, *copies, None)
    if product is not None:
        quantize(results_of(gate._replace(dh=None))[0], None, product, None)
    for out, result in zip(sums, results, strict=False):
        out.copy_(result.sum(0, dtype=out.dtype))


def results_of(gate: Gate) -> list[Tensor]:
    first, second = gate.first.chunk(2, -1) if gate.merged else gate[:2]
    found = gated(first, second, gate.dh, gate.activation)
    return [torch.cat(found, -1)] if gate.merged and gate.dh is not None else found


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def gated(gate: Tensor, up: Tensor | None, dh: Tensor | None, activation: str) -> list[Tensor]:
    """The results of a `Gate` that is not merged."""
    aten, form = torch.ops.aten, "tanh" if activation == "gelu_tanh" else "none"
    opened = activate(gate, activation)
    if dh is None:
        return [opened if up is None else opened * up]
    outer, of_up = (dh, []) if up is None else (dh * up, [dh * opened])
    if activation == "silu":
        return [aten.silu_backward(outer, gate), *of_up]
    return [aten.gelu_backward(outer, gate, approximate=form), *of_up]


def sum_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    total = terms[0].to(torch.float32, copy=True)
    for term in terms[1:]:
        total += term
    out.copy_(total)


def transpose(operand: Operand, out: Operand) -> None:
    """Fill the columnwise copy `out` from the rowwise one's values in bf16."""
    values = operand.data.new_empty((operand.shape[0], out.shape[0]), dtype=torch.bfloat16)
    dequantize(operand, values)
    quantize(values, None, out, None)


@torch.no_grad()
def matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    accumulate: str,
    addend: Tensor | None = None,
) -> None:
    """`out = a @ b.T + bias`, summed in fp32 or in integers whatever `accumulate` says. The
    `addend`, which is like `out`, is added to the rounded result."""
    b = dense_operand(b)
    if a.scaling.element == b.scaling.element == "int8":
        product, left_scale, right_scale = _integer_sums(a.data, b.data), scale_of(a), scale_of(b)
    else:
        (left, left_scale), (right, right_scale) = _factor(a), _factor(b)
        depth = min(left.shape[1], right.shape[1])  # The rest is padding.
        with torch.autocast(out.device.type, enabled=False):
            product = left[:, :depth] @ right[:, :depth].T
    if a.data.shape[1] > 0:
        product *= left_scale * right_scale.T
    out.copy_(product if bias is None else product.add_(bias))
    if addend is not None:
        out.add_(addend)


def joined_matmul_nt(parts: Sequence[Matmul], accumulate: str) -> None:
    """Dense products that all have one `a`, or one `b`."""
    for part in parts:
        matmul_nt(*part, accumulate)


@torch.no_grad()
def sampled_matmul_nt(
    a: Operand, b: Operand, pattern: Pattern, out: Tensor, accumulate: str
) -> None:
    """`out` = the kept blocks of `a @ b.T`."""
    if pattern.kept > 0:
        matrix = out.new_empty(pattern.shape)
        matmul_nt(a, b, None, matrix, accumulate)
        out.copy_(to_blocks(matrix, pattern))


def recode(data: Tensor, scales: Tensor, scaling: Scaling) -> Operand:
    """The matrix `data * scales` under the largest scale of each block of `scaling`. A block
    whose scales are equal keeps its bytes."""
    scale = in_blocks(scales, scaling).amax((1, 3))
    out = Operand(data, scale.to(scaling.scale_dtype), scaling)
    shares = torch.where(scales == 0, 0, scales / scale_per_element(out))
    return out._replace(data=_to_codes(data.float() * shares, scaling))


def rebase(operand: Operand) -> Operand:
    """Shift the blocks of an MXFP8 matrix to their row's largest scale, where that is safe.

    Rounding then moves an element by at most 2^-10, half of E4M3's smallest step. So a block
    shifts if its amax stays at 1 or more, or if it is zero; any other keeps its own scale.
    """
    blocks = in_blocks(operand.data.float(), operand.scaling)
    exponent = scale_of(operand).view(torch.uint8).int()[:, None, :, None]
    row_exponent = exponent.amax(2, keepdim=True)
    factor = _power_of_two((exponent - row_exponent + 127).clamp_min(1))
    amax = blocks.abs().amax(3, keepdim=True)
    shifts = (amax * factor >= 1) | (amax == 0) | (row_exponent == _NAN_EXPONENT)
    data = _to_e4m3(_matrix(blocks * torch.where(shifts, factor, 1), operand.data.shape))
    scale = torch.where(shifts, row_exponent, exponent)[:, 0, :, 0].to(torch.uint8).view(E8M0)
    return Operand(data, scale, operand.scaling.for_matmul())


def _quantized(x: Tensor, scaling: Scaling, amax_limit: float | None) -> Operand:
    if scaling.is_packed:
        return fp4.quantized(x, scaling, amax_limit)
    x, norm = hadamard.sums(x, scaling.rotation), hadamard.norm(scaling.rotation)
    blocks = in_blocks(x, scaling)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    finite = amax.isfinite()
    if amax_limit is not None:
        amax = torch.minimum(amax, amax.new_full((), min(amax_limit / norm, _FP32_MAX)))
    if scaling.power_of_two:
        exponent = _scale_exponent(amax, scaling)
        inverse = _power_of_two(254 - exponent)
        scale = torch.where(finite, exponent, _NAN_EXPONENT).to(torch.uint8).view(E8M0)
    else:
        # Dividing by a Python number may multiply by its rounded reciprocal instead.
        scale = (amax / amax.new_full((), scaling.largest / norm)).clamp_min(SMALLEST_SCALE)
        inverse = torch.full_like(scale, norm) / scale
        scale = torch.where(finite, scale, torch.nan)
    scaled = _matrix(blocks * torch.where(finite, inverse, torch.nan), x.shape)
    return Operand(_to_codes(scaled, scaling), scale[:, 0, :, 0], scaling)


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


def _to_codes(x: Tensor, scaling: Scaling) -> Tensor:
    """Saturate, and round to nearest even. An integer has no NaN, so its scale must carry that."""
    if scaling.dtype.is_floating_point:
        return _to_e4m3(x)
    return x.nan_to_num(0).clamp_(-scaling.largest, scaling.largest).round_().to(scaling.dtype)


def _to_e4m3(x: Tensor) -> Tensor:
    """Saturate and round. NaN gets one bit pattern, since its sign differs between devices."""
    data = x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)
    return data.masked_fill_(x.isnan(), _NAN_BYTE).view(E4M3)


def in_blocks(matrix: Tensor, scaling: Scaling) -> Tensor:
    """Pad with zeros and split: [blocks down, rows of a block, blocks across, columns of one]."""
    rows, columns = matrix.shape
    down, across = scaling.scale_shape(rows, columns)
    height, width = scaling.rows or max(rows, 1), scaling.columns or max(columns, 1)
    if (down * height, across * width) != (rows, columns):
        matrix = F.pad(matrix, (0, across * width - columns, 0, down * height - rows))
    return matrix.reshape(down, height, across, width)


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def fp32_values(operand: Operand) -> Tensor:
    """Codes are rotated back before they are scaled, while their sums are exact."""
    if operand.scaling.is_packed:
        return fp4.values(operand)
    return hadamard.rotated(operand.data, operand.scaling.rotation) * scale_per_element(operand)


def scale_per_element(operand: Operand) -> Tensor:
    """The scales, repeated until they broadcast against the data."""
    scale = scale_of(operand).float()
    for dim, block in enumerate((operand.scaling.rows, operand.scaling.columns)):
        if block > 1:
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, operand.data.shape[dim])
    return scale


def _integer_sums(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in fp32. float64 holds each run's sum exactly, as a kernel's int32 does."""
    total = a.new_zeros((len(a), len(b)), dtype=torch.float32)
    for left, right in zip(a.split(INTEGER_DEPTH, 1), b.split(INTEGER_DEPTH, 1), strict=True):
        total += (left.double() @ right.double().T).float()
    return total


def _factor(operand: Operand) -> tuple[Tensor, Tensor]:
    """Split into an fp32 matrix and the part of the scale that can wait until after the sum."""
    if operand.scaling.is_packed:
        scales, divisors = fp4.scales_and_divisors(operand)
        return fp4.scaled(operand.data, scales, operand.scaling), divisors.reciprocal()
    data = hadamard.rotated(operand.data, operand.scaling.rotation)
    if operand.scale is None:
        return data, data.new_ones(1, 1)
    if operand.scaling.columns == WHOLE:
        return data, operand.scale
    return data * scale_per_element(operand), data.new_ones(1, 1)
