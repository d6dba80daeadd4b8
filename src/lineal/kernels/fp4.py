"""Quantizing weights to four bits, with the bits of `core.fp4`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lineal.core.operand import Operand, scale_of
from lineal.kernels.elements import (
    INFINITY_BITS,
    NAN_BITS,
    NAN_EXPONENT,
    NO_LIMIT,
    as_float,
    block_scale_value,
    encode,
    magnitude_bits,
    nvfp4_row_bytes,
)
from lineal.kernels.gpu import gpu_for
from lineal.kernels.launch import Kernel, Options

_ROWS, _COLUMNS = 32, 128


def quantize(
    stack: Tensor, rowwise: Operand | None, columnwise: Operand | None, limit: float | None = None
) -> None:
    """Each matrix of the stack has its own divisor, for which a first pass finds its amax."""
    for matrices, copy in ((stack, rowwise), (stack.mT, columnwise)):
        if copy is None:
            continue
        (number, rows, columns), scale = matrices.shape, scale_of(copy)
        amax, programs = None, number * -(-rows // _ROWS) * -(-columns // _COLUMNS)
        if copy.scaling.has_divisor:
            amax = torch.zeros(number, dtype=torch.int32, device=stack.device)
        for data in [None] * copy.scaling.has_divisor + [copy.data]:
            _QUANTIZE(
                *(stack.get_device(), programs, Options(4)),
                *(matrices, *matrices.stride(), rows, columns, data, copy.data.stride(0)),
                *(scale, *scale.stride(), amax, min(float(limit or NO_LIMIT), NO_LIMIT)),
                *(copy.scaling.columns, _ROWS, _COLUMNS, gpu_for(stack).has_fp8),
            )


@triton.jit
def _codes(x):
    """Saturated, and rounded to nearest even: a tie goes up only to an even code."""
    size, code = tl.abs(x), (x.to(tl.int32, bitcast=True) >> 28) & 8
    code += (size > 0.25).to(tl.int32) + (size > 1.25) + (size > 2.5) + (size > 5.0)
    return code + (size >= 0.75) + (size >= 1.75) + (size >= 3.5)


@triton.jit(do_not_specialize=["matrix_stride", "rows", "scale_stride"])
def _fp4_kernel(
    stack,
    matrix_stride,
    row_stride,
    column_stride,
    rows,
    columns,
    data,
    pitch,
    scales,
    scale_stride,
    scale_step,
    matrix_amax,
    limit,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """One tile of one matrix. Without `data`, it only raises the matrix's amax."""
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row = (tile // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tile % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    stack += matrix.to(tl.int64) * matrix_stride + row * row_stride + column * column_stride
    x = tl.load(stack, (row < rows) & (column < columns), 0.0).to(tl.float32)
    x = x.reshape(ROWS, COLUMNS // BLOCK, BLOCK)
    amax = tl.max(magnitude_bits(x), 2)
    finite = amax < INFINITY_BITS
    amax = tl.where(finite, tl.minimum(amax, magnitude_bits(limit)), 0)
    if data is None:
        tl.atomic_max(matrix_amax + matrix, tl.max(amax), sem="relaxed")
    else:
        exists, blocks = row < rows, tl.cdiv(columns, BLOCK)
        row += matrix.to(tl.int64) * rows
        if matrix_amax is None:
            exponent = tl.minimum(tl.maximum((amax + (1 << 21)) >> 23, 2), 254) - 2
            stored = tl.where(finite, exponent, NAN_EXPONENT).to(tl.uint8)
            steps = block_scale_value(stored, BLOCK, HAS_FP8)
        else:
            divisor = tl.minimum(264 - (tl.load(matrix_amax + matrix) >> 23), 239) << 23
            wanted = tl.div_rn(as_float(amax) * as_float(divisor), 6.0)
            stored = encode(tl.where(finite, wanted, as_float(NAN_BITS)), HAS_FP8)
            steps = tl.div_rn(block_scale_value(stored, BLOCK, HAS_FP8), as_float(divisor))
            place = blocks + tl.arange(0, 32)[None, :]
            byte = place - nvfp4_row_bytes(columns) + 4
            end = tl.where(byte >= 0, divisor >> 8 * (byte & 3), 0).to(tl.uint8)
            is_end = exists & (byte < 4) & (tile % across == 0)
            tl.store(scales + row * scale_stride + place.to(tl.int64) * scale_step, end, is_end)
        block = tile % across * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
        scales += row * scale_stride + block.to(tl.int64) * scale_step
        tl.store(scales, stored, exists & (block < blocks))
        steps = tl.broadcast_to(steps[:, :, None], x.shape)
        codes = _codes(tl.where(steps > 0, tl.div_rn(x, steps), 0.0))
        low, high = tl.split(codes.reshape(ROWS, COLUMNS // 2, 2))
        pair = tile % across * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        inside = exists & (pair < blocks * (BLOCK // 2))
        tl.store(data + row * pitch + pair, (low | high << 4).to(tl.uint8), inside)


_QUANTIZE = Kernel(_fp4_kernel)
