"""The quantizer: one kernel writes the rowwise copy, the columnwise one or both, in any format."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.normed import Normed
from lineal.core.operand import Operand, present
from lineal.kernels.elements import NO_LIMIT, decode, follow_previous_kernel
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.norm import load_statistics, normed
from lineal.kernels.tile_plan import SHORT_BATCH, plan_quantize
from lineal.kernels.tiles import (
    SCALE_STRIDES,
    copy_arguments,
    copy_of,
    raise_amaxes,
    source_of,
    tile_at,
    tile_config,
    tile_from,
    write_copies,
    zeroed_amax,
)


def quantize(
    x: Tensor,
    rowwise: Operand | None,
    columnwise: Operand | None,
    amax_limit: float | None,
    gpu: Gpu,
    given_scale: Tensor | None = None,
    x_scales: Tensor | None = None,
    norm: Normed | None = None,
) -> None:
    """Fill the copies.

    Args:
        given_scale: stands in for the one that a tensor's amax would give.
        x_scales: the contiguous fp32 scales of an FP8 `x`, which is read as bf16.
        norm: what is quantized is this norm of `x`, which is contiguous.
    """
    if x_scales is None and x.stride(0) == 1 and x.stride(1) > 1 and x.shape[0] > 1:
        x, rowwise, columnwise = x.T, columnwise, rowwise
    scaling = present(rowwise or columnwise).scaling
    rows, columns = x.shape
    plan = plan_quantize(columns, scaling, columnwise is not None, rows <= SHORT_BATCH, gpu)
    config = tile_config(plan, scaling, gpu, given_scale is not None)
    device, programs = x.get_device(), -(-rows // plan.rows) * -(-columns // plan.columns)
    options = Options(plan.warps, 1, config.overlaps, plan.registers)
    front = (None, None, None, "") if norm is None else (*norm[1:4], norm.form)
    source = (x, x_scales, *front, rows, columns, *x.stride())

    row_amax = column_amax = None
    if given_scale is not None:
        row_amax = column_amax = given_scale.view(torch.int32)
    elif plan.needs_amax_pass:
        row_amax, column_amax = zeroed_amax(x, scaling, rowwise is not None, columnwise is not None)
        _AMAX(device, programs, options, *source, row_amax, column_amax, config)
    limit = NO_LIMIT if amax_limit is None else amax_limit
    copies = (*copy_arguments(rowwise), row_amax, *copy_arguments(columnwise), column_amax)
    _QUANTIZE(device, programs, options, *source, *copies, limit, config)


@gluon.jit
def load_tile(x, x_scales, rows, columns, row_stride, column_stride, index, C: gl.constexpr):
    origin, row, column, inside = tile_at(index, rows, columns, C)
    tile = gl.load(x + row * row_stride + column * column_stride, inside, 0)
    if x_scales is not None:
        # An FP8 source has the copy's own blocks, and none of them is narrower than a tile.
        across = gl.cdiv(columns, C.block_columns) if C.block_columns else 1
        down = row // C.block_rows if C.block_rows else row * 0
        x_scales += down * across + (origin[1] // C.block_columns if C.block_columns else 0)
        tile = decode(tile, C.has_fp8).to(gl.float32) * gl.load(x_scales, row < rows, 0.0)
        tile = tile.to(gl.bfloat16)
    return tile, origin


@gluon.jit
def _norm_of(
    tile, origin, statistics, weight, bias, FORM: gl.constexpr, rows, columns, C: gl.constexpr
):
    """With statistics, the norm's result for a tile of its input."""
    if statistics is not None:
        _, _, column, inside = tile_from(origin, rows, columns, C)
        inverse, mean = load_statistics(statistics, origin[0], rows, tile, FORM)
        centred = tile.to(gl.float32) - mean
        result = normed(centred, inverse, weight, bias, column, columns, FORM, tile.dtype)
        tile = gl.where(inside, result, 0.0).to(tile.dtype)
    return tile


@gluon.jit(do_not_specialize=["rows"])
def _amax_kernel(
    x,
    x_scales,
    statistics,
    weight,
    bias,
    FORM: gl.constexpr,
    rows,
    columns,
    row_stride,
    column_stride,
    row_amax,
    column_amax,
    C: gl.constexpr,
):
    follow_previous_kernel(C.overlaps)
    index = gl.program_id(0)
    tile, origin = load_tile(x, x_scales, rows, columns, row_stride, column_stride, index, C)
    tile = _norm_of(tile, origin, statistics, weight, bias, FORM, rows, columns, C)
    raise_amaxes(source_of(tile, C), origin, rows, columns, row_amax, column_amax, C)


@gluon.jit(do_not_specialize=["rows", *SCALE_STRIDES])
def _quantize_kernel(
    x,
    x_scales,
    statistics,
    weight,
    bias,
    FORM: gl.constexpr,
    rows,
    columns,
    row_stride,
    column_stride,
    rowwise,
    rowwise_pitch,
    rowwise_scales,
    rowwise_scale_stride,
    rowwise_scale_step,
    row_amax,
    columnwise,
    columnwise_pitch,
    columnwise_scales,
    columnwise_scale_stride,
    columnwise_scale_step,
    column_amax,
    limit,
    C: gl.constexpr,
):
    """Read one tile of x [rows, columns] once, and write it to each copy that is not None."""
    follow_previous_kernel(C.overlaps)
    index = gl.program_id(0)
    if row_amax is not None or column_amax is not None:
        # Start with what the amax pass read last, which is still in L2.
        index = gl.num_programs(0) - 1 - index
    tile, origin = load_tile(x, x_scales, rows, columns, row_stride, column_stride, index, C)
    tile = _norm_of(tile, origin, statistics, weight, bias, FORM, rows, columns, C)
    along = copy_of(
        rowwise, rowwise_pitch, rowwise_scales, rowwise_scale_stride, rowwise_scale_step, row_amax
    )
    down = copy_of(
        columnwise,
        columnwise_pitch,
        columnwise_scales,
        columnwise_scale_stride,
        columnwise_scale_step,
        column_amax,
    )
    write_copies(source_of(tile, C), origin, rows, columns, along, down, limit, C)


_AMAX = Kernel(_amax_kernel)
_QUANTIZE = Kernel(_quantize_kernel)
