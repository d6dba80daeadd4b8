"""Kernels with one program for each kept block: quantizing, and moving to and from dense."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lineal.core.formats import Scaling
from lineal.core.pattern import Pattern
from lineal.kernels.elements import (
    NO_LIMIT,
    decode,
    encode,
    magnitude_bits,
    scale_rule,
)
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.patterns import PATTERN_SIZES, pattern_arguments, pattern_arrays

_SCALES_A_PROGRAM = 1024


def quantize_blocks(
    values: Tensor, out: Tensor, scale: Tensor, scaling: Scaling, pattern: Pattern, gpu: Gpu
) -> None:
    """Quantize with fp32 scales, which `scale` holds contiguously in the dense matrix's shape."""
    amax = torch.zeros(scale.shape, dtype=torch.int32, device=scale.device)
    _launch_scaled("amax", values, out, amax, scaling, pattern, gpu)
    programs = -(-scale.numel() // _SCALES_A_PROGRAM)
    _SCALES(
        scale.get_device(),
        programs,
        Options(4),
        amax,
        scale,
        scale.numel(),
        NO_LIMIT,
        _SCALES_A_PROGRAM,
    )
    _launch_scaled("quantize", values, out, scale, scaling, pattern, gpu)


def dequantize_blocks(
    data: Tensor, out: Tensor, scale: Tensor, scaling: Scaling, pattern: Pattern, gpu: Gpu
) -> None:
    _launch_scaled("dequantize", data, out, scale, scaling, pattern, gpu)


def to_dense(blocks: Tensor, pattern: Pattern) -> Tensor:
    """The matrix with zeros for absent blocks. Its rows are aligned."""
    (down, across), (height, width) = pattern.grid, pattern.block
    dense = torch.zeros(
        down * height, across * width * blocks.itemsize, dtype=torch.uint8, device=blocks.device
    )
    dense = dense.view(blocks.dtype)[: pattern.shape[0], : pattern.shape[1]]
    _launch_move(blocks, dense, pattern, True)
    return dense


def from_dense(dense: Tensor, pattern: Pattern, blocks: Tensor) -> None:
    _launch_move(blocks, dense, pattern, False)


def _options(pattern: Pattern) -> Options:
    return Options(8 if pattern.block[0] * pattern.block[1] > 4096 else 4)


def _launch_scaled(
    task: str,
    source: Tensor,
    out: Tensor,
    scale: Tensor,
    scaling: Scaling,
    pattern: Pattern,
    gpu: Gpu,
) -> None:
    _SCALED(
        *(out.get_device(), pattern.kept, _options(pattern)),
        *(source, *source.stride(), out, scale, *scale.stride(), *pattern_arguments(pattern)),
        *(*pattern.shape, *pattern.block, scaling.rows, scaling.columns, task, gpu.has_fp8),
    )


def _launch_move(blocks: Tensor, dense: Tensor, pattern: Pattern, scatters: bool) -> None:
    _MOVE(
        *(dense.get_device(), pattern.kept, _options(pattern)),
        *(blocks, *blocks.stride(), dense, dense.stride(0), *pattern_arguments(pattern)),
        *(*pattern.shape, *pattern.block, scatters),
    )


@triton.jit
def _block_of(pattern, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's slot, and the dense matrix's rows and first column of its block."""
    slot = tl.program_id(0)
    row = tl.load(pattern.rows + slot) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    return slot.to(tl.int64), row, tl.load(pattern.columns + slot) * WIDTH


@triton.jit
def _offsets(
    slot, slot_stride, row_stride, column_stride, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    row, column = tl.arange(0, HEIGHT).to(tl.int64), tl.arange(0, WIDTH).to(tl.int64)
    return slot * slot_stride + row[:, None] * row_stride + column[None, :] * column_stride


@triton.jit(do_not_specialize=["scale_stride", "scale_step", *PATTERN_SIZES])
def _scaled_kernel(
    source,
    slot_stride,
    row_stride,
    column_stride,
    out,
    scales,
    scale_stride,
    scale_step,
    pattern_index,
    pattern_offset,
    block_rows,
    kept,
    rows,
    columns,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    TASK: tl.constexpr,
    HAS_FP8: tl.constexpr,
):
    """No block is wider than an fp32 scale's, so each of its rows has one scale."""
    pattern = pattern_arrays(pattern_index, pattern_offset, block_rows, kept)
    slot, row, first_column = _block_of(pattern, HEIGHT, WIDTH)
    inside = (row < rows) & (first_column + tl.arange(0, WIDTH)[None, :] < columns)
    block = tl.load(
        source + _offsets(slot, slot_stride, row_stride, column_stride, HEIGHT, WIDTH), inside, 0
    )
    scales += (first_column // SCALE_COLUMNS if SCALE_COLUMNS else 0) * scale_step
    row_scales = (
        scales + (tl.minimum(row, rows - 1) // SCALE_ROWS if SCALE_ROWS else row * 0) * scale_stride
    )
    out += _offsets(slot, HEIGHT * WIDTH, WIDTH, 1, HEIGHT, WIDTH)
    if TASK == "amax":
        amax = tl.max(magnitude_bits(block.to(tl.float32)), 1, keep_dims=True)
        if SCALE_ROWS == 1:
            tl.atomic_max(row_scales, amax, sem="relaxed")
        else:
            down = tl.min(row) // SCALE_ROWS if SCALE_ROWS else 0
            tl.atomic_max(scales + down * scale_stride, tl.max(amax), sem="relaxed")
    elif TASK == "quantize":
        scaled = block.to(tl.float32) * tl.div_rn(1.0, tl.load(row_scales))
        tl.store(out, encode(tl.where(inside, scaled, 0.0), HAS_FP8))
    else:
        values = decode(block, HAS_FP8).to(tl.float32) * tl.load(row_scales)
        tl.store(out, tl.where(inside, values, 0.0).to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["count"])
def _scales_kernel(amax, scales, count, limit, SCALES: tl.constexpr):
    index = tl.program_id(0) * SCALES + tl.arange(0, SCALES)
    scale = scale_rule(tl.load(amax + index, index < count, 0), limit, "fp32")[0]
    tl.store(scales + index, scale, index < count)


@triton.jit(do_not_specialize=PATTERN_SIZES)
def _move_kernel(
    blocks,
    slot_stride,
    row_stride,
    column_stride,
    dense,
    pitch,
    pattern_index,
    pattern_offset,
    block_rows,
    kept,
    rows,
    columns,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SCATTERS: tl.constexpr,
):
    pattern = pattern_arrays(pattern_index, pattern_offset, block_rows, kept)
    slot, row, first_column = _block_of(pattern, HEIGHT, WIDTH)
    column = first_column + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)
    blocks += _offsets(slot, slot_stride, row_stride, column_stride, HEIGHT, WIDTH)
    dense += row.to(tl.int64) * pitch + column
    if SCATTERS:
        tl.store(dense, tl.load(blocks), inside)
    else:
        tl.store(blocks, tl.load(dense, inside, 0))


_SCALED = Kernel(_scaled_kernel)
_SCALES = Kernel(_scales_kernel)
_MOVE = Kernel(_move_kernel)
